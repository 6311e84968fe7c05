"""`pagelab convert` from 8k to 4k, beside copying and beside copying rows. Every time includes a sync.

    python benchmarks/conversion.py [PART...] [--keep DIR]

`lineitem-10` needs 50 GB of disk. `pgcopydb` runs on PostgreSQL 15, the newest that Debian 12's supports.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import conversion_cases as cases
from harness import bindir, publish
from sample_tables import SETTINGS, workspace

import pagelab
from pagelab.base.files import remove_tree, sync_filesystem, tree_bytes
from pagelab.base.units import format_size
from pagelab.report.tables.table import Table
from pagelab.server.private_server import Server, create_private_cluster

# What someone in a hurry would restore with. fsync is off, and one sync follows.
RESTORING = SETTINGS | {"maintenance_work_mem": "256MB", "max_wal_size": "16GB"}
COLUMNS = ["size", "cp -r", "convert", "times cp", "estimate", "peak memory"]


def timed(work, place):
    """Seconds, from an idle disk to an idle disk, and what `work` returned."""
    remove_tree(place / "new")
    sync_filesystem(place)
    started = time.perf_counter()
    result = work()
    sync_filesystem(place)
    return time.perf_counter() - started, result


def peak_bytes_of(*command, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024


def beside_copy(title, old, repeats, *options, copies_result=False):
    """Publish the median seconds of each, in turns after a run that fills the caches. Return convert's."""
    place = old.parent
    convert = [sys.executable, "-m", "pagelab", "convert", old, place / "new", "--block-size=4k", *options]
    timed(lambda: peak_bytes_of(*convert), place)
    copied = (place / "new").rename(place / "converted") if copies_result else old
    remove_tree(place / "new")
    check = subprocess.run([*convert, "--check", "--json"], capture_output=True, check=True)
    estimate = json.loads(check.stdout)["downtime_seconds"]
    copies, conversions = [], []
    for _ in range(repeats):
        copies.append(timed(lambda: peak_bytes_of("cp", "-r", copied, place / "new"), place)[0])
        conversions.append(timed(lambda: peak_bytes_of(*convert), place))
    remove_tree(place / "converted")
    seconds, peaks = zip(*conversions, strict=True)
    ours = statistics.median(seconds)
    row = [
        format_size(tree_bytes(old)),
        *(
            f"{statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})"
            for each in (copies, seconds)
        ),
        f"{ours / statistics.median(copies):.2f}",
        f"{estimate:.1f} s ({estimate / ours - 1:+.0%})",
        format_size(max(peaks)),
    ]
    publish(Table(COLUMNS, [row], COLUMNS, title))
    return ours


def dump_and_restore(source, target):
    dump = target.directory.with_name("dump")
    peak_bytes_of(source.bindir / "pg_dump", "-j2", "-Fd", "-Z0", "--no-sync", "-f", dump, source.conninfo())
    peak_bytes_of(target.bindir / "pg_restore", "-j2", "-d", target.conninfo(), dump)
    shutil.rmtree(dump)


def pgcopydb(source, target):
    work = target.directory.with_name("pgcopydb")
    addresses = ["--source", source.conninfo(), "--target", target.conninfo()]
    environment = os.environ | {"PATH": f"{source.bindir}:{os.environ['PATH']}"}
    command = ["pgcopydb", "clone", "--dir", work, "--table-jobs=2", "--index-jobs=2", *addresses]
    peak_bytes_of(*command, env=environment, stderr=subprocess.DEVNULL)
    shutil.rmtree(work)


def beside_rows(name, copy_rows, old, ours, major=""):
    """Time one run of a peer that copies rows, from two running servers to a synced new cluster."""
    place = old.parent

    def work():
        create_private_cluster(bindir(f"4k{major}"), place / "new", ["--data-checksums"])
        with (
            Server(bindir(f"8k{major}"), place / "source", SETTINGS) as source,
            Server(bindir(f"4k{major}"), place / "new", RESTORING) as target,
        ):
            copy_rows(source, target)

    remove_tree(place / "source")
    peak_bytes_of("cp", "-a", old, place / "source")  # A server would set hint bits in the original.
    seconds, _ = timed(work, place)
    remove_tree(place / "source")
    columns = ["peer", "time", "times convert's"]
    publish(Table(columns, [[name, f"{seconds:.1f} s", f"{seconds / ours:.1f}"]], columns[1:]))


def beside_copy_and_dump(title, old):
    beside_rows("pg_dump -j2, pg_restore -j2", dump_and_restore, old, beside_copy(title, old, 5))


def beside_pgcopydb(place):
    old = cases.application(place, ",pg=15")
    beside_rows("pgcopydb clone", pgcopydb, old, beside_copy("an application, on 15", old, 3), ",pg=15")


PARTS = {
    "lineitem": lambda place: beside_copy_and_dump("lineitem at scale 1", cases.lineitem(place, 1)),
    "lineitem-10": lambda place: beside_copy("lineitem at scale 10", cases.lineitem(place, 10), 1),
    "application": lambda place: beside_copy_and_dump("an application", cases.application(place)),
    "pgcopydb": beside_pgcopydb,
    "small-tables": lambda place: beside_copy(
        "small tables, beside a copy of the result", cases.small_tables(place), 3, copies_result=True
    ),
    "empty": lambda place: beside_copy("an empty cluster", cases.empty(place), 5),
    "moved-values": lambda place: beside_copy(
        "tables whose one value moves to TOAST", cases.moved_values(place), 1, "--work-mem=16MB"
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--keep", type=Path, help="keep the loaded clusters here, for the next run")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    compileall.compile_dir(Path(pagelab.__file__).parent, quiet=1)  # An installed wheel has its bytecode too.
    with workspace(arguments.keep) as directory:
        for name in arguments.parts or PARTS:
            PARTS[name](directory)
        remove_tree(directory / "new")
