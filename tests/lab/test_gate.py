"""The exit statuses for CI, and the example workflow that uses them."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import pagelab as library
from pagelab.cli.app import make_app
from pagelab.cli.gate import exit_status
from support import EXTENSION, PAGELAB, REPOSITORY, output_of

EXAMPLE = REPOSITORY / "examples/github-actions.yml"
WORKFLOW = yaml.safe_load(EXAMPLE.read_text())
STEPS = {step["name"]: step["run"] for step in WORKFLOW["jobs"]["instructions"]["steps"] if "run" in step}


@pytest.fixture
def stored(scratch):
    """A real run with two unsure verdicts, and a workload that failed."""
    with closing(sqlite3.connect(scratch / "run.sqlite", isolation_level=None)) as connection:
        connection.executescript((REPOSITORY / "tests/formats/v1/run.sql").read_text())
        yield connection


@pytest.mark.parametrize(
    ("verdicts", "changes", "statuses"),
    [
        (["same", "faster"], {}, [0, 0, 0, 0]),
        (["same", "unsure"], {}, [0, 0, 4, 4]),
        (["larger", "same"], {}, [0, 3, 0, 3]),
        (["unsure", "worse"], {}, [0, 3, 4, 3]),
        (["slower", "unsure"], {"failures": ("one",)}, [1, 3, 1, 3]),
        (["same", "same"], {"is_complete": False}, [0, 1, 4, 4]),
        ([], {"is_complete": False}, [0, 1, 4, 4]),
    ],
)
def test_the_gravest_finding_decides(stored, scratch, verdicts, changes, statuses):
    run = library.read_run(scratch)
    results = tuple(replace(run.results[0], verdict=verdict) for verdict in verdicts)
    run = replace(run, **{"results": results, "failures": ()} | changes)
    flags = [(False, False), (True, False), (False, True), (True, True)]
    assert [exit_status(run, fail_on_slower=one, fail_on_unsure=other) for one, other in flags] == statuses


def test_report_gates_only_when_asked(stored, scratch, pagelab):
    pagelab("report", scratch)
    pagelab("report", scratch, "--fail-on-slower", status=1)
    stored.execute("DELETE FROM facts WHERE name = 'failures'")
    [name] = {each["name"] for each in [*_workloads(stored).values()]} - {"seq-scan", "pgbench-write"}
    stored.execute("UPDATE facts SET json = json_remove(json, ?) WHERE name = 'workloads'", [f'$."{name}"'])
    done = pagelab("report", scratch, "--json", "--fail-on-slower", "--fail-on-unsure", status=4)
    assert done.stdout.startswith("{")
    assert "--fail-on-unsure fails on seq-scan, pgbench-write" in done.stderr


def _workloads(connection):
    [(text,)] = connection.execute("SELECT json FROM facts WHERE name = 'workloads'")
    return yaml.safe_load(text)


@pytest.mark.parametrize("command", ["compare 8k 4k", "series 8k a.patch", "bisect . a b", "run s.toml"])
def test_every_command_that_measures_has_both_gates(command):
    _, bound, _ = make_app().parse_args([*command.split(), "--fail-on-unsure"], exit_on_error=False)
    assert (bound.arguments["running"].fail_on_unsure, bound.arguments["running"].fail_on_slower) == (1, 0)


def test_actionlint_accepts_the_example(scratch):
    actionlint = output_of(sys.executable, REPOSITORY / "tests/support/actionlint.py")
    assert shutil.which("shellcheck"), "without it, actionlint does not check the commands"
    output_of(actionlint, EXAMPLE)
    (scratch / "bad.yml").write_text(EXAMPLE.read_text().replace('"$MARGIN"', "$MARGIN"))
    assert (
        "SC2086" in subprocess.run([actionlint, scratch / "bad.yml"], capture_output=True, text=True).stdout
    )


def test_the_example_installs_what_a_build_needs():
    needed = re.search(r'(?s)system_packages="(.*?)"', (REPOSITORY / "scripts/setup.sh").read_text())[1]
    assert {*needed.split(), "valgrind"} <= set(STEPS["Install a compiler and valgrind"].split())


def run_job(repository, scratch, *, installs=False, **variables):
    """Run the steps on a pull request's merge commit, as a runner does. Return the status of the last."""
    repository.git("switch", "--quiet", "--detach", "main")
    repository.git("merge", "--quiet", "--no-ff", "--message", "Merge", "change")
    output_of("git", "clone", "--quiet", "--depth=2", repository.directory.as_uri(), scratch / "checkout")
    (scratch / "temp").mkdir()
    files = {"RUNNER_TEMP": "temp", "GITHUB_STEP_SUMMARY": "summary.md", "GITHUB_PATH": "path"}
    environment = os.environ | WORKFLOW["env"] | {"PAGELAB": str(REPOSITORY)} | variables
    environment |= {name: str(scratch / file) for name, file in files.items()}
    (scratch / "path").write_text("" if installs else f"{PAGELAB.parent}\n")
    if installs:
        environment.pop("PYTHONPATH", None)
    for name, script in list(STEPS.items())[1 if installs else 2 :]:
        path = os.pathsep.join([*(scratch / "path").read_text().split(), os.environ["PATH"]])
        options = {"cwd": scratch / "checkout", "env": environment | {"PATH": path}}
        done = subprocess.run(["bash", "-e", "-c", script], capture_output=True, text=True, **options)
        assert done.returncode == 0 or name == "Judge the result", done.stderr
    assert {path.name for path in (scratch / "temp/result").iterdir() if path.stat().st_size} == {
        "report.html",
        "report.txt",
        "bundle.tar.gz",
    }
    return done.returncode


@pytest.mark.wide
@pytest.mark.parametrize(("percent", "status", "installs"), [(20, 3, False), (0, 0, True)])
def test_the_example_judges_a_pull_request_of_a_fork(repository, scratch, percent, status, installs):
    work = "SELECT count(*) > 0 FROM generate_series(1, 20 * current_setting('random_page_cost')::float::int)"
    target = repository.commit("Add a workload", **{"work.sql": work})
    repository.git("switch", "--quiet", "--create", "change")
    repository.commit("Change it", percent)
    assert run_job(repository, scratch, installs=installs, WORKLOADS="work.sql") == status
    verdict = "slower" if percent else "same"
    assert re.search(rf"(?m)^\| work \| instructions \|.*\b{verdict}", (scratch / "summary.md").read_text())
    manifest = output_of("tar", "-xOf", scratch / "temp/result/bundle.tar.gz", "pagelab-bundle/bundle.json")
    sources = [variant["source"] for variant in yaml.safe_load(manifest)["variants"]]
    assert [(each["commit"], len(each["changes"])) for each in sources] == [(target, 0), (target, 1)]


@pytest.mark.wide
def test_the_example_judges_a_pull_request_of_an_extension(repository, scratch, bindir):
    files = {path.name: path.read_text() for path in Path(EXTENSION).iterdir()}
    work = (
        'setup = "CREATE EXTENSION page_size"\nrun = "SELECT sum(page_size()) FROM generate_series(1, 999)"'
    )
    repository.commit("Become an extension", **files, **{"work.toml": work})
    repository.git("switch", "--quiet", "--create", "change")
    slow = files["page_size.c"].replace(
        "\tPG_RETURN", "\tfor (volatile int i = 0; i < 50; i++);\n\tPG_RETURN"
    )
    repository.commit("Waste time", **{"page_size.c": slow})
    variables = {"KIND": "extension", "BASE": f"bindir={bindir('8k')}", "WORKLOADS": "work.toml"}
    assert run_job(repository, scratch, **variables) == 3
    assert r"| page\_size (page\_size.so) |" in (scratch / "summary.md").read_text()
