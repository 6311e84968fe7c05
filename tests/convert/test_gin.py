"""GIN indexes are carried over, and real servers find in them what a REINDEX would have put there."""

import pytest
from gin_indexes import HISTORY, INDEXES, ROWS, answers, assert_amcheck_passes, candidates, metapage, pages
from judging import assert_checksums, blockers_of, one, serve

from pagelab import check_conversion, convert_cluster
from pagelab.server.private_server import create_private_cluster
from pagelab.storage.rewrite.gin import new_file, old_index
from support.histories import copy_cluster, resegment

wide = pytest.mark.wide


def make_old(bindir, path, history=HISTORY):
    create_private_cluster(bindir, path, ["--data-checksums", "--wal-segsize=1"])
    with serve(bindir, path) as server, server.connect() as connection:
        for statement in history:
            connection.execute(statement)
        return answers(connection) if history is HISTORY else None


@pytest.fixture(scope="module")
def indexed(bindir, module_scratch):
    return module_scratch / "old", make_old(bindir("8k"), module_scratch / "old")


def convert(old, new, bindir):
    done = convert_cluster(old, new, bindir=bindir)
    assert not [relation.name for relation in done.relations if relation.is_rebuilt]
    return {relation.name: relation.new_bytes for relation in done.relations}


def assert_as_good_as_rebuilt(bindir, new, wanted):
    assert_checksums(bindir, new)
    with serve(bindir, new) as server, server.connect() as connection:
        assert answers(connection) == wanted
        assert_amcheck_passes(connection)
        carried, block_size = candidates(connection), int(one(connection, "show block_size"))
        blocks = {index: metapage(connection, index) for index in INDEXES}
        with connection.transaction(force_rollback=True):
            for index, meta in blocks.items():
                connection.execute(f"reindex index {index}")
                rebuilt_blocks = one(connection, "select pg_relation_size(%s)", index) / block_size
                assert meta["n_total_pages"] - meta["n_pending_pages"] <= 1.05 * rebuilt_blocks, index
            assert candidates(connection) == carried


def assert_takes_writes(bindir, new):
    with serve(bindir, new, wal_consistency_checking="gin") as server, server.connect() as connection:
        connection.execute("insert into docs" + ROWS.format(8001, 8600))
        assert metapage(connection, "numbers")["n_pending_pages"] > 0
        answers(connection)
        connection.execute("delete from docs where id % 3 = 0; delete from dense where id % 3 = 0")
        connection.execute("vacuum (index_cleanup on) docs, dense")
        # These rows take the freed TIDs, and so go into the middle of full pages of posting trees.
        connection.execute("insert into docs" + ROWS.format(9001, 10000))
        connection.execute("insert into dense select n, '{0,1,2,10,18}' from generate_series(50001, 58000) n")
        connection.execute("vacuum docs, dense")
        answers(connection)
        assert_amcheck_passes(connection)


@pytest.mark.parametrize("size", ["4k", *(pytest.param(size, marks=wide) for size in ("8k", "32k"))])
def test_every_shape_is_carried_over(indexed, bindir, scratch, size):
    old, wanted = indexed
    convert(old, scratch / "new", bindir(size))
    assert_as_good_as_rebuilt(bindir(size), scratch / "new", wanted)
    assert_takes_writes(bindir(size), scratch / "new")


@wide
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("4k", "8k"),
        ("8k", "1k"),
        ("1k", "32k"),
        ("32k", "4k"),
        ("4k,pg=15", "8k,pg=15"),
        ("stock=15", "4k,pg=15"),
        ("8k,pg=17", "4k,pg=17"),
        *((f"stock={major}",) * 2 for major in (16, 17)),
    ],
)
def test_other_sizes_and_majors(bindir, scratch, source, target):
    wanted = make_old(bindir(source), scratch / "old")
    done = convert_cluster(scratch / "old", scratch / "new", bindir=bindir(target))
    # Only the keys of `labels` can be so long that the new server must compress them first.
    assert {relation.name for relation in done.relations if relation.is_rebuilt} & set(INDEXES) <= {"labels"}
    assert_as_good_as_rebuilt(bindir(target), scratch / "new", wanted)
    assert_takes_writes(bindir(target), scratch / "new")


def test_sizes_statistics_and_the_pending_list_are_exact(indexed, bindir, scratch):
    old, new = indexed[0], scratch / "new"
    foreseen = {each.name: each.new_bytes for each in check_conversion(old, new, block_size="4k").relations}
    convert(old, new, bindir("4k"))
    with serve(bindir("4k"), new) as server, server.connect() as connection:
        for index in INDEXES:
            assert one(connection, "select pg_relation_size(%s)", index) == foreseen[index]
        meta, found = metapage(connection, "numbers"), pages(connection, "numbers")
        pending = [found[meta["pending_head"]]]
        while pending[-1][0] in found:
            pending.append(found[pending[-1][0]])
        assert len(pending) == meta["n_pending_pages"]
        assert sum(rows for _, rows, _ in pending) == meta["n_pending_tuples"] > 600
        assert {rows == 0 for _, rows, flags in pending if "list_fullrow" not in flags} == {True}
        free = "select upper - lower from page_header(get_raw_page('numbers', %s))"
        assert one(connection, free, meta["pending_tail"]) == meta["tail_free_size"]
        partial = "select count(*) from docs where few = 3"
        assert one(connection, "select reltuples from pg_class where relname = 'some_rows'") == one(
            connection, partial
        )

        # VACUUM counts the pages and keys again. These indexes have no pending list for it to move.
        counted = {
            index: metapage(connection, index) for index in ("body", "trigrams", "dense_a", "nothing_a")
        }
        connection.execute("vacuum docs, dense, nothing")
        assert {index: metapage(connection, index) for index in counted} == counted
        assert counted["dense_a"]["n_data_pages"] > 0
        assert metapage(connection, "emptied_a")["n_total_pages"] == 2


def test_small_batches_and_many_segments_give_a_sound_index(indexed, bindir, scratch, monkeypatch):
    old = copy_cluster(indexed[0], scratch / "old")
    resegment(old, 2)
    monkeypatch.setattr(old_index, "BATCH_TIDS", 1)
    monkeypatch.setattr(new_file, "WRITE_BYTES", 4096)
    convert(old, scratch / "new", bindir("4k"))
    assert_as_good_as_rebuilt(bindir("4k"), scratch / "new", indexed[1])


def test_an_unlogged_index_is_empty_and_usable_after_a_crash(indexed, bindir, scratch):
    convert(indexed[0], new := scratch / "new", bindir("4k"))
    with serve(bindir("4k"), new) as server:
        crashed = copy_cluster(new, scratch / "crashed")
        (crashed / "postmaster.pid").unlink()
    with serve(bindir("4k"), crashed) as server, server.connect() as connection:
        connection.execute("insert into loose values (1, '{1}'), (2, '{2}')")
        [(count, _)] = answers(connection, {("loose", "loose_a"): ["a @> '{1}'"]}).values()
        assert count == 1
        assert_amcheck_passes(connection, ["loose_a"])


def key_of(length):
    """A text of this length that does not compress."""
    digests = "string_agg(encode(sha512(n::text::bytea), 'base64'), '')"
    return f"(select left(replace({digests}, e'\\n', ''), {length}) from generate_series(1, 100) n)"


@pytest.mark.parametrize("fastupdate", ["on", "off"])
def test_the_limit_on_a_key_is_the_servers(old_with, bindir, scratch, fastupdate):
    longest = 1344 - 8 - 4  # The limit at 4 kB, less the headers of the entry and of the text.
    old = old_with(
        *(
            f"""create table {table} (id int, a text[]);
                create index {table}_a on {table} using gin (a) with (fastupdate = {fastupdate});
                insert into {table}
                values (1, '{{x}}'), (2, array[{key_of(length)}]), (3, array[{key_of(length)}])"""
            for table, length in [("fits", longest), ("over", longest + 1), ("dead", longest + 1)]
        ),
        "delete from dead where id > 1",
    )
    new = scratch / "new"
    assert blockers_of(old, new, block_size="4k") == [("too-wide", "over_a")]
    [blocker] = check_conversion(old, new, block_size="4k").blockers
    assert blocker.detail.startswith(
        "The entry for row (0,2) takes 1,352 bytes; the limit is 1,344. 2 in all"
    )
    convert_cluster(old, new, block_size="4k", defer_indexes=["over_a"])
    with serve(bindir("4k"), new) as server, server.connect() as connection:
        connection.execute(f"insert into fits values (4, array[{key_of(longest)}])")
        connection.execute("vacuum fits")
        [(count, _)] = answers(connection, {("fits", "fits_a"): [f"a @> array[{key_of(longest)}]"]}).values()
        assert count == 3
        assert_amcheck_passes(connection, ["fits_a", "dead_a"])
        with pytest.raises(Exception, match="index row size 1352 exceeds maximum 1344"):
            connection.execute("reindex index over_a")


@wide
def test_a_key_that_only_the_new_server_would_compress_is_left_to_it(old_with, bindir, scratch):
    old = old_with(
        "create table t as select 1 id, array[repeat('a', 400)] a; create index t_a on t using gin (a)"
    )
    done = convert_cluster(old, scratch / "new", block_size="1k")
    assert "t_a" in [relation.name for relation in done.relations if relation.is_rebuilt]
    with serve(bindir("1k"), scratch / "new") as server, server.connect() as connection:
        [(count, _)] = answers(connection, {("t", "t_a"): ["a @> array[repeat('a', 400)]"]}).values()
        assert count == 1


@wide
def test_posting_trees_of_three_levels_grow_and_shrink(bindir, scratch):
    questions = {("t", "t_a"): ["a @> '{0}'", "a @> '{2}'", "a && '{10,11,9999}'"]}
    rows = "select n id, array[0, 1 + n % 2, 10 + n % 10000] a from generate_series(1, 300000) n"
    make_old(bindir("8k"), scratch / "8k", [f"create table t as {rows}; create index t_a on t using gin (a)"])
    for source, target in [("8k", "1k"), ("1k", "32k")]:
        convert_cluster(scratch / source, scratch / target, block_size=target)
        with serve(bindir(target), scratch / target) as server, server.connect() as connection:
            connection.execute("create extension if not exists pageinspect")
            inner = [link for link, _, flags in pages(connection, "t_a").values() if flags == {"data"}]
            assert (len(set(inner)) > 1) == (target == "1k")  # Some inner pages have a right sibling.
            answers(connection, questions)
            connection.execute("delete from t where id between 50000 and 250000 or id % 7 = 0")
            connection.execute("vacuum t")
            assert_amcheck_passes(connection, ["t_a"])
            # After these inserts amcheck finds fault with inner pages, even in an index from CREATE INDEX.
            connection.execute(f"insert into t {rows}")
            connection.execute("vacuum t")
            answers(connection, questions)
