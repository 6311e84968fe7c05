"""Writing loads that do exactly the same work on any server, so that their WAL can be compared."""

import contextlib
import re
import subprocess
from typing import NamedTuple

from pagelab.server import Server, create_private_cluster

SETTINGS = {
    "fsync": "off",
    "autovacuum": "off",
    "synchronous_commit": "off",
    "checkpoint_timeout": "1d",
    "max_wal_size": "20GB",
    "wal_keep_size": "20GB",
    "wal_init_zero": "off",
    "jit": "off",
}
# noise() cannot be compressed, and skewed() favours some rows, which lie all over the table.
_FUNCTIONS = """
CREATE FUNCTION noise(bytes int) RETURNS bytea LANGUAGE sql AS
    $$ SELECT string_agg(sha512(float8send(random())), '') FROM generate_series(1, bytes / 64) $$;
CREATE FUNCTION skewed(n int) RETURNS int LANGUAGE sql AS
    $$ SELECT (floor(n * random() ^ 4)::bigint * 7919 % n)::int + 1 $$;
CREATE FUNCTION words() RETURNS int[] LANGUAGE sql AS
    $$ SELECT array_agg(floor(50000 ^ random())::int) FROM generate_series(1, 8) $$;
"""


class Load(NamedTuple):
    """`setup` makes {rows} rows. `step` is one transaction, which may use `pick` and `i`."""

    rows: int
    setup: str
    step: str
    ageing_steps: int
    cycle_steps: int


def _documents(rows, least_bytes, most_bytes):
    body = f"noise({least_bytes} + (random() * {most_bytes - least_bytes})::int)"
    return Load(
        rows,
        "CREATE TABLE t (id int PRIMARY KEY, version int, body bytea);"
        f"INSERT INTO t SELECT i, 0, {body} FROM generate_series(1, {{rows}}) i",
        f"UPDATE t SET version = version + 1, body = {body} WHERE id = pick",
        rows // 2,
        rows // 10,
    )


def _tags(options):
    return Load(
        60_000,
        "CREATE TABLE t (id serial PRIMARY KEY, tags int[]); CREATE INDEX ON t USING gin (tags) WITH "
        f"({options});"
        "INSERT INTO t (tags) SELECT words() FROM generate_series(1, {rows})",
        "INSERT INTO t (tags) VALUES (words()); IF i % 4 = 0 THEN DELETE FROM t WHERE id = pick; END IF",
        8000,
        1500,
    )


_ACCOUNTS = (
    "CREATE TABLE t (id int PRIMARY KEY, balance int, changed int, note text) WITH (fillfactor = {});"
    "INSERT INTO t SELECT i, 0, 0, repeat(md5(i::text), 1 + i % 4) FROM generate_series(1, {{rows}}) i;"
)
LOADS = {
    "skewed updates, HOT": Load(
        200_000, _ACCOUNTS.format(90), "UPDATE t SET balance = balance + 1 WHERE id = pick", 60_000, 3000
    ),
    "skewed updates of an indexed column": Load(
        200_000,
        _ACCOUNTS.format(100) + "CREATE INDEX ON t (changed)",
        "UPDATE t SET changed = (random() * 1e9)::int WHERE id = pick",
        60_000,
        2000,
    ),
    "random-key inserts": Load(
        300_000,
        "CREATE TABLE t (id uuid PRIMARY KEY, n int);"
        "INSERT INTO t SELECT md5(random()::text)::uuid, i FROM generate_series(1, {rows}) i",
        "INSERT INTO t VALUES (md5(random()::text)::uuid, i)",
        20_000,
        600,
    ),
    "TOAST, values of 10 to 30 kB": _documents(2000, 10_000, 30_000),
    "TOAST, values of 3 to 7 kB": _documents(6000, 3000, 7000),
    "GIN, pending list": _tags("gin_pending_list_limit = 128"),
    "GIN, no pending list": _tags("fastupdate = off"),
}


class Recording(NamedTuple):
    start: str
    end: str


@contextlib.contextmanager
def running(bindir, directory, settings=None, options=()):
    if not directory.exists():
        create_private_cluster(bindir, directory, options)
    with Server(bindir, directory, SETTINGS | (settings or {})) as server, server.connect() as connection:
        yield server, connection


def run_steps(connection, load, count, scale=1):
    pick = f"pick := skewed({round(load.rows * scale)})"
    loop = f"FOR i IN 1..{round(count * scale)} LOOP {pick}; {load.step}; COMMIT; END LOOP"
    connection.execute(f"DO $$ DECLARE pick int; BEGIN {loop}; END $$")


def age(connection, load, scale=1):
    """Make the table, and put it through two rounds of the load and VACUUM."""
    connection.execute("SELECT setseed(0.5);" + _FUNCTIONS + load.setup.format(rows=round(load.rows * scale)))
    for _ in range(2):
        run_steps(connection, load, load.ageing_steps / 2, scale)
        vacuum(connection)


def vacuum(connection):
    flush(connection)  # Hint bits are set only for commits that are on disk.
    connection.execute("VACUUM t")


def flush(connection):
    """Write the WAL so far to its files, and return its end."""
    connection.execute(
        "BEGIN; SET LOCAL synchronous_commit = on; SELECT pg_logical_emit_message(true, 'flush', ''); COMMIT"
    )
    return connection.execute("SELECT pg_current_wal_lsn()::text").fetchone()[0]


def record(connection, load, scale=1, cycles=4, checkpoint_every=1):
    """Run the load for some checkpoint cycles, with a VACUUM in the third."""
    connection.execute("SELECT setseed(0.25)")
    start = flush(connection)
    for cycle in range(cycles):
        if cycle % checkpoint_every == 0:
            connection.execute("CHECKPOINT")
        run_steps(connection, load, load.cycle_steps, scale)
        if cycle == 2:
            vacuum(connection)
    return Recording(start, flush(connection))


def waldump_totals(bindir, directory, recording):
    """Return the records, the bytes of images and all bytes, as pg_waldump counts them."""
    # pg_waldump takes the segment size from any file, and fails on one that has not been written yet.
    (written := directory / "written_wal").mkdir(exist_ok=True)
    for segment in directory.glob("pg_wal/0*"):
        with segment.open("rb") as file:
            if any(file.read(2)) and not (written / segment.name).exists():
                (written / segment.name).symlink_to(segment)
    command = [bindir / "pg_waldump", "-z", "-p", written, "-s", recording.start, "-e", recording.end]
    total = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    records, _, image_bytes, wal_bytes = map(int, re.sub(r"\[.*?\]", "", total).split()[1:])
    return records, image_bytes, wal_bytes
