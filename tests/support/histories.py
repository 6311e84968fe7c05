"""A cluster with a seeded, eventful past, and what a real server says of a copy of it."""

import random
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import psycopg
from psycopg import sql

from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from pagelab.pgdata.control import crc32c, read_control
from pagelab.server.private_server import Server, create_private_cluster

SETTINGS = {
    "autovacuum": "off",
    "fsync": "off",
    "max_prepared_transactions": 5,
    "allow_in_place_tablespaces": "on",
    "wal_level": "logical",
    "shared_buffers": "16MB",
}
ODD_NAMES = ["Mixed", "mixed", "a.b", 'say "hi"', "line\nbreak\x1b[31m", "表 [bold]x", "x" * 63]

SCHEMA = """
create extension pgstattuple; create extension pageinspect; create extension pg_visibility;
create table churn (id int primary key, hot int, cold int, pad text) with (fillfactor = 60);
create index on churn (cold);
insert into churn select g, 0, 0, repeat('x', g % 40) from generate_series(1, 1500) g;
create table frozen as select g from generate_series(1, 5000) g;
create table visible as select g from generate_series(1, 5000) g;
create table empty ();
create table crowded (); insert into crowded select from generate_series(1, 3000);
create table toasted (id serial, body text); alter table toasted alter body set storage external;
insert into toasted (body) select repeat(md5(g::text), 400) from generate_series(1, 20) g;
delete from toasted where id % 3 = 0;
create unlogged table loose (id int primary key); insert into loose select generate_series(1, 700);
create materialized view summary as select id from churn where id < 300;
create view plain_view as select 1;
create table parted (id int primary key) partition by hash (id);
create table part0 partition of parted for values with (modulus 2, remainder 0);
create table part1 partition of parted for values with (modulus 2, remainder 1);
insert into parted select generate_series(1, 500);
create table shapes as select g as id, point(g, g) as p, array[g] as a from generate_series(1, 500) g;
create index on shapes using gist (p); create index on shapes using spgist (p);
create index on shapes using gin (a); create index on shapes using brin (id);
create index on shapes using hash (id);
create access method other_heap type table handler heap_tableam_handler;
create schema a; create table a.b as select 1; create table a.twin (); create table twin ();
create table columns ();
create table far (id int primary key) tablespace outer_space; insert into far select generate_series(1, 900);
delete from far where id > 800;
create table held (id int primary key, hot int) with (fillfactor = 50);
insert into held select g, 0 from generate_series(1, 600) g;
create table granted () with (fillfactor = 31, autovacuum_enabled = off, autovacuum_vacuum_threshold = 7,
    autovacuum_vacuum_scale_factor = 0.5, autovacuum_analyze_threshold = 7, vacuum_index_cleanup = off);
grant select on granted to pg_monitor, pg_read_all_data, pg_signal_backend, pg_checkpoint;
"""


class Counts(NamedTuple):
    blocks: int
    live_rows: int
    pending_rows: int
    dead_rows: int
    free_bytes: int
    all_visible_blocks: int
    all_frozen_blocks: int


class Sample(NamedTuple):
    """No server has run on `path` since its history, so its rows still lack their hint bits."""

    path: Path
    bindir: Path
    catalog: dict  # By oid, for the database "postgres".
    counts: dict  # By oid, for its heaps.
    dead_items: dict  # By oid, for its tables with an index.
    checksums: bool

    def copy(self, target):
        return copy_cluster(self.path, target)


def copy_cluster(source, target, *, follow_links=False):
    shutil.copytree(source, target, symlinks=not follow_links)
    account = server_account()
    for path in [target, *target.rglob("*")]:
        account.give(path)
    return target


def make_sample(bindir, parent, *, seed, checksums, wraparound):
    path = parent / "data"
    create_private_cluster(bindir, path, ["--data-checksums", "--wal-segsize=1"])
    if not checksums:
        run_program([bindir / "pg_checksums", "--disable", "--no-sync", path], server_account())
    if wraparound:
        move_counters_near_wraparound(bindir, path)
    server = Server(bindir, path, SETTINGS)
    server.start()
    try:
        _write_before_crash(server, random.Random(seed))
    finally:
        server.stop(immediate=True)
    with server:
        _write_after_crash(server, random.Random(seed + 1))
    witness = copy_cluster(path, parent / "witness")
    with Server(bindir, witness, SETTINGS) as server, server.connect() as connection:
        sample = Sample(path, bindir, *_testimony(connection), checksums)
    shutil.rmtree(witness)
    return sample


def move_counters_near_wraparound(bindir, path):
    with Server(bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("vacuum freeze")
    xid, multi, member = 2**32 - 200, 2**32 - 15, 2**32 - 70
    options = ["-x", str(xid), "-u", str(xid), "-m", f"{multi},{multi}", "-O", str(member)]
    run_program([bindir / "pg_resetwal", *options, path], server_account())
    size = read_control(path).format.block_size
    pages = {
        "pg_xact": xid // (4 * size),
        "pg_multixact/offsets": multi // (size // 4),
        "pg_multixact/members": member // (size // 20 * 4),
    }
    for log, page in pages.items():
        for old in (path / log).iterdir():
            old.unlink()
        segment = path / log / f"{page // 32:04X}"
        segment.write_bytes(bytes(32 * size))
        server_account().give(segment)
    with Server(bindir, path, SETTINGS) as server, server.connect() as connection:
        limits = f"relfrozenxid = '{xid}', relminmxid = '{multi}'"
        connection.execute(f"update pg_class set {limits} where relfrozenxid <> 0")


def _write_before_crash(server, rng):
    with server.connect() as connection:
        connection.execute("create tablespace outer_space location ''")
        connection.execute(SCHEMA)
        connection.execute("create table borrowed using other_heap as select generate_series(1, 50)")
        for name in ODD_NAMES:
            connection.execute(sql.SQL("create table {} as select 1").format(sql.Identifier(name)))
        connection.execute("vacuum freeze frozen")
        connection.execute("vacuum visible")
        connection.execute("vacuum full pg_class, pg_database")  # Their files now have other names.
        connection.execute(
            'create database "läti n" encoding LATIN1 template template0 tablespace outer_space'
        )
        churn(server, rng, 60)
        connection.execute("vacuum (index_cleanup off) churn")
    with server.connect("läti n") as connection:
        connection.execute('create table "größe" as select generate_series(1, 77)')
    # The crash leaves this transaction marked as in progress for ever.
    unfinished = server.connect()
    unfinished.execute("create temporary table leftover as select 1")
    unfinished.execute("begin; delete from churn where id % 11 = 0; insert into visible values (0)")
    with server.connect() as connection:
        connection.execute("checkpoint")
    server.stop(immediate=True)
    unfinished.close()


def _write_after_crash(server, rng):
    with server.connect() as connection:
        connection.execute("insert into loose select generate_series(1, 400); delete from loose where id < 9")
        connection.execute("update frozen set g = 0 where g = 2500")
        churn(server, rng, 150)
        connection.execute("delete from held where id % 10 = 0")
        connection.execute("""
            begin; insert into held select g, 0 from generate_series(1001, 1040) g;
            savepoint kept; delete from held where id % 10 = 1; update held set hot = 1 where id % 10 = 2;
            release kept;
            savepoint undone; delete from held where id % 10 = 3; insert into held values (2000, 0);
            rollback to undone;
            prepare transaction 'an odd-length name'""")
        connection.execute("delete from held where id % 10 = 4")


def churn(server, rng, transactions):
    """Updates, deletes and inserts that commit or not, some under another session's locks."""
    with server.connect() as writer, server.connect() as locker:
        for _ in range(transactions):
            low = rng.randrange(1500)
            rows = f"id between {low} and {low + rng.randrange(25)}"
            is_locked = rng.random() < 0.4
            changes = [f"update churn set {column} = {column} + 1 where {rows}" for column in ("hot", "cold")]
            changes += [changes[0], changes[0], f"select from churn where {rows} for share"]
            if is_locked:
                locker.execute(f"begin; select from churn where {rows} for key share")
            else:
                changes += [f"delete from churn where {rows}", f"select from churn where {rows} for update"]
                changes += [f"insert into churn values ({low}, 0, 0) on conflict do nothing"]
            writer.execute("begin")
            for _ in range(rng.randint(1, 3)):
                ending = rng.choice(["release", "release", "rollback to"])
                writer.execute(f"savepoint s; {rng.choice(changes)}; {ending} s")
            writer.execute(rng.choice(["commit", "commit", "rollback"]))
            if is_locked:
                locker.execute("commit")


def _testimony(connection):
    catalog = {
        row["oid"]: row
        for row in connection.cursor(row_factory=psycopg.rows.dict_row).execute("""
            select c.oid, nspname, relname, relkind, relpersistence, relisshared, amname, reloptions,
                   pg_relation_filepath(c.oid) as path, pg_relation_size(c.oid) as bytes, indrelid,
                   c.oid::regclass::text as sql_name
            from pg_class c join pg_namespace n on n.oid = relnamespace left join pg_am a on a.oid = relam
                 left join pg_index on indexrelid = c.oid
            where relpersistence <> 't'""")
    }
    heaps = [row for row in catalog.values() if row["relkind"] in "rmtS" and row["amname"] != "other_heap"]
    counts = {row["oid"]: server_counts(connection, row["sql_name"], row["relkind"]) for row in heaps}
    dead_items = {}
    for row in heaps:
        if row["relname"] in ("churn", "held", "far", "loose", "part0"):
            connection.execute(f"vacuum (index_cleanup off, truncate off) {row['sql_name']}")
            dead_items[row["oid"]] = dead_pointers(connection, row["sql_name"])
    return catalog, counts, dead_items


_PAGES = """
    generate_series(0, pg_relation_size(%(name)s::text) / current_setting('block_size')::int - 1) block,
    get_raw_page(%(name)s::text, block) page"""


def dead_pointers(connection, name):
    query = f"select block, lp from {_PAGES}, heap_page_items(page) where lp_flags = 3 order by 1, 2"
    return connection.execute(query, {"name": name}).fetchall()


def server_counts(connection, name, kind="r"):
    def one(query):
        return connection.execute(query, {"name": name}).fetchone()

    blocks, free = one(f"select count(*), coalesce(sum(upper - lower), 0) from {_PAGES}, page_header(page)")
    present, dead = one("select tuple_count, dead_tuple_count from pgstattuple(%(name)s::text)")
    dead += len(dead_pointers(connection, name))
    marked = (0, 0) if kind == "S" else one("select * from pg_visibility_map_summary(%(name)s::text)")
    [live] = connection.execute(f"select count(*) from only {name}").fetchone()  # Last, for it prunes.
    return Counts(blocks, live, present - live, dead, free, *marked)


def patch_control(path, at, value):
    """Set a 32-bit field of the pg_control of PostgreSQL 18, and mend its CRC."""
    file, crc_at = path / "global/pg_control", 292
    content = bytearray(file.read_bytes())
    struct.pack_into("<I", content, at, value)
    struct.pack_into("<I", content, crc_at, crc32c(content[:crc_at]))
    file.write_bytes(content)


def resegment(path, blocks):
    """Cut the relation files as a build with tiny segments would have."""
    size = blocks * read_control(path).format.block_size
    patch_control(path, 220, blocks)
    for file in [file for top in ("base", "global", "pg_tblspc") for file in (path / top).rglob("[0-9]*")]:
        if file.is_file() and file.stat().st_size > size:
            content = file.read_bytes()
            for number, start in enumerate(range(0, len(content), size)):
                Path(f"{file}.{number}" if number else file).write_bytes(content[start : start + size])
