"""How fast `inspect` reads cached files, beside reading them and doing nothing. Target: 1 GB/s per core."""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import harness
from sample_tables import TABLES, sample_cluster, workspace

from pagelab.base.units import parse_size
from pagelab.report.tables.table import Table
from pagelab.storage import inspect_cluster, open_cluster


def plain_read(files):
    buffer = bytearray(256 << 10)  # Stays in the core's cache.
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def median_seconds(contenders, rounds):
    """They take turns, after one round that warms the caches."""
    seconds = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for taken, contender in zip(seconds, contenders, strict=True):
            start = time.perf_counter()
            contender()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in seconds]


def table_speeds(cluster, name, rounds):
    main_file = Path(cluster.find_relation(name, "postgres").path)
    files = list(main_file.parent.glob(f"{main_file.name}*"))
    inspect = partial(inspect_cluster, cluster, database="postgres", relation=name)
    [report] = inspect().relations
    assert report.live_rows
    assert not report.damage
    contenders = [partial(plain_read, files), partial(inspect, jobs=1), partial(inspect, jobs=2)]
    return [f"{report.size_bytes / seconds / 1e9:.2f}" for seconds in median_seconds(contenders, rounds)]


def command_seconds(spec, path):
    commands = [
        [sys.executable, "-m", "pagelab", "inspect", path],
        [harness.bindir(spec) / "pg_checksums", "--check", path],
    ]
    runs = [partial(subprocess.run, command, check=True, capture_output=True) for command in commands]
    return [f"{seconds:.2f}" for seconds in median_seconds(runs, 3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["1k", "4k", "8k", "32k"])
    parser.add_argument("--table-size", type=parse_size, default="256MB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="keep the clusters here, for the next run")
    options = parser.parse_args()
    speeds, commands = [], []
    with workspace(options.keep) as parent:
        for spec in options.specs:
            cluster = open_cluster(sample_cluster(parent, spec, options.table_size))
            for name, (description, *_) in TABLES.items():
                speeds.append([spec, description, *table_speeds(cluster, name, options.rounds)])
            size = sum(report.size_bytes for report in inspect_cluster(cluster).relations)
            commands.append([spec, f"{size / 1e9:.2f}", *command_seconds(spec, cluster.path)])
    columns = ["block", "table", "plain read, GB/s", "inspect, 1 thread", "inspect, 2 threads"]
    harness.publish(Table(columns, speeds, columns[2:]))
    columns = ["block", "cluster, GB", "pagelab inspect, s", "pg_checksums --check, s"]
    harness.publish(Table(columns, commands, columns[1:]))


if __name__ == "__main__":
    main()
