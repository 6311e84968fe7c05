"""The external sort beside PostgreSQL's serial sort, at the same work_mem.

    python benchmarks/external_sort.py [--widths 64 ...] [--budgets 4MB ...] [--rows N] [--presorted]

A width is that of PostgreSQL's minimal tuple: a 16-byte header and bigint columns, so 64 is six bigints.
Our records are as wide, header included. The key is the first column.
"""

import argparse
import ctypes
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import bindir, publish

from pagelab.base.scratch import scratch_directory
from pagelab.base.units import MB
from pagelab.report.tables.table import Table
from pagelab.server.private_server import Server, create_private_cluster
from pagelab.storage.sort import ExternalSort, IntegerKey, Records

HEADER_BYTES = 16
KEY_COLUMN = HEADER_BYTES // 8
KEY_RANGE = 1 << 62
BATCH_ROWS = 4000
SETTINGS = {
    "max_parallel_workers_per_gather": 0,
    "jit": "off",
    "autovacuum": "off",
    "shared_buffers": "16MB",  # Pages of it that a backend touches would count as the sort's memory.
    "io_method": "sync",
    "trace_sort": "on",
}


class Stopwatch:
    seconds = 0.0

    @contextmanager
    def running(self):
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def status_bytes(process, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def our_sort(row_count, width, budget, directory, presorted):
    """Seconds inside the sort, the rise in peak resident memory, and the summary."""
    random, clock = np.random.default_rng(width), Stopwatch()
    rows = np.ones((BATCH_ROWS, width // 8), np.int64)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("self", "VmRSS")
    checksum, count, last = 0, 0, -1
    with clock.running():
        sort = ExternalSort(IntegerKey(at=HEADER_BYTES), budget, directory=directory)
    for start in range(0, row_count, BATCH_ROWS):
        size = min(BATCH_ROWS, row_count - start)
        keys = np.arange(start, start + size) if presorted else random.integers(0, KEY_RANGE, size)
        rows[:size, KEY_COLUMN] = rows[:size, -1] = keys
        checksum ^= np.bitwise_xor.reduce(keys)
        batch = Records.from_array(rows[:size])
        with clock.running():
            sort.add(batch)
    batches = sort.batches()
    while True:
        with clock.running():
            batch = next(batches, None)  # The last call closes the sort and frees its file.
        if batch is None:
            break
        table = batch.data.view(np.int64).reshape(len(batch), -1)
        keys = table[:, KEY_COLUMN]
        assert last <= keys[0]
        assert (keys[:-1] <= keys[1:]).all()
        checksum ^= np.bitwise_xor.reduce(table[:, -1])
        count, last = count + len(keys), keys[-1]
    assert (count, checksum) == (row_count, 0)
    return clock.seconds, status_bytes("self", "VmHWM") - before, sort.summary


def create_table(connection, row_count, width, presorted):
    key = "n" if presorted else f"random(0, {KEY_RANGE - 1})"
    others = ", ".join(f"n AS c{column}" for column in range(1, (width - HEADER_BYTES) // 8))
    connection.execute("DROP TABLE IF EXISTS t")
    connection.execute(
        f"CREATE UNLOGGED TABLE t AS SELECT {key} AS key, {others}"
        f" FROM (SELECT generate_series(1, {row_count}::bigint) AS n) AS series"
    )
    connection.execute("VACUUM (FREEZE, ANALYZE) t")
    connection.execute("CHECKPOINT")


def seconds_of(connection, query):
    clock = Stopwatch()
    with clock.running():
        connection.execute(query)
    return clock.seconds


def postgres_sort(server, row_count, budget):
    """Seconds for the query and for its scan alone, the rise in peak resident memory, and the runs."""
    with server.connect() as connection:
        connection.execute("SELECT set_config('work_mem', %s, false)", [budget])
        # OFFSET has the server fetch every sorted row and send none. With no LIMIT the sort is not bounded.
        scan = seconds_of(connection, f"SELECT * FROM t OFFSET {row_count}")
        before, log_start = status_bytes(connection.info.backend_pid, "VmRSS"), len(server.log())
        query = seconds_of(connection, f"SELECT * FROM t ORDER BY key OFFSET {row_count}")
        peak = status_bytes(connection.info.backend_pid, "VmHWM") - before
    return query, scan, peak, server.log()[log_start:].count("finished writing run")


def compare(server, directory, width, budget, options):
    ours, theirs = [], []
    for _ in range(options.repeats):
        theirs.append(postgres_sort(server, options.rows, budget))
        ours.append(our_sort(options.rows, width, budget, directory, options.presorted))
    seconds, peaks, summaries = zip(*ours, strict=True)
    queries, scans, their_peaks, their_runs = zip(*theirs, strict=True)
    their_seconds = min(queries) - min(scans)
    return [
        str(width),
        budget,
        *(f"{value:.2f}" for value in (min(seconds), their_seconds, min(queries))),
        f"{their_seconds / min(seconds):.1f}x",
        *(f"{max(values) / MB:,.1f}" for values in (peaks, their_peaks)),
        f"{summaries[0].runs} / {summaries[0].merge_passes}",
        str(their_runs[0]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", nargs="+", type=int, choices=range(32, 257, 8), default=[56, 64, 136])
    parser.add_argument("--budgets", nargs="+", default=["4MB", "32MB", "256MB", "1GB"])
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--presorted", action="store_true", help="ascending keys in place of random ones")
    options = parser.parse_args()
    programs, results = bindir("8k"), []
    with scratch_directory(Path(tempfile.gettempdir())) as directory:
        for budget in ("64kB", "4MB"):  # Compiles the kernels.
            our_sort(20_000, 64, budget, directory, presorted=False)
        create_private_cluster(programs, directory / "data", ["--no-data-checksums"])
        with Server(programs, directory / "data", SETTINGS) as server, server.connect() as connection:
            for width in options.widths:
                create_table(connection, options.rows, width, options.presorted)
                results += [compare(server, directory, width, budget, options) for budget in options.budgets]
    columns = ["width", "work_mem", "pagelab s", "PostgreSQL s", "with its scan", "speed-up"]
    columns += ["pagelab MB", "PostgreSQL MB", "runs / passes", "PostgreSQL runs"]
    order = "ascending" if options.presorted else "random"
    publish(Table(columns, results, columns, f"Sorting {options.rows:,} rows with {order} keys"))


if __name__ == "__main__":
    main()
