import json
import signal
import subprocess
from pathlib import Path

import pytest

import pagelab as library
from pagelab.errors import Refused
from pagelab.lab.meters.process_table import ProcessTable, process_stat
from pagelab.lab.rounds.loads import pace
from pagelab.lab.rounds.loads.standby_measurement import StandbyMeasurement
from pagelab.lab.study.model import make_study
from pagelab.lab.study.workload_files import resolve_workloads
from support import PAGELAB, is_running, wait_until

FILE = """
kind = "pgbench"
setup = "CREATE TABLE t (i int, pad text)"
run = "INSERT INTO t VALUES (1, repeat('x', 100))"
[parameters]
standby = true
transactions = 20
[settings]
fsync = false
"""


def by_measure(run, variant=None):
    return {each.measure: each for each in run.results if variant in (None, each.variant)}


def postmasters(parent):
    """Return the data directory of each server that a process has started."""
    found = {}
    for pid in ProcessTable().children_of(parent):
        try:
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except OSError:
            continue
        if words[0].endswith("/postgres") and "-D" in words:
            found[pid] = words[words.index("-D") + 1]
    return found


def test_a_delay_on_the_standby_is_its_lag_and_the_other_side_stands_still(compare, installed, monkeypatch):
    working, sample = [], StandbyMeasurement._sample

    def watch(measurement):
        """Note which servers have a process that is not stopped, while one side runs its load."""
        table, own = ProcessTable(), str(measurement.sliced.side.server.directory)
        servers = postmasters(process_stat(measurement.sliced.side.server.pid).parent)
        busy = {
            directory
            for pid, directory in servers.items()
            if any(process_stat(child).state not in ("T", "Z", "") for child in table.children_of(pid))
        }
        working.append((len(servers), busy == {own, f"{own}-standby"}))
        sample(measurement)

    monkeypatch.setattr(StandbyMeasurement, "_sample", watch)
    delayed = f"{installed},set.recovery_min_apply_delay=150ms,name=delayed"
    run = compare(installed, delayed, files={"w.toml": FILE}, workloads=["w.toml"])
    results = by_measure(run)
    assert (list(results), set(working)) == (["time", "lag", "replay"], {(4, True)})
    assert results["lag"].on_variant.value > 0.1
    assert results["lag"].on_variant.standby["longest_lag_seconds"] >= results["lag"].on_variant.value
    # An INSERT of this row and its commit take about 200 bytes of WAL.
    replay = results["replay"].on_baseline
    assert replay.value * replay.standby["replay_bytes_per_second"] == pytest.approx(200, rel=0.5)
    assert all("The standby" in library.format_run(run, format) for format in ("text", "html"))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workloads": "single.toml"}, "a standby needs a concurrent load"),
        ({"workloads": "pgbench-write:standby=maybe"}, "must be on or off"),
        ({"workloads": "quoted.toml"}, "must be true or false"),
        (
            {"workloads": "pgbench-write:standby", "set": {"synchronous_standby_names": "*"}},
            "the lab controls",
        ),
        ({"workloads": "pgbench-write:sync-standby", "base": "set.hot_standby=off"}, "the lab controls"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    Path("single.toml").write_text(FILE.replace('"pgbench"', '"sql"'))
    Path("quoted.toml").write_text(FILE.replace("standby = true", 'standby = "off"'))
    with pytest.raises(Refused, match=said):
        resolve_workloads(make_study({"variants": ["8k", "8k"], **options}))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("setting", "rows", "rate", "measure"),
    [("recovery_min_apply_delay=300ms", 1, 300, "lag"), ("wal_consistency_checking=all", 200, 20, "replay")],
)
def test_a_planted_difference_is_found_and_equal_sides_are_not_called_different(
    compare, installed, monkeypatch, setting, rows, rate, measure
):
    monkeypatch.setattr(pace, "_MOST_UNBROKEN_SECONDS", 0.5)
    text = FILE.replace(
        "VALUES (1, repeat('x', 100))", f"SELECT generate_series(1, {rows}), repeat('x', 100)"
    )
    variants = [installed, f"{installed},name=equal", f"{installed},set.{setting},name=planted"]
    run = compare(*variants, files={"w.toml": text}, workloads=[f"w.toml:rate={rate}"], rounds=8)
    shown = library.format_run(run)
    assert by_measure(run, "planted")[measure].verdict == "slower", shown
    assert {each.verdict for each in by_measure(run, "equal").values()} <= {"same", "unsure"}, shown


@pytest.mark.wide
@pytest.mark.parametrize("spec", ["4k", "8k,pg=15"])
def test_commits_wait_for_a_synchronous_standby_in_steady_state(compare, bindir, spec):
    installed = f"bindir={bindir(spec)}"
    waiting = f"{installed},set.synchronous_commit=remote_apply,set.recovery_min_apply_delay=20ms"
    run = compare(installed, waiting, files={"w.toml": FILE}, workloads=["w.toml:sync_standby"], steady=True)
    result = by_measure(run)["time"]
    assert result.on_variant.value > 0.015
    assert result.on_variant.counters["checkpoints"] > 0


@pytest.mark.wide
@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        (FILE.replace("INSERT INTO t VALUES", "SELECT"), {}, "writes no WAL"),
        (FILE + 'wal_level = "minimal"\nmax_wal_senders = 0', {}, "needs wal_level above minimal"),
        (FILE + 'recovery_min_apply_delay = "1h"', {"timeout": "5s"}, "did not catch up within"),
        (FILE + 'recovery_target_timeline = "7"', {}, "standby failed: FATAL: recovery target timeline 7"),
    ],
    ids=["reads", "minimal", "stuck", "dead"],
)
def test_a_standby_that_cannot_work_fails_its_workload(compare, text, options, said):
    [failure] = compare(files={"w.toml": text}, workloads=["w.toml"], **options).failures
    assert said in failure.cause


@pytest.mark.wide
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_standby_ends_with_pagelab_and_the_run_resumes(lab, installed, pagelab, ending):
    def with_a_stopped_standby():
        servers = postmasters(process.pid)
        children = {pid: ProcessTable().children_of(pid) for pid in servers}
        standbys = [pid for pid, directory in servers.items() if directory.endswith("-standby")]
        is_stopped = any(process_stat(child).state == "T" for pid in standbys for child in children[pid])
        return (
            len(standbys) == 2 and is_stopped and [*servers, *(c for each in children.values() for c in each)]
        )

    (lab / "w.toml").write_text(FILE)
    command = [PAGELAB, "compare", installed, installed, "--workload=w.toml", "--rounds=3", "--out=run"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        pids = wait_until(with_a_stopped_standby, 120)
        process.send_signal(ending)
    wait_until(lambda: not any(map(is_running, pids)))
    assert [each["rounds"] for each in json.loads(pagelab("run", "run", "--json").stdout)["results"]] == [
        3
    ] * 3
