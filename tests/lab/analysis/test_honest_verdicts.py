"""A verdict is about work that succeeded, was the same on every side, and is shown as it was measured."""

import csv
import io
import sqlite3
import statistics
from contextlib import closing

import pytest

import pagelab as library
from pagelab.lab.analysis.changes import counter_changes
from pagelab.lab.analysis.loads import with_transactions
from pagelab.lab.analysis.result_types import Measured, Result
from pagelab.lab.analysis.transactions import Transactions
from pagelab.lab.runs.samples import Sample
from support.stand_in import COST

ITEMS = "CREATE TABLE items AS SELECT i AS id, 10 AS price, now() AS made FROM generate_series(1, 20) i;"
CONFLICT = """BEGIN ISOLATION LEVEL REPEATABLE READ;
UPDATE items SET price = price + 1 WHERE id = 1;
\\sleep 2 ms
COMMIT;
"""
# This setting stands in for a patch that changes what the server does.
IS_PATCHED = "(current_setting('geqo_effort') = '6')"


@pytest.fixture
def sides(installed):
    return f"{installed},name=base", f"{installed},set.geqo_effort=6,name=patched"


def stored(run, query):
    with closing(sqlite3.connect(run.directory / "run.sqlite")) as connection:
        return connection.execute(query).fetchall()


def test_failed_transactions_are_counted_and_shown(compare, sides):
    files = {"setup.psql": ITEMS, "conflict.pgbench": CONFLICT}
    workloads = ["conflict.pgbench:clients=4,transactions=30"]
    run = compare(*sides, files=files, setup="setup.psql", workloads=workloads)
    [result] = run.results
    succeeded = dict(stored(run, "SELECT variant, sum(work) FROM samples GROUP BY 1"))
    loads = [side.load for side in (result.on_baseline, result.on_variant)]
    failed, attempted = ([load[f"{kind}_transactions"] for load in loads] for kind in ("failed", "attempted"))
    assert failed == [attempted[0] - succeeded[0], attempted[1] - succeeded[1]]
    assert min(failed) > max(attempted) / 3
    said = f'{failed[0]:,} of {attempted[0]:,} transactions failed on "base", and {failed[1]:,} of'
    assert said in " ".join(library.format_run(run).split())
    assert f"{attempted[0]:,} transactions failed on" in library.format_run(run, "html")
    [row] = csv.DictReader(io.StringIO(library.format_run(run, "csv")))
    assert row["variant_failed_transactions"] == str(failed[1])


@pytest.mark.parametrize("order", [1, -1])
def test_a_side_does_not_win_by_failing_its_slow_transactions(compare, sides, order):
    setup = f"""CREATE SEQUENCE turn; CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('turn') % 2 = 1 THEN RETURN; END IF;
        IF {IS_PATCHED} THEN RAISE serialization_failure; END IF;
        PERFORM pg_sleep(0.01); END $$"""
    files = {"setup.psql": setup, "w.pgbench": "SELECT work()"}
    workloads = ["w.pgbench:clients=2,transactions=5"]
    run = compare(*sides[::order], files=files, setup="setup.psql", workloads=workloads, ignore_rows=True)
    [result] = run.results
    base, patched = (result.on_baseline, result.on_variant)[::order]
    assert patched.value < base.value / 2
    assert base.load["failed_transactions"] == 0
    assert patched.load["failed_transactions"] == pytest.approx(
        patched.load["attempted_transactions"] / 2, rel=0.05
    )
    assert (result.verdict, result.fails_more, result.seconds_needed) == ("unsure", "patched", None)
    assert "unsure, failures differ" in library.format_run(run)
    assert "patched fails more transactions" in library.format_run(run, "html")


def judged(verdict, old, new):
    """`old` and `new` give, for each round, the latencies of the transactions that succeeded out of 1,000."""
    side = Measured(1, {}, {}, "", {})
    result = Result("w", "", "b", "a", {}, 0, 0, 0, verdict, len(old), None, "seconds", side, side, 1000, ())
    old, new = (
        Transactions.of_bursts([[Sample({"time": sum(each)}, len(each), each)] for each in by], 1000)
        for by in (old, new)
    )
    return with_transactions(result, old, new, 1, 2)


@pytest.mark.parametrize(
    ("verdict", "old", "new", "shown"),
    [
        ("faster", [1] * 500, [0.5] * 498, "faster"),  # Two more failures cannot explain this.
        ("faster", [1] * 998 + [500] * 2, [1] * 998, "unsure"),  # Here they can.
        ("faster", [1] * 500, [0.5] * 400, "unsure"),
        ("same", [1] * 500, [1] * 400, "unsure"),
        ("slower", [1] * 500, [2] * 400, "slower"),
        ("faster", [1] * 400, [0.5] * 500, "faster"),
    ],
)
def test_only_failures_that_could_explain_a_verdict_withhold_it(verdict, old, new, shown):
    assert judged(verdict, [old] * 3, [new] * 3).verdict == shown


def test_failures_that_differ_by_chance_leave_an_ordinary_unsure():
    old, new = ([[1] * count for count in counts] for counts in ((500, 400, 450), (380, 460, 440)))
    assert judged("unsure", old, new).fails_more == ""
    assert judged("faster", old, new).fails_more == "b"


def test_a_latency_is_a_change_only_with_an_interval_that_excludes_zero():
    def rounds(*tails):
        return [[1] * 980 + [tail] * 20 for tail in tails]

    noisy = judged("unsure", rounds(3, 3, 3, 3), rounds(2, 8, 4, 3))
    assert noisy.on_variant.load["latency_p99_seconds"] > 1.3 * noisy.on_baseline.load["latency_p99_seconds"]
    assert noisy.changes == ()
    [change] = judged("unsure", rounds(3, 3, 3, 3), rounds(5.9, 6, 6.1, 6)).changes
    assert change.name == "latency_p99_seconds"
    assert 90 < change.low_percent < change.change_percent < change.high_percent < 110


def test_a_counter_is_a_change_only_if_it_is_exact_or_certain():
    def changes(old, new):
        return list(counter_changes(*([{"buffers": each} for each in side] for side in (old, new)), 1))

    [exact] = changes([100, 100], [150, 150])
    assert (exact.change_percent, exact.low_percent) == (50, None)
    assert changes([100, 140, 90, 120], [150, 110, 130, 140]) == []
    [certain] = changes([100, 104, 98, 101], [200, 195, 204, 210])
    assert 70 < certain.low_percent < 100 < certain.high_percent < 130


def test_the_server_is_asked_again_before_a_counter_is_called_exact(compare, sides):
    run = compare(
        *sides,
        files={
            "setup.psql": "CREATE TABLE t (i int)",
            "steady.sql": f"INSERT INTO t SELECT generate_series(1, 1000 + 1000 * {IS_PATCHED}::int)",
            "erratic.sql": "INSERT INTO t SELECT generate_series(1, 500 + abs(hashtext(now()::text) % 9000))",
        },
        setup="setup.psql",
        ignore_rows=True,
    )
    steady, erratic = ({each.name: each for each in result.changes} for result in run.results)
    assert (steady["wal_records"].change_percent, steady["wal_records"].low_percent) == (
        pytest.approx(100, abs=1),
        None,
    )
    assert "wal_records" not in erratic or erratic["wal_records"].low_percent is not None
    assert "+100%  " in library.format_run(run)


def test_wal_records_are_counted_across_segments_and_beside_unwritten_ones(compare):
    # Whichever file the directory lists first, it is most likely one of these empty ones.
    unwritten = "for n in $(seq 10 99); do truncate -s 8k pg_wal/0000000100000001000000$n; done"
    message = "pg_logical_emit_message(true, 'p', repeat('x', 9000000))"
    files = {
        "w.toml": f"""before = "COPY (SELECT LIMIT 0) TO PROGRAM '{unwritten}'"
            run = "SELECT count({message}) FROM generate_series(1, 2)"
        """
    }
    [result] = compare(files=files, workloads=list(files)).results
    assert result.on_variant.counters["wal_records.LogicalMessage"] == 2


def test_each_side_is_shown_with_the_one_time_that_was_measured(compare, installed):
    run = compare(installed, installed, installed, files={"q.sql": "SELECT 1"}, rounds=3)
    medians = [
        statistics.median(
            value for (value,) in stored(run, f"SELECT value FROM samples WHERE variant = {side}")
        )
        for side in range(3)
    ]
    shown = [(result.on_baseline.value, result.on_variant.value) for result in run.results]
    assert shown == [(medians[0], medians[1]), (medians[0], medians[2])]


def test_a_side_that_skips_the_work_gets_no_verdict(compare, sides):
    setup = f"""{ITEMS} CREATE TABLE log (id int, at timestamptz);
        CREATE FUNCTION sell(wanted int) RETURNS void LANGUAGE sql
        AS $$ UPDATE items SET price = price + 1 WHERE id = wanted AND NOT {IS_PATCHED} $$"""
    pick = "\\set id random(1, 20)\n"
    files = {
        "read.pgbench": f"{pick}SELECT clock_timestamp(), price * {IS_PATCHED}::int AS p FROM items",
        "tag.pgbench": f"{pick}DELETE FROM items WHERE id = :id AND NOT {IS_PATCHED}",
        "hidden.pgbench": f"{pick}INSERT INTO log VALUES (:id, now()); SELECT sell(:id)",
        "piped.pgbench": f"\\startpipeline\nSELECT {IS_PATCHED} AS p;\n\\endpipeline",
        "hidden.sql": "SELECT sell(3)",
        "clock.sql": f"SELECT clock_timestamp(), {IS_PATCHED} AS p FROM items",
    }
    run = compare(*sides, files=files | {"setup.psql": setup}, setup="setup.psql", workloads=list(files))
    assert run.results == ()
    assert {failure.variant for failure in run.failures} == {"patched"}
    expected = [
        'other values in column "p"',
        "the script's DELETE gives DELETE 0 instead of DELETE 1",
        'table public.items has other values in column "price"',
        'other values in column "p"',
        'table public.items has other values in column "price"',
        'clock.sql:1 has other values in column "p"',
    ]
    for failure, said in zip(run.failures, expected, strict=True):
        assert said in failure.cause


def test_the_clock_and_random_numbers_are_no_difference_between_sides(compare, sides):
    script = """\\set id random(1, 20)
        SELECT price AS old, made FROM items WHERE id = :id \\gset
        UPDATE items SET price = :old + (random() * 9)::int WHERE id = :id AND random() < 0.5;
        INSERT INTO log VALUES (:id, now(), NULL, 1 / 3.0);"""
    files = {
        "setup.psql": f"{ITEMS} CREATE TABLE log (id int, at timestamptz, n text, f float8)",
        "w.pgbench": script,
    }
    run = compare(*sides, files=files, setup="setup.psql", workloads=["w.pgbench:clients=2,transactions=20"])
    assert run.failures == ()
    [warning] = run.results[0].warnings
    assert all(f'column "{name}"' in warning for name in ("made", "at"))
    assert '"price"' not in warning


def test_a_setting_under_comparison_is_not_undone(compare, installed):
    files = {
        "setup.psql": "ALTER DATABASE postgres SET random_page_cost = 9; ALTER ROLE ALL SET work_mem = '5MB'",
        "cost.sql": COST,
        "undone.sql": f"SET random_page_cost = 1; {COST}",
    }
    variants = [f"{installed},set.random_page_cost={cost}" for cost in (2, 3)]
    run = compare(*variants, files=files, setup="setup.psql", metric="cost")
    [result], [failure] = run.results, run.failures
    assert (result.on_baseline.value, result.on_variant.value) == (2, 3)
    assert result.on_variant.settings["work_mem"] == "5MB"
    assert "overrides random_page_cost" in failure.cause

    script = {"cost.pgbench": "SELECT 1 / (current_setting('random_page_cost') <> '9')::int"}
    script["undone.pgbench"] = "SET random_page_cost = 1; SELECT 1"
    run = compare(*variants, files=script, setup="setup.psql", workloads=list(script))
    [result], [failure] = run.results, run.failures
    assert (result.workload, "overrides random_page_cost" in failure.cause) == ("cost", True)

    local = "BEGIN; SET LOCAL random_page_cost = 1; SELECT 1; COMMIT"
    files = {"local.sql": local, "function.pgbench": "SELECT set_config('random_page_cost', '1', true)"}
    run = compare(*variants, files=files, setup="setup.psql", workloads=list(files))
    assert ["overrides random_page_cost" in each.cause for each in run.failures] == [True, True]
