"""Seeded histories go from one size to another, and real PostgreSQL judges what comes out."""

import random
import re
from types import SimpleNamespace

import pytest
from eventful import make_eventful, planner_statistics
from judging import (
    DEBIAN_15,
    assert_checksums,
    assert_same_dump,
    assert_sound,
    dump,
    fingerprint,
    one,
    one_of,
    serve,
    serving_copy,
)

import pagelab
from pagelab.base.scratch import scratch_directory
from pagelab.pgdata.control import read_control
from support.histories import churn

# From, to, and whether the counters wrap around.
ROUTES = [
    ("8k", "4k", True),
    ("4k", "8k", False),
    ("4k,pg=15", "8k,pg=15", True),
    *(
        pytest.param(route, marks=pytest.mark.wide, id=f"{route[0]}-{route[1]}")
        for route in [
            ("8k", "8k", False),
            ("8k", "32k", True),
            ("8k", "1k", False),
            ("32k", "4k", True),
            ("1k", "32k", True),
            ("debian", "4k,pg=15", True),
            ("stock=16", "stock=16", False),
            ("stock=17", "stock=17", True),
            ("8k,pg=17", "4k,pg=17", True),
            ("4k,pg=17", "8k,pg=17", False),
        ]
    ),
]


@pytest.fixture(scope="module", params=ROUTES, ids=lambda route: f"{route[0]}-{route[1]}")
def moved(request, bindir, module_scratch):
    source, target, wraparound = request.param
    with scratch_directory(module_scratch) as parent:
        programs, is_bare = DEBIAN_15 if source == "debian" else bindir(source), source == "stock=16"
        old = make_eventful(
            programs, parent, seed=request.param_index, wraparound=wraparound, is_bare=is_bare
        )
        before = fingerprint(old.path, old.tablespace)
        options = {"bindir": bindir(target), "tablespaces": {"outer_space": parent / "new space"}}
        check = pagelab.check_conversion(old.path, parent / "new", **options)
        assert sorted(path.name for path in parent.iterdir()) == [".owner", "old", "old space"]
        done = pagelab.convert_cluster(old.path, parent / "new", verify=True, work_mem="1MB", **options)
        assert fingerprint(old.path, old.tablespace) == before
        yield SimpleNamespace(old=old, new=parent / "new", bindir=bindir(target), check=check, done=done)


@pytest.fixture(scope="module")
def reading(moved):
    """A server on a copy, for the tests that change nothing."""
    with serving_copy(moved.bindir, moved.new) as server, server.connect() as connection:
        yield server, connection


def test_the_dump_and_the_planners_statistics_are_the_same(moved, reading):
    assert_same_dump(dump(reading[0]), moved.old.dump)
    trigrams = "select attstorage from pg_attribute where attrelid = 'narrow_trigrams'::regclass"
    assert one(reading[1], trigrams) == "p"
    assert one(reading[1], "select count(*) from pg_replication_origin_status") == 12
    assert planner_statistics(reading[0]) == moved.old.statistics != []


def test_the_counters_go_on_and_the_checksums_hold(moved):
    old, new = read_control(moved.old.path), read_control(moved.new)
    assert 0 <= new.next_full_xid - old.next_full_xid < 200
    assert new.next_oid >= old.next_oid
    assert new.checkpoint_lsn > old.checkpoint_lsn
    assert new.system_identifier != old.system_identifier
    assert (new.next_multi, new.wal_segment_bytes) == (old.next_multi, 64 << 20)
    assert_checksums(moved.bindir, moved.new)


def test_the_check_foresaw_every_size(moved, reading):
    assert moved.check.blockers == ()
    assert moved.check.warnings == moved.done.warnings
    foreseen = {
        one.name: one for one in moved.check.relations if one.database == "postgres" and not one.is_system
    }
    rebuilt = {name for name, one in foreseen.items() if one.is_rebuilt}
    sizes = """select relname, pg_relation_size(oid), relpages::bigint * current_setting('block_size')::int
        from pg_class where relname = any(%s)"""
    real = reading[1].execute(sizes, [list(foreseen.keys() - rebuilt)])
    assert set(real) == {(name, *[foreseen[name].new_bytes] * 2) for name in foreseen.keys() - rebuilt}
    assert rebuilt >= {"keys_brin", "keys_spgist", "keys_gist"}
    assert len(rebuilt) == 4 or moved.done.block_size < 4096
    if moved.done.block_size < min(moved.done.old_block_size, 8192):
        assert foreseen["wide"].moved_values > 0


def test_every_page_is_frozen_and_has_its_free_space_on_record(moved):
    with serving_copy(moved.bindir, moved.new) as server, server.connect() as connection:
        connection.execute("set enable_seqscan = off; set enable_bitmapscan = off")
        plan = one(connection, "explain (analyze, format json) select id from keys order by id")[0]["Plan"]
        assert (plan["Node Type"], plan["Heap Fetches"]) == ("Index Only Scan", 0)

        connection.execute("create extension pg_freespacemap; create extension pageinspect")
        free = "select array_agg(avail order by blkno) from pg_freespace('churn')"
        ours, said = one(connection, free), []
        page_free = "select upper - lower from page_header(get_raw_page('churn', 0))"
        assert one(connection, page_free) >= 0.4 * moved.done.block_size  # Its fillfactor is 60.
        connection.add_notice_handler(lambda notice: said.append(notice.message_primary))
        connection.execute("vacuum (verbose, freeze) keys, churn, toasted, wide, crowded, summary")
        scanned = [int(pages) for text in said for pages in re.findall(r"remain, (\d+) scanned", text)]
        assert len(scanned) >= 6
        assert max(scanned) <= 32  # It reads the last page, and never skips fewer than 32.
        connection.execute("vacuum (verbose, freeze, disable_page_skipping) keys, churn, toasted, wide")
        assert set(re.findall(r"tuples: (\d+) removed|had (\d+) tuples frozen", " ".join(said))) <= {
            ("0", ""),
            ("", "0"),
        }
        assert one(connection, free) == ours


def test_b_trees_are_as_small_as_reindex_makes_them(moved):
    sizes = """select relname, pg_relation_size(oid) from pg_class
        where relname ~ '^(keys|part0|churn)_' and relam = 403 and relname <> 'keys_invalid' order by 1"""
    with serving_copy(moved.bindir, moved.new) as server, server.connect() as connection:
        ours = connection.execute(sizes).fetchall()
        for name, _ in ours:
            connection.execute(f"reindex index {name}")
        for (name, size), (_, rebuilt) in zip(ours, connection.execute(sizes), strict=True):
            slack = max(0.05 * rebuilt, moved.done.block_size)
            assert size <= rebuilt + slack, name
            # Keys that were compressed at 1k stay so, and a page of 1k takes one more posting list from us.
            assert size >= rebuilt - slack or 1024 in (moved.done.block_size, moved.done.old_block_size), name


def test_it_is_sound_and_stays_so_through_writes_and_a_crash(moved):
    server = serve(moved.bindir, moved.new)
    with server:
        with server.connect() as connection:
            assert one(connection, "select count(*) from pg_proc where proname like 'check\\_%%'") == 0
            assert one(
                connection, "select array_agg(indexrelid::regclass::text) from pg_index where not indisvalid"
            ) == ["keys_invalid"]
        assert_sound(server)
        assert_sound(server, "läti n")
        assert one_of(server, "select bool_and(indisready) from pg_index", "läti n")
        churn(server, random.Random(7), 40)
        with server.connect() as connection:
            connection.execute("""
                insert into keys select id + 100000, few, amount, word, fixed, day, r from keys
                    where id % 3 = 0;
                delete from keys where id % 5 = 0;
                update wide set c = 0; update toasted set raw = raw || 'x' where id % 2 = 0;
                insert into narrow values (0, repeat('€', 400)); alter table narrow set (fillfactor = 90);
                insert into loose (tags) values ('{1}'); insert into empty values (1, noise(9000));
                select nextval('counter'), lo_put(9004, 300, 'again')""")
            connection.execute("vacuum")
            connection.execute("update keys set day = day + 1 where id % 11 = 0")
            total = one(connection, "select sum(day - date '2020-01-01') from keys")
        server.stop(immediate=True)
    with server:
        with server.connect() as connection:
            assert one(connection, "select sum(day - date '2020-01-01') from keys") == total
            assert one(connection, "select count(*) from loose") == 0
            assert one(connection, "insert into loose (tags) values ('{2}') returning id") == 1
        assert_sound(server)
    assert_checksums(moved.bindir, moved.new)
