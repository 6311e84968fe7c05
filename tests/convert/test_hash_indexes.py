"""Hash indexes are carried over. The new server's own REINDEX says what they should hold."""

import random
import struct
from contextlib import contextmanager

import psycopg
import pytest
from differential import hash_splits
from judging import assert_checksums, blockers_of, one, serve

from pagelab import check_conversion, convert_cluster
from pagelab.convert.old_cluster.relations import read_cluster
from pagelab.convert.pages.page_pass import PagePass
from pagelab.geometry import Geometry
from pagelab.server.private_server import create_private_cluster
from pagelab.storage.format import hash as layout
from support import rewrite_control
from support.histories import resegment

CHECKSUM_VERSION_AT = 252
PAGE = 8192

SHAPES = """
create extension pageinspect; create extension pgstattuple;
create table t (id int, word text, few int, sparse int, twice int);
create index grown on t using hash (id);
create index skewed on t using hash (few);
create function unusable(int) returns int immutable language plpgsql as 'begin return 2 * $1; end';
create index computed on t using hash (unusable(id));
insert into t select g, md5(g::text), least(g % 9, 3), case when g % 40 = 0 then g end, g / 2
    from generate_series(1, 16000) g;
create index packed on t using hash (word) with (fillfactor = 100);
create index roomy on t using hash (twice) with (fillfactor = 10);
create index with_nulls on t using hash (sparse);
create index partial on t using hash (id) where few = 0;
create index without_entries on t using hash (id) where id < 0;
create table empty (id int); create index of_empty on empty using hash (id);
create table booked (id int, constraint excluding exclude using hash (id with =));
insert into booked select generate_series(1, 500);
create unlogged table loose as select generate_series(1, 3000) id;
create index unlogged on loose using hash (id);
delete from t where few = 2 and id > 2000
"""
UNVACUUMED = """
delete from t where id % 11 = 0; update t set id = -id - 1, few = 3 where id % 50 = 0 and few = 1;
begin; insert into t select g, '', 3, g, g from generate_series(1, 900) g; rollback
"""
KILLING = "set enable_seqscan = off; set enable_bitmapscan = off; select count(id) from t where few = 3"
HASH_INDEXES = "select relname from pg_class c join pg_am a on a.oid = relam where amname = 'hash'"
ROUTES = [
    ("8k", "4k"),
    ("4k,pg=15", "8k,pg=15"),
    *(
        pytest.param(*route, marks=pytest.mark.wide)
        for route in [
            ("8k", "1k"),
            ("1k", "32k"),
            ("32k", "4k"),
            ("8k,pg=17", "4k,pg=17"),
            *((f"stock={major}",) * 2 for major in (16, 17)),
        ]
    ),
]


@contextmanager
def connected(bindir, directory, **settings):
    with serve(bindir, directory, **settings) as server, server.connect() as connection:
        yield connection


def entries(connection, index):
    return connection.execute(f"""
        select data, ctid::text
        from generate_series(1, pg_relation_size('{index}') / current_setting('block_size')::int - 1) block,
            get_raw_page('{index}', block) page,
            hash_page_items(case when hash_page_type(page) in ('bucket', 'overflow') then page end)
        order by 1, 2""").fetchall()


def constants(connection, index):
    columns = "magic, version, ntuples, ffactor, bsize, bmsize, bmshift, procid, lower, upper, special"
    query = f"select {columns} from get_raw_page('{index}', 0) p, hash_metapage_info(p), page_header(p) h"
    return connection.execute(query.replace(" version", " hash_metapage_info.version")).fetchone()


def size_of(connection, index):
    return one(connection, "select pg_relation_size(%s)", index)


def assert_as_reindex_makes_it(connection, index):
    ours, size = (entries(connection, index), constants(connection, index)), size_of(connection, index)
    with connection.transaction(force_rollback=True):
        connection.execute(f"reindex index {index}")
        assert ours == (entries(connection, index), constants(connection, index)), index
        assert size <= 1.05 * size_of(connection, index), index


def assert_finds_every_row(connection, table, column, index):
    query = f"""select count(*) from (select {column} as key, count(*) as rows from {table} group by 1) keys
        where key is not null and rows <> (select count(*) from {table} where {column} = key)"""
    with connection.transaction():
        connection.execute("set local enable_seqscan = off; set local jit = off")
        assert any(index in line for [line] in connection.execute(f"explain {query}"))
        assert one(connection, query) == 0, index


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_hash_indexes_of_every_shape(scratch, bindir, source, target):
    old, new = scratch / "old", scratch / "new"
    create_private_cluster(bindir(source), old, ["--data-checksums", "--wal-segsize=1"])
    with connected(bindir(source), old) as connection:
        for statement in (SHAPES, "vacuum t", UNVACUUMED, KILLING):
            connection.execute(statement)
        connection.execute(
            "create or replace function unusable(int) returns int immutable language plpgsql"
            " as 'begin raise ''the conversion called me''; end'"
        )
        state = "select overflow_pages, unused_pages, dead_items from pgstathashindex('skewed')"
        assert all(connection.execute(state).fetchone())
        names = {name for [name] in connection.execute(HASH_INDEXES)}
    resegment(old, 37)

    check = check_conversion(old, new, bindir=bindir(target))
    convert_cluster(old, new, bindir=bindir(target), work_mem="1MB", jobs=4)
    assert_checksums(bindir(target), new)
    foreseen = {found.name: found for found in check.relations if found.name in names}
    with serve(bindir(target), new, wal_consistency_checking="hash") as server:
        with server.connect() as connection:
            connection.execute(
                "create or replace function unusable(int) returns int immutable language plpgsql"
                " as 'begin return 2 * $1; end'"
            )
            for name in names:
                assert (foreseen[name].is_rebuilt, foreseen[name].new_bytes) == (
                    False,
                    size_of(connection, name),
                )
                assert_as_reindex_makes_it(connection, name)
            with pytest.raises(psycopg.errors.ExclusionViolation):
                connection.execute("insert into booked values (77)")
            connection.execute("delete from t where id % 3 = 0")
            connection.execute("vacuum t")
            connection.execute("drop index computed, packed, roomy, partial, without_entries")
            connection.execute("insert into t select g, '', 7, g from generate_series(20001, 21500) g")
        server.stop(immediate=True)
    with connected(bindir(target), new) as connection:
        for column, index in {"id": "grown", "few": "skewed", "sparse": "with_nulls"}.items():
            assert_finds_every_row(connection, "t", column, index)
        assert entries(connection, "unlogged") == []
        connection.execute("insert into loose select generate_series(1, 3000)")
        assert_finds_every_row(connection, "loose", "id", "unlogged")


def test_missing_entries_are_a_blocker_unless_their_keys_may_be_null(old_with, scratch, bindir):
    old = old_with(
        "create table strict (k int not null); create table lax (k int); insert into lax values (1), (null)",
        "alter table lax add not null k not valid; insert into strict values (1)",
        "create index strict_k on strict using hash (k); create index on lax using hash (k)",
    )
    with connected(bindir("8k"), old) as connection:
        file = old / one(connection, "select pg_relation_filepath('strict_k')")
        stale = file.read_bytes()
        connection.execute("insert into strict values (2)")
    file.write_bytes(stale)
    assert blockers_of(old, scratch / "new", block_size="4k") == [("damage", "strict_k")]


@pytest.mark.parametrize("stage", hash_splits.STAGES)
def test_a_crash_in_the_middle_of_a_split(old_with, scratch, bindir, stage):
    old = old_with()
    with serve(bindir("8k"), old, **hash_splits.NO_PAGE_WRITES) as server:
        with server.connect() as connection:
            split = hash_splits.split_a_bucket(connection, "t")
        server.stop(immediate=True)
    split.cut(bindir("8k"), old, stage)
    with connected(bindir("8k"), old) as connection:
        for statement in hash_splits.changes_during_split("t"):
            connection.execute(statement)
        hash_splits.require_stage(connection, "t", stage)
    convert_cluster(old, scratch / "new", block_size="4k")
    with connected(bindir("4k"), scratch / "new") as connection:
        assert_as_reindex_makes_it(connection, "t_k")
        assert_finds_every_row(connection, "t", "k", "t_k")


@pytest.mark.wide
def test_overflow_pages_beyond_the_first_bitmap_are_freed_and_reused(old_with, scratch, bindir):
    old = old_with(
        "create extension pageinspect; create extension pgstattuple",
        "create table t as select g % 199 as k from generate_series(1, 450000) g",
        "create index t_k on t using hash (k)",
    )
    convert_cluster(old, scratch / "new", block_size="1k")
    with connected(bindir("1k"), scratch / "new") as connection:
        assert one(connection, "select bitmap_pages from pgstathashindex('t_k')") == 3
        assert_finds_every_row(connection, "t", "k", "t_k")
        size = size_of(connection, "t_k")
        connection.execute("delete from t where k % 4 = 0")
        connection.execute("vacuum t")
        connection.execute("insert into t select g % 50 * 4 from generate_series(1, 110000) g")
        assert size_of(connection, "t_k") == size
        connection.execute("insert into t select 1000 + g % 150 from generate_series(1, 200000) g")
        assert one(connection, "select bitmap_pages from pgstathashindex('t_k')") == 4
        assert_finds_every_row(connection, "t", "k", "t_k")


@pytest.fixture
def skewed(old_with):
    """A cluster without checksums, and the path of its hash index, which has overflow pages."""
    old = old_with(
        "create table t as select least(g, 900) as k from generate_series(1, 2400) g",
        "create index t_k on t using hash (k)",
    )
    rewrite_control(old, CHECKSUM_VERSION_AT, 0)
    cluster = read_cluster(old, old)
    [group] = [group for group in cluster.groups if group.table.name == "t"]
    return cluster, group


def test_more_overflow_pages_than_the_bitmaps_cover_are_a_blocker(skewed, scratch, monkeypatch):
    monkeypatch.setattr(layout, "most_bitmaps", lambda block_size: 0)
    assert blockers_of(skewed[0].original, scratch / "new", block_size="4k") == [("too-wide", "t_k")]


def test_damage_is_a_blocker_and_nothing_worse(skewed):
    cluster, group = skewed
    path = cluster.original / group.indexes[0].relation.path
    sound = path.read_bytes()
    last, pages = len(sound) - PAGE, PagePass(cluster, Geometry.of(4096), 1, 1 << 20)

    def blockers_with(*edits):
        content = bytearray(sound)
        for at, replacement in edits:
            content[at : at + len(replacement)] = replacement
        path.write_bytes(content)
        return pages.measure([group]).blockers

    first_entry, next_link = 2 * PAGE - 32, PAGE - 12
    before_last = struct.unpack_from("<I", sound, last + PAGE - 16)[0] * PAGE
    [pointer] = struct.unpack_from("<I", sound, PAGE + 24)
    for reason, edit in {
        "not the metapage of a hash index": (24, b"\0"),
        "contradicts itself": (24 + 28, b"\x05"),
        "Bucket 0 leads to this page": (PAGE, bytes(PAGE)),
        "not the next page of that bucket": (last + next_link, struct.pack("<I", last // PAGE)),
        "which the index does not have": (last + next_link, struct.pack("<I", 999)),
        "does not lead to it": (before_last + next_link, b"\xff" * 4),
        "not one of bucket 0": (first_entry + 8, bytes([sound[first_entry + 8] | 1])),
        "impossible length or form": (first_entry + 6, b"\x18"),
        "marked as dead": (PAGE + 24, struct.pack("<I", pointer | 3 << 15)),
        "some rows twice": (first_entry, sound[first_entry - 16 : first_entry - 10]),
    }.items():
        [blocker] = blockers_with(edit)
        assert (blocker.kind, blocker.relation) == ("damage", "t_k"), reason
        assert reason in blocker.detail
        assert "REINDEX" in blocker.hint

    rng, kinds = random.Random(3), set()
    for _ in range(300):
        page = rng.randrange(len(sound) // PAGE) * PAGE
        places = [rng.randrange(PAGE), rng.randrange(12, 120), rng.randrange(PAGE - 48, PAGE)]
        edits = [(page + rng.choice(places), rng.randbytes(1)) for _ in range(rng.choice([1, 3]))]
        kinds |= {blocker.kind for blocker in blockers_with(*edits)}
    assert kinds == {"damage"}
