"""What users stored with the first release. These files never change, and must always open."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import pagelab
from pagelab.build.compile.recipe import lineage_of
from pagelab.build.sources.releases import choose_release
from pagelab.build.spec import parse_spec
from pagelab.lab.study.model import make_study, read_study
from pagelab.lab.study.workload_files import resolve_workloads
from pagelab.server.private_server import create_private_cluster

STORED = Path(__file__).with_name("v1")


def test_a_run(scratch):
    with closing(sqlite3.connect(scratch / "run.sqlite")) as connection:
        connection.executescript((STORED / "run.sql").read_text())
    run = pagelab.read_run(scratch)
    found = [
        (result.workload, round(result.change_percent, 2), round(result.low_percent, 2))
        for result in run.results
    ]
    assert found == [("seq-scan", -34.41, -97.25), ("pgbench-write", -12.4, -86.54)]
    assert run.results[1].on_variant.counters["wal_bytes"] == 9238.4
    assert make_study(run.study).variants == ("8k", "4k")
    for form in ("text", "markdown", "csv", "json", "html"):
        assert "division by zero" in pagelab.format_run(run, form)


def test_a_profile(scratch):
    with closing(sqlite3.connect(scratch / "run.sqlite")) as connection, connection:
        connection.executescript((STORED / "run.sql").read_text())
        fact = "profile of seq-scan", (STORED / "profile.json").read_text()
        connection.execute("INSERT INTO facts VALUES (?, ?)", fact)
    run = pagelab.read_run(scratch)
    assert (run.suspects[0].function, round(run.suspects[0].change_seconds * 1e6)) == (
        "visibilitymap_get_status",
        537,
    )
    for form in ("text", "html"):
        assert "4k has a division that 8k lacks" in pagelab.format_run(run, form)


def test_a_study_and_its_workload(monkeypatch):
    monkeypatch.chdir(STORED)
    study = read_study("study.toml")
    [workload] = resolve_workloads(study)
    assert (study.budget, study.margin, study.set) == (90, 1, {"work_mem": "8MB"})
    assert (workload.dataset.setup[0][-8:], workload.settings) == ("(1, 200)", {"jit": "off"})


def test_a_home_and_a_clusters_marker(bindir, empty_home, scratch):
    create_private_cluster(bindir("4k"), scratch / "c")
    (empty_home / "builds/old").mkdir(parents=True)
    shutil.copy(STORED / "pagelab-build.json", empty_home / "builds/old")
    shutil.copy(STORED / "releases.json", empty_home)
    assert pagelab.build_for(scratch / "c").name == "old"
    assert choose_release("") == "18.6"

    marker = json.loads(Path(shutil.copy(STORED / "pagelab.json", scratch / "c")).read_text())
    with pytest.raises(pagelab.Refused, match=marker["spec"]):
        pagelab.build_for(scratch / "c")
    # The command in that error must make a build that the marker accepts.
    assert lineage_of(parse_spec(marker["spec"]), None, []) == marker["lineage"]
