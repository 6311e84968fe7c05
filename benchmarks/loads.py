"""How precisely `pagelab compare` judges a pgbench load, beside three plain pgbench runs a side.

    python benchmarks/loads.py [precision] [planted] [false-alarms] [stall] [steady-wal] [RUNS]

All take about an hour, and need an otherwise idle machine. RUNS lowers the number of runs of each case.
"""

import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import bindir, publish

import pagelab
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.base.units import format_size
from pagelab.lab.analysis.statistics import estimate
from pagelab.lab.study.settings import QUIET
from pagelab.report.tables.table import Table
from pagelab.server.private_server import Server, create_private_cluster

PLANTED_PERCENT, CALIBRATION_TURNS = 5, 1500
BUILT_INS = {"pgbench-read": "select-only", "pgbench-write": "simple-update"}
WRITE = """\\set aid random(1, 100000 * :scale)
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;
SELECT abalance, {extra} FROM pgbench_accounts WHERE aid = :aid;
INSERT INTO pgbench_history (tid, bid, aid, delta) VALUES (1, 1, :aid, 1);
END;
"""
EXTRA_WORK = "(SELECT count(*) >= 0 FROM generate_series(1, current_setting('bench.amount')::int))"
# Every client waits for the end of the first 200 ms of each 5 s, as behind a lock.
STALL = "pg_sleep(current_setting('bench.amount')::int * (0.2 - extract(epoch FROM clock_timestamp()) % 5))"
OUTCOME_COLUMNS = ["case", "runs", "slower", "faster", "lowest", "median", "highest", "median time"]


def compare(*variants, script=None, **options):
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        if script:
            (scratch / "load.pgbench").write_text(script)
            options |= {"workloads": f"{scratch}/load.pgbench:clients=4,protocol=prepared", "scale": 2}
        run = pagelab.compare(*variants, out=scratch / "run", **options)
    [result] = run.results
    print(
        f"{time.strftime('%T')} {result.label}: {result.change_percent:+.2f}% ({result.low_percent:+.2f} to "
        f"{result.high_percent:+.2f}) {result.verdict}, {result.rounds} rounds in {run.seconds:.0f} s",
        file=sys.stderr,
    )
    return result, run.seconds


def with_amount(amount, extra, **options):
    sides = (
        f"8k,set.bench.amount={round(each)},name={name}" for name, each in (("base", 0), ("planted", amount))
    )
    return compare(*sides, script=WRITE.format(extra=extra), **options)


@contextmanager
def plain_server(spec, settings):
    with scratch_directory(work_place()) as scratch:
        create_private_cluster(bindir(spec), scratch / "data", ["--data-checksums"])
        with Server(bindir(spec), scratch / "data", settings) as server:
            pgbench(server, "--initialize", "--scale=2")
            yield server


def pgbench(server, *options):
    command = [bindir("8k") / "pgbench", *options, server.conninfo()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def plain_load(server, workload, seconds):
    printed = pgbench(server, "-n", "-c4", "-Mprepared", f"-b{BUILT_INS[workload]}", f"-T{seconds}")
    return int(re.search(r"actually processed: (\d+)", printed)[1])


def interval(change, low, high):
    return f"{change:+.1f}% ({low:+.1f} to {high:+.1f})"


def precision(_):
    rows = []
    for workload in BUILT_INS:
        ours, _ = compare("8k", "4k", workloads=workload, budget="2min", margin="0.1%")
        with ExitStack() as stack:
            old, new = (stack.enter_context(plain_server(spec, QUIET)) for spec in ("8k", "4k"))
            ratios = [
                math.log(plain_load(old, workload, 20) / plain_load(new, workload, 20)) for _ in range(3)
            ]
        plain = estimate(ratios, 1, 2)
        figures = (
            (ours.change_percent, ours.low_percent, ours.high_percent),
            (plain.change, plain.low, plain.high),
        )
        rows.append([workload, *(interval(*each) for each in figures)])
    publish(Table(["4k against 8k", "pagelab, 2 min", "three pgbench runs of 20 s a side"], rows))


def outcomes(case, runs, measure):
    results, seconds = zip(*(measure() for _ in range(runs)), strict=True)
    verdicts, changes = [each.verdict for each in results], [each.change_percent for each in results]
    return [
        case,
        *map(str, (runs, verdicts.count("slower"), verdicts.count("faster"))),
        *(f"{pick(changes):+.1f}%" for pick in (min, statistics.median, max)),
        f"{statistics.median(seconds):.0f} s",
    ]


def planted(runs):
    """A large amount of the work, whose cost is easy to measure, gives the amount that costs 5%."""
    large, _ = with_amount(CALIBRATION_TURNS, EXTRA_WORK, budget="20s")
    amount = CALIBRATION_TURNS * PLANTED_PERCENT / large.change_percent
    row = outcomes("a planted 5%", min(runs, 10), lambda: with_amount(amount, EXTRA_WORK, budget="2min"))
    publish(Table(OUTCOME_COLUMNS, [row], OUTCOME_COLUMNS[1:]))


def stall(runs):
    row = outcomes("200 ms every 5 s", min(runs, 3), lambda: with_amount(1, STALL, budget="2min"))
    publish(Table(OUTCOME_COLUMNS, [row], OUTCOME_COLUMNS[1:]))


def false_alarms(runs):
    cases = {
        "a load": {"workloads": "pgbench-write", "budget": "5s"},
        "--steady": {"workloads": "pgbench-write", "steady": True, "budget": "5s"},
        "planned looks, on a query": {"workloads": "index-only-scan", "budget": "20s"},
    }
    rows = [
        outcomes(case, runs, lambda options=options: compare("8k", "8k", **options))
        for case, options in cases.items()
    ]
    publish(Table(OUTCOME_COLUMNS, rows, OUTCOME_COLUMNS[1:], "No true change"))


def steady_wal(_):
    """Checkpoints are spaced by WAL. A spacing by time would follow the machine's drifting speed."""
    spacing = {"max_wal_size": "128MB", "min_wal_size": "32MB"}
    ours, _ = compare("8k", "8k", workloads="pgbench-write", steady=True, set=spacing, budget="90s")
    with plain_server("8k", spacing) as server, server.connect() as connection:
        [start] = connection.execute("SELECT pg_current_wal_insert_lsn()").fetchone()
        transactions = plain_load(server, "pgbench-write", 300)
        [written] = connection.execute("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]).fetchone()
    steady, plain = ours.on_baseline.counters["wal_bytes"], float(written) / transactions
    row = [format_size(steady), format_size(plain), f"{steady / plain - 1:+.1%}"]
    publish(
        Table(["--steady", "plain pgbench, 5 min", "difference"], [row], title="WAL for each transaction")
    )


PARTS = {
    "precision": precision,
    "planted": planted,
    "false-alarms": false_alarms,
    "stall": stall,
    "steady-wal": steady_wal,
}

if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if not word.isdigit()]
    if not set(names) <= set(PARTS):
        sys.exit(__doc__)
    for name in names or PARTS:
        PARTS[name](next((int(word) for word in sys.argv[1:] if word.isdigit()), 20))
