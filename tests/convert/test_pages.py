"""Large tables, odd trees and damaged pages."""

import random
import struct
from contextlib import suppress

import pytest
from judging import assert_checksums, assert_sound, one, serve

from pagelab import convert_cluster
from pagelab.convert.old_cluster.relations import read_cluster
from pagelab.convert.pages.page_pass import PagePass
from pagelab.geometry import Geometry
from pagelab.storage.format.compression import LZ4, PGLZ
from pagelab.storage.format.varlena import expanded
from support import rewrite_control
from support.histories import resegment

CHECKSUM_VERSION_AT = 252
DIGEST = "select count(*), sum(hashtextextended(t::text, 0)) from t"


def test_many_batches_and_segments_and_an_unfinished_split(old_with, scratch, bindir):
    old = old_with(
        "create table t as select g, g % 9 as few, md5(g::text) as word from generate_series(1, 200000) g",
        "update t set word = (select string_agg(md5((g + n)::text), '') from generate_series(1, 99) n)"
        " where g % 100 = 0",
        "create index split on t (g); create index on t (few); create index on t (left(word, 20))",
        "delete from t where g % 7 = 0 or g between 50000 and 130000",
        "create extension pageinspect",
    )
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        wanted = connection.execute(DIGEST).fetchall()
        index = old / one(connection, "select pg_relation_filepath('split')")
        parent = one(
            connection, "select min(blkno) from bt_multi_page_stats('split', 1, -1) where btpo_level = 1"
        )
    # As after a crash between a split and the parent's new link: only its sibling leads to a leaf.
    rewrite_control(old, CHECKSUM_VERSION_AT, 0)
    with index.open("r+b") as file:
        file.seek(parent * 8192)
        page = bytearray(file.read(8192))
        [lower] = struct.unpack_from("<H", page, 12)
        page[60 : lower - 4] = page[64:lower]
        struct.pack_into("<H", page, 12, lower - 4)
        file.seek(parent * 8192)
        file.write(page)
    resegment(old, 300)

    convert_cluster(old, scratch / "new", bindir=bindir("4k"), jobs=3, work_mem="1MB", verify=True)
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        assert connection.execute(DIGEST).fetchall() == wanted


@pytest.mark.wide
@pytest.mark.parametrize("size", ["4k", "1k"])
def test_a_table_that_grows_past_a_segment_finds_its_free_space(old_with, scratch, bindir, size):
    old = old_with(
        "create table t as select g, repeat('x', 20) from generate_series(1, 2000000) g",
        "create index on t (g); alter table t set (fillfactor = 10)",
    )
    convert_cluster(old, scratch / "new", block_size=size)
    assert_checksums(bindir(size), scratch / "new")
    with serve(bindir(size), scratch / "new") as server, server.connect() as connection:
        before = one(connection, "select pg_relation_size('t')")
        assert before > 1 << 30
        connection.execute("alter table t set (fillfactor = 100)")
        connection.execute("insert into t select g, '' from generate_series(1, 1000000) g")
        assert one(connection, "select pg_relation_size('t')") == before
        assert_sound(server)


def test_damaged_pages_give_blockers_and_nothing_worse(old_with):
    text = "(select string_agg(md5((g + n)::text), '') from generate_series(1, g % 150) n)"
    old = old_with(
        "create table t (g int, few int, main text, far text); alter table t alter main set storage main",
        f"insert into t select g, g % 3, {text}, {text} from generate_series(1, 150) g",
        "create index on t (few); create index on t (left(main, 300), g); create sequence s",
        "update t set g = -g where g % 5 = 0",
    )
    rewrite_control(old, CHECKSUM_VERSION_AT, 0)
    cluster, rng, outcomes = read_cluster(old, old), random.Random(5), set()
    groups = [group for group in cluster.groups if not group.table.is_system]
    files = [relation.path for group in groups for relation in group.relations()]
    pages = PagePass(cluster, Geometry.of(1024), 1, 1 << 20)
    for _ in range(250):
        with open(rng.choice(files), "r+b", buffering=0) as file:
            content = file.read()
            page = rng.randrange(len(content) // 8192) * 8192
            for _ in range(rng.choice([1, 4, 60])):
                file.seek(
                    page + rng.choice([rng.randrange(8192), rng.randrange(12, 90), rng.randrange(8000, 8192)])
                )
                file.write(rng.randbytes(1))
            outcomes |= {(one.kind, one.relation) for one in pages.measure(groups).blockers}
            file.seek(0)
            file.write(content)
    assert {("damage", name) for name in ("t", "s", "t_few_idx", "t_left_g_idx")} <= outcomes


@pytest.mark.parametrize("method", [PGLZ, LZ4])
def test_noise_never_expands_out_of_bounds(method):
    rng, expansions = random.Random(method), 0
    for _ in range(3000):
        size = rng.randrange(12)
        with suppress(ValueError):
            noise = bytes(rng.choice([0, 1, 2, 16, 32, 255]) for _ in range(rng.randrange(9)))
            assert len(expanded(struct.pack("<I", method << 30 | size) + noise)) == size
            expansions += 1
    assert 0 < expansions < 3000
