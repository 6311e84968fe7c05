"""`pagelab forecast wal`: its error against servers that do the same work, and its speed beside pg_waldump.

python benchmarks/wal_forecast.py [accuracy] [speed]
"""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import bindir, publish

from pagelab.base.files import remove_tree
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.base.units import format_size
from pagelab.forecast import forecast_wal
from pagelab.report.tables.table import Table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import wal_loads

SIZES = {"4k": 4096, "32k": 32768}


def record(spec, directory, load):
    remove_tree(directory)
    with wal_loads.running(bindir(spec), directory) as (_, connection):
        wal_loads.age(connection, load)
        return wal_loads.record(connection, load)


def accuracy(place):
    rows, directory = [], place / "data"
    for name, load in wal_loads.LOADS.items():
        start, end = record("8k", directory, load)
        forecast = forecast_wal(directory, start=start, end=end, cluster=directory)
        rows.append([name, format_size(forecast.wal_bytes)])
        for spec, size in SIZES.items():
            *_, real = wal_loads.waldump_totals(bindir(spec), directory, record(spec, directory, load))
            found = forecast.at(size)
            rows[-1] += [
                format_size(real),
                f"{found.wal_bytes / real - 1:+.1%}",
                f"{found.scaled_percent:.0f}%",
            ]
    columns = ["load", "8k", *(f"{spec}{what}" for spec in SIZES for what in ("", " error", " scaled"))]
    publish(Table(columns, rows, columns[1:]))


def seconds_and_peak(*command):
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def speed(place):
    """The longer WAL has ten times as many checkpoint cycles, each of the same size."""
    load, directory, rows = wal_loads.LOADS["skewed updates of an indexed column"], place / "speed", []
    with wal_loads.running(bindir("8k"), directory) as (_, connection):
        wal_loads.age(connection, load)
        recordings = [wal_loads.record(connection, load, cycles=cycles) for cycles in (10, 100)]
    for start, end in recordings:
        ours = functools.partial(
            seconds_and_peak, sys.executable, "-m", "pagelab", "forecast", "wal", directory
        )
        dump = functools.partial(seconds_and_peak, bindir("8k") / "pg_waldump", "-p", directory / "pg_wal")
        seconds, peak = min(ours("--start", start, "--end", end) for _ in range(3))
        peers = (
            min(dump("-s", start, "-e", end, *options) for _ in range(3))[0] for options in ([], ["--stats"])
        )
        size = forecast_wal(directory, start=start, end=end).wal_bytes
        rows.append([format_size(size), *(f"{each:.2f} s" for each in (seconds, *peers)), format_size(peak)])
    columns = ["WAL", "forecast wal", "pg_waldump", "pg_waldump --stats", "peak memory"]
    publish(Table(columns, rows, columns))


PARTS = {"accuracy": accuracy, "speed": speed}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    with scratch_directory(work_place()) as scratch:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](scratch)
