"""`pagelab convert` from 8k to 4k, beside copying and beside dump and restore. Every time includes a sync.

    python benchmarks/conversion.py [speed] [growth] [small-tables] [moved-values] [--keep DIR]

`growth` compares scale 1 with --scale, 10 by default, and needs 4.5 GB of disk for each unit.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import bindir, publish
from sample_tables import SETTINGS, workspace

from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree, sync_filesystem, tree_bytes
from pagelab.base.processes import run_program
from pagelab.base.units import format_size
from pagelab.lab.study.tpch import load_tables
from pagelab.report.tables.table import Table
from pagelab.server.private_server import Server, create_private_cluster

REPEATS = 5
SMALL_TABLES = 10_000
TABLES_WITH_MOVED_VALUES = 6_000
LOADING = SETTINGS | {"maintenance_work_mem": "1GB", "max_wal_size": "16GB"}
# What someone in a hurry would restore with. fsync is off, and one sync follows.
RESTORING = SETTINGS | {"maintenance_work_mem": "256MB", "max_wal_size": "16GB"}
INDEXES = [
    "create unique index on lineitem (l_orderkey, l_linenumber)",
    "create index on lineitem (l_partkey, l_suppkey)",
    "create index on lineitem (l_shipdate)",
    "create index on lineitem (l_extendedprice)",
    'create index on lineitem (l_comment collate "en-x-icu")',
]


def made_once(path, fill):
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        remove_tree(unfinished)
        create_private_cluster(bindir("8k"), unfinished, ["--data-checksums"])
        with Server(bindir("8k"), unfinished, LOADING) as server, server.connect() as connection:
            fill(connection)
        # Old WAL would slow only `cp`.
        run_program([bindir("8k") / "pg_resetwal", unfinished], server_account())
        unfinished.rename(path)
    return path


def lineitem(place, scale):
    def fill(connection):
        load_tables(connection, scale, ["lineitem"])
        for statement in [
            *INDEXES,
            "analyze",
            "delete from lineitem where hashint8(l_orderkey * 8 + l_linenumber) % 10 = 0",
        ]:
            connection.execute(statement)

    return made_once(place / f"lineitem-{scale}", fill)


def timed(work, place):
    """Seconds, from an idle disk to an idle disk, and what `work` returned."""
    remove_tree(place / "new")
    sync_filesystem(place)
    started = time.perf_counter()
    result = work()
    sync_filesystem(place)
    return time.perf_counter() - started, result


def peak_bytes_of(*command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024


def convert_and_copy(old, place, repeats, copied=None):
    """Median seconds of each, in turns after one run that fills the caches; and convert's peak memory."""
    convert = [sys.executable, "-m", "pagelab", "convert", old, place / "new", "--block-size=4k"]
    timed(lambda: peak_bytes_of(*convert), place)
    if copied:
        remove_tree(copied)
        (place / "new").rename(copied)
    copies, conversions = [], []
    for _ in range(repeats):
        copies.append(timed(lambda: peak_bytes_of("cp", "-r", copied or old, place / "new"), place)[0])
        conversions.append(timed(lambda: peak_bytes_of(*convert), place))
    seconds, peaks = zip(*conversions, strict=True)
    print(
        "cp",
        *(f"{one:.2f}" for one in copies),
        "convert",
        *(f"{one:.2f}" for one in seconds),
        file=sys.stderr,
    )
    return statistics.median(seconds), statistics.median(copies), max(peaks)


def dump_and_restore(source, place):
    create_private_cluster(bindir("4k"), place / "new", ["--data-checksums"])
    with Server(bindir("8k"), source, SETTINGS) as server:
        peak_bytes_of(
            bindir("8k") / "pg_dump",
            "-j2",
            "-Fd",
            "-Z0",
            "--no-sync",
            "-f",
            place / "dump",
            server.conninfo(),
        )
    with Server(bindir("4k"), place / "new", RESTORING) as server:
        peak_bytes_of(bindir("4k") / "pg_restore", "-j2", "-d", server.conninfo(), place / "dump")
        with server.connect() as connection:
            connection.execute("vacuum freeze")
    shutil.rmtree(place / "dump")


def speed(place):
    old = lineitem(place, 1)
    ours, copy, peak = convert_and_copy(old, place, REPEATS)
    remove_tree(place / "source")
    peak_bytes_of("cp", "-a", old, place / "source")  # A server would set hint bits in the original.
    restore, _ = timed(lambda: dump_and_restore(place / "source", place), place)
    remove_tree(place / "source")
    methods = {"cp -r": copy, "pagelab convert": ours, "pg_dump -j2, pg_restore -j2, VACUUM FREEZE": restore}
    rows = [[name, f"{seconds:.1f} s", f"{seconds / ours:.2f}"] for name, seconds in methods.items()]
    title = f"lineitem at scale 1, {format_size(tree_bytes(old))}. convert's peak memory: {format_size(peak)}"
    publish(Table(["method", "time", "times convert's"], rows, ["time", "times convert's"], title))


def growth(place, largest):
    rows = []
    for scale in (1, largest):
        old = lineitem(place, scale)
        ours, copy, peak = convert_and_copy(old, place, 3 if scale == 1 else 1)
        rows.append(
            [str(scale), format_size(tree_bytes(old)), f"{copy:.1f} s", f"{ours:.1f} s", format_size(peak)]
        )
    columns = ["scale", "size", "cp -r", "convert", "peak memory"]
    publish(Table(columns, rows, columns))


def many_tables(place):
    def fill(connection):
        for number in range(SMALL_TABLES):
            connection.execute(
                f"create table t{number} (id int primary key, note text);"
                f"insert into t{number} select g, md5(g::text) from generate_series(1, 20) g"
            )

    return made_once(place / "small-tables", fill)


def small_tables(place):
    old = many_tables(place)
    ours, copy, peak = convert_and_copy(old, place, 3, copied=place / "converted")
    remove_tree(place / "converted")
    rows = [[f"{copy:.1f} s", f"{ours:.1f} s", f"{3 * copy + 5:.1f} s", format_size(peak)]]
    columns = ["cp -r of the new cluster", "convert", "target", "peak memory"]
    publish(Table(columns, rows, columns, f"{SMALL_TABLES:,} tables, each with a key and a TOAST table"))


def moved_values(place):
    def fill(connection):
        for number in range(TABLES_WITH_MOVED_VALUES):
            connection.execute(
                f"create table t{number} (t text) with (toast_tuple_target = 8160);"
                f"insert into t{number} values (repeat('a', 5000))"
            )

    old = made_once(place / "moved-values", fill)
    convert = [sys.executable, "-m", "pagelab", "convert", old, place / "new", "--block-size=4k"]
    seconds, peak = timed(lambda: peak_bytes_of(*convert, "--work-mem=16MB"), place)
    columns = ["size", "convert", "peak memory"]
    rows = [[format_size(tree_bytes(old)), f"{seconds:.1f} s", format_size(peak)]]
    publish(
        Table(columns, rows, columns, f"{TABLES_WITH_MOVED_VALUES:,} tables whose one value moves to TOAST")
    )


if __name__ == "__main__":
    parts = {
        "speed": speed,
        "growth": lambda place: growth(place, arguments.scale),
        "small-tables": small_tables,
        "moved-values": moved_values,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--keep", type=Path, help="keep the loaded clusters here, for the next run")
    parser.add_argument("--scale", type=int, default=10)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    with workspace(arguments.keep) as directory:
        for name in arguments.parts or parts:
            parts[name](directory)
        remove_tree(directory / "new")
