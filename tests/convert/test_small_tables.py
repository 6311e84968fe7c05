"""The shortcut for small tables gives what the general way gives, and leaves all else to that."""

from judging import assert_checksums, assert_same_dump, assert_sound, dump, one, serve, serving_copy

from pagelab import convert_cluster
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.pgdata.control import control_path, read_control

SHAPES = {
    "nothing": "create table {0} (id int primary key, note text)",
    "bare": "create table {0} as select generate_series(1, 700) id",
    "worn": """create table {0} (id int primary key, few int, note text) with (fillfactor = 60);
        create index on {0} (few);
        insert into {0} select n, n % 3, md5(n::text) from generate_series(1, 600) n;
        update {0} set note = 'x' where id % 5 = 0; update {0} set few = 7 where id % 9 = 0;
        delete from {0} where id % 4 = 1 or id > 550""",
    "emptied": "create table {0} (id int primary key); insert into {0} values (1), (2); delete from {0}",
    "tall": """create table {0} as select lpad(n::text, 64, 'ab') || string_agg(md5(n || '.' || m), '') k
        from generate_series(1, 180) n, generate_series(1, 5) m group by n;
        create index {0}_k on {0} (k); alter index {0}_k set (fillfactor = 10)""",
    "repeated": "create table {0} as select n % 2 k from generate_series(1, 3000) n; create index on {0} (k)",
}
DECLINED = {
    "wide": "create table {0} as select string_agg(md5(n::text), '') from generate_series(1, 50) n",
    "hashed": "create table {0} as select 1 id; create index on {0} using hash (id)",
    "loose": "create unlogged table {0} as select 1 id",
}


def test_both_ways_give_the_same_cluster(old_with, scratch, bindir, monkeypatch):
    old = old_with(
        *(statement.format(name) for name, statement in (SHAPES | DECLINED).items()), "vacuum bare"
    )
    shortcut, left = TableRewriter.rewrite_small_tables, set()

    def watched(rewriter, groups):
        declined = shortcut(rewriter, groups)
        left.update(group.table.name for group in declined)
        left.update(f"seen {group.table.name}" for group in groups)
        return declined

    monkeypatch.setattr(TableRewriter, "rewrite_small_tables", watched)
    quick = convert_cluster(old, scratch / "quick", block_size="4k")
    assert {f"seen {name}" for name in SHAPES} <= left
    assert left & {*SHAPES, *DECLINED} == set(DECLINED)
    monkeypatch.setattr(TableRewriter, "rewrite_small_tables", lambda _, groups: groups)
    assert quick.relations == convert_cluster(old, scratch / "general", block_size="4k").relations
    assert max(relation.depth for relation in quick.relations if not relation.is_system) > 2

    assert_checksums(bindir("4k"), scratch / "quick")
    with serving_copy(bindir("8k"), old) as witness, serve(bindir("4k"), scratch / "quick") as server:
        assert_same_dump(dump(server), dump(witness))
        assert_sound(server)
        with server.connect() as connection:
            connection.execute("insert into nothing values (1); insert into emptied values (1)")
            connection.execute("insert into worn select generate_series(601, 900)")
            assert one(connection, "select pg_relation_size('emptied')") == 4096
        assert_sound(server)


def test_each_conversion_gets_an_identity_of_its_own(old_with, scratch):
    old, nonces, identifiers = old_with(), set(), set()
    for name in ("first", "second"):
        convert_cluster(old, scratch / name, block_size="4k")
        identifiers.add(read_control(scratch / name).system_identifier)
        with open(control_path(scratch / name), "rb") as file:
            nonces.add(file.read()[260:288])
    assert len(identifiers | {read_control(old).system_identifier}) == 3
    assert len(nonces) == 2
