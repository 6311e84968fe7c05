"""A long-lived pgbench load, in turns and in steady state. The scripts have costs that are known."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

import pagelab as library
from pagelab.base.processes import start_process
from pagelab.lab.meters.process_table import process_stat
from support import wait_until

# This setting stands in for a patch: it is 0 on the baseline and 1 on the variant.
IS_PATCHED = "(current_setting('geqo_effort')::int - 5)"
TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 2000), 0"


@pytest.fixture
def sides(installed):
    return f"{installed},name=base", f"{installed},set.geqo_effort=6,name=patched"


def only_result(run):
    assert run.failures == ()
    [result] = run.results
    return result


def test_rate_and_latencies_are_on_the_sides_own_clock(compare, sides):
    files = {"sleep.pgbench": f"SELECT pg_sleep(0.004 + 0.006 * {IS_PATCHED})"}
    run = compare(*sides, files=files, workloads="sleep.pgbench:clients=8,transactions=5", rounds=3)
    result = only_result(run)
    for side, least_seconds in ((result.on_baseline, 0.004), (result.on_variant, 0.010)):
        median = side.load["latency_p50_seconds"]
        assert least_seconds <= median < least_seconds + 0.004
        # The time during which the other side runs must be in neither figure.
        assert side.load["transactions_per_second"] == pytest.approx(8 / median, rel=0.3)
        for name, (low, high) in side.load_intervals.items():
            assert low <= side.load[name] <= high
    assert {"transactions_per_second", "latency_p50_seconds"} <= {each.name for each in result.load_changes}
    assert result.change_percent > 40
    assert "The protocol was simple." in library.format_run(run)


def test_a_mix_runs_its_scripts_by_weight_with_its_options_and_variables(compare, sides):
    files = {
        "read.pgbench": "SELECT :size",
        "write.pgbench": "SELECT pg_logical_emit_message(false, 'p', repeat('x', :size)) IS NULL",
    }
    mix = ["read.pgbench@9:size=10000,protocol=prepared", "write.pgbench@1"]
    result = only_result(compare(*sides, files=files, workloads=mix, measure="wal"))
    assert (result.workload, result.protocol) == ("read@9+write@1", "prepared")
    assert result.on_variant.value == pytest.approx(1_000, rel=0.2)
    assert any("just after a checkpoint" in warning for warning in result.warnings)


def test_at_a_fixed_rate_the_latency_is_judged(compare, sides):
    files = {"q.pgbench": f"SELECT pg_sleep(0.002 + 0.010 * {IS_PATCHED})"}
    result = only_result(
        compare(*sides, files=files, workloads="q.pgbench:rate=200,clients=8,transactions=5")
    )
    for side in (result.on_baseline, result.on_variant):
        assert side.load["transactions_per_second"] == pytest.approx(200, rel=0.3)
    assert result.on_variant.value - result.on_baseline.value == pytest.approx(0.010, abs=0.005)


def test_retries_are_counted_and_are_no_failures(compare, sides):
    script = "BEGIN ISOLATION LEVEL REPEATABLE READ;\nUPDATE t SET n = 1 WHERE id = 1;\nCOMMIT;"
    files = {"setup.psql": TABLE, "q.pgbench": script}
    workload = "q.pgbench:clients=3,max-tries=100000,transactions=20"
    load = only_result(compare(*sides, files=files, setup="setup.psql", workloads=workload)).on_variant.load
    assert (load["failed_transactions"], load["retried_transactions"] > 0) == (0, True)


def test_a_stall_counts_in_the_time_and_not_in_the_median(compare, sides):
    stall = f"SELECT pg_sleep(0.05 * {IS_PATCHED} * (random() < 0.002)::int)"
    result = only_result(compare(*sides, files={"q.pgbench": stall}, workloads="q.pgbench", rounds=3))
    # One transaction in 500 stalls for 50 ms.
    assert result.on_variant.value - result.on_baseline.value > 40e-6
    assert result.on_variant.load["latency_p50_seconds"] < 0.005
    assert result.on_variant.load["latency_p999_seconds"] >= 0.05


def test_a_cached_load_misses_nothing_and_memory_makes_it_miss(compare, installed):
    def missed_bytes(**options):
        result = only_result(compare(workloads="pgbench-read:transactions=20", scale=1, **options))
        return result.on_variant.counters["read_bytes"]

    assert missed_bytes() == 0
    assert missed_bytes(memory="10%") > 4000


def test_steady_state_counts_whole_cycles_and_draws_them(compare, sides):
    emit = f"SELECT pg_logical_emit_message(false, 'p', repeat('x', 3000 * (1 + {IS_PATCHED}))) IS NULL"
    files = {
        "setup.psql": TABLE,
        "q.pgbench": f"\\set id random(1, 2000)\nUPDATE t SET n = 1 WHERE id = :id;\n{emit};",
    }
    options = {"setup": "setup.psql", "workloads": "q.pgbench:clients=2", "set": {"fsync": "off"}}
    run = compare(*sides, files=files, steady=True, measure=["time", "wal"], **options)
    assert run.failures == ()
    time, wal = run.results
    for side, emitted in ((time.on_baseline, 3000), (time.on_variant, 6000)):
        assert emitted < side.counters["wal_bytes"] < emitted + 1000
        assert side.counters["checkpoints"] >= run.rounds
        assert len(side.timeline.checkpoints) >= 2
        assert "wal_image_bytes" not in side.counters
    assert wal.on_variant.value == pytest.approx(time.on_variant.counters["wal_bytes"], rel=0.05)
    assert "just after a checkpoint" not in library.format_run(run)
    page = library.format_run(run, "html")
    assert (page.count("<polyline"), "A checkpoint on patched" in page) == (6, True)
    assert json.loads(library.format_run(run, "json"))["results"][0]["on_variant"]["timeline"]["measured"]
    assert library.read_run(run.directory).results == run.results


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workloads": "seq-scan", "steady": True}, "needs a concurrent load"),
        ({"workloads": "pgbench-read:protocol=quick"}, 'the protocol "quick"'),
        ({"workloads": "q.pgbench@0"}, "must be from 1"),
        ({"workloads": "q.pgbench:sise=3"}, 'no parameter "sise"'),
        ({"workloads": "q.pgbench", "memory": "1kB"}, "less than 1MB"),
    ],
)
def test_a_bad_load_is_refused(compare, options, said):
    with pytest.raises(library.Refused, match=said):
        compare(files={"q.pgbench": "SELECT :size"}, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_stopped_process_outlives_pagelab(lab, sides, number):
    def descendants(root):
        stats = {int(name): process_stat(int(name)) for name in os.listdir("/proc") if name.isdigit()}
        found = {root}
        while more := {pid for pid, stat in stats.items() if stat.parent in found} - found:
            found |= more
        return {pid: stats[pid].state for pid in found - {root}}

    def stopped_and_others():
        found = descendants(process.pid)
        return found if list(found.values()).count("T") > 3 else None

    Path("q.pgbench").write_text("SELECT 1")
    words = ["compare", *sides, "--workload", "q.pgbench", "--rounds", "1000"]
    with start_process([sys.executable, "-m", "pagelab", *words]) as process:
        try:
            seen = wait_until(stopped_and_others)
        finally:
            process.send_signal(number)
    wait_until(lambda: all(process_stat(pid).state in ("", "Z") for pid in seen))


def test_a_side_that_cannot_keep_the_rate_is_named(compare, sides):
    files = {"q.pgbench": f"SELECT pg_sleep(0.04 * {IS_PATCHED})"}
    result = only_result(compare(*sides, files=files, workloads="q.pgbench:rate=100,transactions=3"))
    assert [warning.split()[0] for warning in result.warnings if "cannot keep up" in warning] == ['"patched"']


def test_a_load_that_only_reads_has_no_verdict_on_wal_in_steady_state(compare, sides):
    result = only_result(
        compare(*sides, files={"q.pgbench": "SELECT 1"}, workloads="q.pgbench", steady=True, measure="wal")
    )
    assert (result.verdict, result.seconds_needed) == ("unsure", None)
    assert any("is not judged" in warning for warning in result.warnings)
