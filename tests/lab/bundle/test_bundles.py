"""An author measures and posts a bundle, and a reader with another clone repeats it."""

import gzip
import json
import os
import pty
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import pagelab as library
from pagelab.lab import experiment
from pagelab.lab.bundle.archive import read_bundle
from support import EXTENSION, PAGELAB, output_of
from support.stand_in import COST, MAKEFILE

QUICK = {"workloads": ["cost.sql"], "metric": "cost", "budget": "1ms", "out": "run"}


def cost_patch(old, new):
    header = "--- a/costs.conf\n+++ b/costs.conf\n@@ -1 +1 @@\n"
    return f"Subject: Cost {new}\n\n{header}-random_page_cost = {old}\n+random_page_cost = {new}\n"


def changes(run):
    return [round(result.change_percent, 3) for result in run.results]


def unpacked(path):
    return gzip.decompress(path.read_bytes()).decode()


def assert_fits_a_mail(run):
    text = library.format_run(run)
    assert max(map(len, text.splitlines())) <= 72, text
    return text


@pytest.fixture
def reader(repository, scratch):
    """A clone from before the author's own commits, which are on a branch."""
    repository.first = repository.commit("Add psql", Makefile=MAKEFILE.replace("initdb", "initdb psql"))
    (scratch / "reader").mkdir()
    output_of("git", "clone", "--quiet", repository.directory, scratch / "reader/clone")
    repository.git("switch", "--quiet", "--create", "work")
    return scratch / "reader/clone"


def test_a_working_tree_is_repeated_as_it_was_measured(repository, reader, scratch, pagelab):
    head = repository.commit("Cost more", 10)
    tree = repository.directory
    (tree / "Makefile").write_text((tree / "Makefile").read_text().replace("costs.conf", "src/new.conf"))
    (tree / "src/new.conf").write_text("random_page_cost = 125\n")
    (tree / "src/core").write_bytes(b"\0rows in memory")
    (tree / "src/scratch.sql").write_text("INSERT INTO t VALUES ('rows in memory');")
    (scratch / "setup.psql").write_text("CREATE TABLE t AS SELECT generate_series(1, 3)")
    before = repository.fingerprint()
    specs = f"source={tree}@main", f"source={tree},cflags=-DMINE,set.work_mem=7MB"
    run = library.compare(*specs, setup="setup.psql", primary=f"cost {specs[1]}", **QUICK)
    assert (changes(run), repository.fingerprint()) == ([25], before)
    keys = ("commit", "upstream_commit", "has_uncommitted_changes")
    assert [run.variants[1][key] for key in keys] == [head, repository.first, True]
    text = " ".join(assert_fits_a_mail(run).split())
    wanted = [COST, "CREATE TABLE t", head, "uncommitted", "-DMINE", "work_mem=7MB", "pagelab compare"]
    assert [each for each in [*wanted, run.variants[0]["compiler"]] if each not in text] == []

    shutil.rmtree(tree)
    for name in ("cost.sql", "setup.psql"):
        (scratch / name).unlink()
    said = pagelab("report", "run", "--bundle", "result.tar.gz").stderr
    assert "left out: src/core, src/scratch.sql" in " ".join(said.split())
    assert "which adds src/new.conf" in said
    (scratch / "empty.tar.gz").touch()
    assert 'bundle "empty.tar.gz"' in pagelab("run", "empty.tar.gz", status=2).stderr
    assert not any(each in unpacked(scratch / "result.tar.gz") for each in (str(scratch), "rows in memory"))

    assert "--source REPO" in pagelab("run", "result.tar.gz", "--yes", status=2).stderr
    shown = pagelab("run", "result.tar.gz", "--source", reader, status=2).stderr
    wanted = [
        repository.first,
        "Cost more",
        "src/new.conf",
        "-DMINE",
        "work_mem=7MB",
        COST,
        "TABLE t",
        "--yes",
    ]
    assert [each for each in wanted if each not in shown] == []
    assert not (scratch / "pagelab-runs").exists()

    words = ["run", scratch / "result.tar.gz", "--yes", "--out", "../again", "--fail-on-slower"]
    assert "The two intervals overlap in every result." in pagelab(*words, cwd=reader, status=3).stdout
    again = library.read_run(reader / "../again")
    assert (changes(again), round(again.original.results[0].change_percent, 3)) == ([25], 25)
    assert again.results[0].on_variant.settings["work_mem"] == "7MB"
    assert output_of("git", "status", "--short", cwd=reader) == ""
    assert_fits_a_mail(again)
    _, _, place, *command = shlex.split(again.command)
    assert Path(place, command[command.index("--workload") + 1]).is_file()
    for form in ("markdown", "html"):
        assert "Beside the original" in library.format_run(again, form)
    assert json.loads(library.format_run(again, "json"))["original"]["results"][0]["verdict"] == "slower"

    passed_on = library.write_bundle(again.directory, scratch / "reply.tar.gz").manifest.variants[1].source
    assert (passed_on.commit, len(passed_on.changes)) == (repository.first, 2)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["files", "range"])
def test_a_series(repository, reader, scratch, kind):
    if kind == "files":
        mails = (f"From 0 Mon Sep 17 00:00:00 2001\n{cost_patch(*each)}" for each in ((100, 120), (120, 90)))
        (scratch / "v1, with a comma.mbox").write_text("".join(mails))
        patches, primary = "v1, with a comma.mbox", ["v1, with a comma.mbox (2 of 2)"]
    else:
        for subject, percent in (("Cost 120", 20), ("Cost 90", -25)):
            repository.commit(subject, percent)
        patches, primary = "main..work", []
    run = library.series("source=my repo@main", patches, primary=primary, **QUICK)
    library.write_bundle("run", "series.tar.gz")
    again = library.run_bundle("series.tar.gz", sources=[reader], out="again")
    assert changes(run) == changes(again) == [20, -25, -10]
    assert [step.title for step in again.series] == ["Cost 120", "Cost 90"]
    assert [each.is_primary for each in again.results] == [each.is_primary for each in run.results]
    assert "overlap in every result" in assert_fits_a_mail(again)
    assert "not measured" not in library.format_run(again)
    assert changes(library.run_study("again")) == changes(again)
    assert library.run_bundle("series.tar.gz", sources=[reader], out="again").results == again.results
    with pytest.raises(library.Refused, match="differs from this one in its bundle"):
        library.run_bundle("series.tar.gz", sources=[reader], out="run")


@pytest.mark.wide
def test_a_bisection_of_local_commits(repository, reader):
    for subject, percent in (("Harmless", 0), ("The culprit", 15), ("Also harmless", 0)):
        repository.commit(subject, percent)
    library.bisect(
        "my repo", "main", "work", base="set.work_mem=7MB", **QUICK | {"budget": None, "rounds": 3}
    )
    library.write_bundle("run", "bisect.tar.gz")
    again = library.run_bundle("bisect.tar.gz", sources=[reader], out="again")
    assert [each.subject for each in again.culprits] == ["The culprit"]
    text = assert_fits_a_mail(again)
    assert all(each in text for each in ("overlap in every result", "work_mem=7MB", COST))
    assert "not measured" not in text


@pytest.mark.wide
def test_a_tarball_a_patch_and_an_edit_during_the_build(repository, scratch, monkeypatch):
    repository.git("archive", "--prefix=pg/", "--output", scratch / "pg.tar", "HEAD")
    (scratch / "fix.patch").write_text(cost_patch(100, 150))
    build = experiment.prepare_variants

    def edit_then_build(specs):
        (scratch / "fix.patch").write_text(cost_patch(100, 130))
        built = build(specs)
        (repository.directory / "costs.conf").write_text("random_page_cost = 999\n")
        return built

    (repository.directory / "costs.conf").write_text("random_page_cost = 105\n")
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "prepare_variants", edit_then_build)
        run = library.compare("source=pg.tar", "source=pg.tar,patch=fix.patch", "source=my repo", **QUICK)
    library.write_bundle("run", "b.tar.gz")
    with pytest.raises(library.Refused, match=r"the tarball 'pg\.tar'"):
        library.run_bundle("b.tar.gz", sources=["my repo", "fix.patch"])
    again = library.run_bundle("b.tar.gz", sources=["my repo", "pg.tar"])
    assert changes(run) == changes(again) == [30, 5]


@pytest.mark.wide
def test_an_extension_a_mix_and_a_sweep(home, lab, installed):
    shutil.copytree(EXTENSION, lab / "mine")
    (lab / "mine/.env").write_text("TOKEN=hunter2")
    (lab / "mine/customers.csv").write_text("1,hunter2")
    (lab / "size.toml").write_text('setup = "CREATE EXTENSION page_size"\nrun = "SELECT page_size() / 8"')
    for name in "ab":
        (lab / f"{name}.pgbench").write_text("SELECT :n")
    workloads = ["size.toml", "a.pgbench@3:n=1", "b.pgbench@1"]
    options = {
        "base": f"{installed},extension=mine",
        "sweep": "work_mem=1MB,2MB",
        "budget": "1ms",
        "out": "run",
    }
    run = library.compare("name=plain", "set.jit=off", workloads=workloads, **options)
    assert "-- weight 3\nSELECT :n\n-- weight 1" in assert_fits_a_mail(run)
    notes = " ".join(library.write_bundle("run", "b.tar.gz").manifest.notes)
    assert "left out: .env, customers.csv" in notes
    assert "stands in for the author's own installation" in notes
    assert "hunter2" not in unpacked(lab / "b.tar.gz")
    shutil.rmtree(lab / "mine")
    again = library.run_bundle("b.tar.gz")
    assert [each.full_label for each in again.results] == [each.full_label for each in run.results]
    assert (len(again.results), again.failures) == (4, ())


def test_data_and_passwords_stay_out(compare, lab, installed, pagelab):
    files = {
        "shop.psql": "CREATE TABLE t (name text);\nCOPY t FROM stdin;\nMs Private\n\\.\n",
        "n.sql": "SELECT count(*) AS n FROM t WHERE name <> 'host=db password=hunter2'",
    }
    specs = installed, f"{installed},set.app.jwt_secret=swordfish"
    text = assert_fits_a_mail(compare(*specs, files=files, setup="shop.psql", metric="n", out="run"))
    assert "SELECT count(*) AS n FROM t WHERE name <> '***';" in text
    assert not any(each in text for each in ("Private", "hunter2", "swordfish"))
    assert not any(b"Private" in path.read_bytes() for path in (lab / "run").rglob("*") if path.is_file())

    with pytest.raises(library.Refused, match="something private") as refused:
        library.write_bundle("run", "b.tar.gz")
    assert "Line 1 of workloads/1/n.sql has a connection string." in refused.value.detail
    assert "The study has a password or a key in its variants." in refused.value.detail
    assert not (lab / "b.tar.gz").exists()
    with pytest.raises(library.Refused, match="exists, and is not a bundle"):
        library.write_bundle("run", "shop.psql")
    manifest = library.write_bundle("run", "b.tar.gz", allow=["study", "workloads/1/n.sql"]).manifest
    assert "The setup file is left out, because it holds the data of a COPY." in manifest.notes
    assert "Private" not in unpacked(lab / "b.tar.gz")
    with pytest.raises(library.Refused, match="need data that it does not hold"):
        library.run_bundle("b.tar.gz")

    def answer(word):
        ours, theirs = pty.openpty()
        os.write(ours, f"{word}\n".encode())
        command = [PAGELAB, "run", "b.tar.gz", "--setup", "missing.psql", "--out", "again"]
        status = subprocess.run(command, stdin=theirs, stderr=theirs, timeout=120).returncode
        os.set_blocking(ours, False)
        said = os.read(ours, 1 << 16).decode()
        for descriptor in (ours, theirs):
            os.close(descriptor)
        assert (status, "Run it? [y/N]" in said, (lab / "again").exists()) == (2, True, False), said
        return said

    assert "the bundle was not run" in answer("")
    assert "there is no setup file" in answer("y")


@pytest.mark.wide
def test_a_reader_gives_data_of_their_own(compare, lab):
    files = {"mine.psql": "CREATE TABLE t (i int);\nCOPY t FROM stdin;\n1\n\\.\n", "n.sql": "TABLE t"}
    compare(files=files, setup="mine.psql", metric="i", out="run")
    library.write_bundle("run", "b.tar.gz")
    (lab / "theirs.psql").write_text("CREATE TABLE t AS SELECT 7 AS i")
    again = library.run_bundle("b.tar.gz", setup="theirs.psql", rounds=4)
    assert (again.results[0].on_variant.value, again.rounds) == (pytest.approx(7), 4)
    assert "other data than the original" in library.format_run(again)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["copy", "directory", "installations", "lost"])
def test_runs_that_cannot_be_bundled_say_why(repository, scratch, bindir, kind):
    specs, said = ["source=my repo"] * 2, "lost its copy"
    if kind == "copy":
        copy = "CREATE TEMP TABLE t (v text);\nCOPY t FROM STDIN;\nMs Private\n\\.\nDROP TABLE t;\n"
        (scratch / "cost.sql").write_text(copy + COST)
        said = "has the data of a COPY"
    elif kind == "directory":
        shutil.rmtree(repository.directory / ".git")
        said = "is not a git clone"
    elif kind == "installations":
        specs, said = [f"bindir={bindir(each)}" for each in ("8k", "4k")], "cannot build the installation"
    assert "Private" not in assert_fits_a_mail(library.compare(*specs, **QUICK))
    if kind == "lost":
        shutil.rmtree(scratch / "run/inputs")
    with pytest.raises(library.PagelabError, match=said):
        library.write_bundle("run", "b.tar.gz")
    with pytest.raises(library.Refused, match="cannot read bundle"):
        read_bundle("b.tar.gz")
