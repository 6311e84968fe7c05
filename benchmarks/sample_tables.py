"""The tables that the page-reading benchmarks share, written by a real server."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import harness

from pagelab.base.files import make_public_directory
from pagelab.base.scratch import scratch_directory
from pagelab.server.private_server import Server, create_private_cluster

SETTINGS = {"autovacuum": "off", "fsync": "off", "wal_level": "minimal", "max_wal_senders": 0}

# Name: its description, the bytes that a row takes, and how to make it. The narrower the rows, the more
# work there is in a page. No query reads a table after its last change, so no hint bits are set for that.
TABLES = {
    "wide": (
        "128-byte rows, frozen",
        132,
        [
            "create table wide as select g, repeat('x', 99) from generate_series(1, {rows}) g",
            "vacuum freeze wide",
        ],
    ),
    "narrow": (
        "32-byte rows, no hint bits",
        36,
        ["create table narrow as select generate_series(1, {rows}) g"],
    ),
    "churned": (
        "32-byte rows, random HOT updates and deletes",
        45,
        [
            "create table churned with (fillfactor = 80) as select generate_series(1, {rows}) g",
            "update churned set g = -g where hashint4(g) % 5 = 0",
            "delete from churned where hashint4(g) % 5 = 1",
        ],
    ),
}


@contextmanager
def workspace(kept):
    """The directory that the user asked to keep, or one that goes at the end."""
    if kept:
        yield make_public_directory(kept.absolute())
    else:
        with scratch_directory(Path(tempfile.gettempdir())) as path:
            yield path


def sample_cluster(parent, spec, table_bytes):
    path = parent / f"{spec}-{table_bytes}"
    if not path.exists():
        unfinished = Path(tempfile.mkdtemp(dir=parent))
        unfinished.rmdir()
        create_private_cluster(harness.bindir(spec), unfinished, ["--data-checksums"])
        with Server(harness.bindir(spec), unfinished, SETTINGS) as server, server.connect() as connection:
            for _, row_bytes, statements in TABLES.values():
                for statement in statements:
                    connection.execute(statement.format(rows=table_bytes // row_bytes))
        unfinished.rename(path)
    return path
