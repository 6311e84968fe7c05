"""A database with GIN indexes of every shape, and how a server judges them."""

from judging import one

# Rows 1 to 6000 are indexed by CREATE INDEX. The later ones are inserted, and stay in the pending lists.
ROWS = """
    select n,
        case when n % 97 = 0 then null when n % 89 = 0 then '{{}}' when n % 83 = 0 then array[null, 1]
             when n % 1000 = 500 then array(select generate_series(n, n + 1200))
             else array[n % 2, 10 + n % 5, 100 + n % 50, 10000 + n] end,
        jsonb_build_object('k' || n % 7, n % 30, 'tags', jsonb_build_array(n % 3, md5(n::text))),
        case when n % 71 > 0 then 'w' || n % 11 || ' ' || left(md5(n::text), 6) end,
        array['short' || n % 9, case when n % 40 = 0 then repeat('ab' || n % 200, 20 + n % 600) end],
        n % 13, 0
    from generate_series({}, {}) n"""
HISTORY = [
    "create extension pg_trgm; create extension btree_gin; create extension pageinspect",
    """create table docs (id int, numbers int[], body jsonb, title text, labels text[], few int, hits int)
       with (fillfactor = 80)""",
    "insert into docs" + ROWS.format(1, 6000),
    """create index numbers on docs using gin (numbers);
       create index body on docs using gin (body) with (fastupdate = off);
       create index paths on docs using gin (body jsonb_path_ops);
       create index words on docs using gin (to_tsvector('simple', title));
       create index trigrams on docs using gin (title gin_trgm_ops) with (fastupdate = off);
       create index labels on docs using gin (labels);
       create index several on docs using gin (few, title, (numbers || 5), (few::float8));
       create index some_rows on docs using gin ((id % 10)) where few = 3""",
    # The middle of each posting tree becomes empty, and many keys lose all their rows.
    "delete from docs where id between 2000 and 3500",
    "vacuum (index_cleanup on) docs",
    "insert into docs" + ROWS.format(6001, 6700),
    "update docs set hits = hits + 1 where id % 9 = 0",
    "update docs set hits = hits + 1 where id % 27 = 0",
    "update docs set few = 12, numbers = numbers || 77 where id % 31 = 0",
    "delete from docs where id % 10 = 4",
    "begin; insert into docs" + ROWS.format(7001, 7050) + "; rollback",
    """create table dense as
       select n id, array[0, n % 2 + 1, n / 4000 + 10] a from generate_series(1, 40000) n;
       create index dense_a on dense using gin (a); delete from dense where id between 9000 and 30000""",
    "vacuum (index_cleanup on) dense",
    """create unlogged table loose as select n id, array[n % 3] a from generate_series(1, 500) n;
       create index loose_a on loose using gin (a)""",
    "create table nothing (id int, a int[]); create index nothing_a on nothing using gin (a)",
    """create table emptied as select 1 id, array[1] a; create index emptied_a on emptied using gin (a);
       insert into emptied values (2, '{2}'); delete from emptied""",
]
QUESTIONS = {
    ("docs", "numbers"): [
        *(
            f"numbers @> '{{{keys}}}'"
            for keys in ("", "0", "1,12", "107", "10001", "12500", "77", "6500,7700")
        ),
        "numbers && '{3,16600,16699,1700}'",
        "numbers <@ '{}'",
        "numbers = '{null,1}'",
    ],
    ("docs", "body"): ["body ? 'k3'", "body @> '{\"tags\": [2]}'", "body ?| array[md5('6007'), md5('7')]"],
    ("docs", "paths"): ["body @> '{\"k2\": 9}'", "body @> '{}'"],
    ("docs", "words"): [f"to_tsvector('simple', title) @@ '{query}'" for query in ("w3", "a:*", "!w1")],
    ("docs", "trigrams"): ["title like '%w10 a%'", "title ~ 'c4c|00f'"],
    ("docs", "labels"): [
        "labels @> '{short4}'",
        *(f"labels @> array[repeat('ab{n % 200}', {20 + n % 600})]" for n in (40, 80, 560, 6040, 6560)),
    ],
    ("docs", "several"): [
        "few = 12",
        "few > 10 and title < 'w2'",
        "(numbers || 5) @> '{5,11}' and few::float8 <= 2",
        "title = 'w1 c4ca42'",
    ],
    ("docs", "some_rows"): ["id % 10 >= 0 and few = 3"],
    ("dense", "dense_a"): ["a @> '{0}'", "a @> '{2,18}'", "a && '{10,13}'"],
    ("loose", "loose_a"): ["a @> '{1}'"],
    ("nothing", "nothing_a"): ["a @> '{}'"],
    ("emptied", "emptied_a"): ["a @> '{}'"],
}
INDEXES = [index for _, index in QUESTIONS]


def answers(connection, questions=QUESTIONS):
    """Ask through each index, and require that a sequential scan finds the same rows."""
    found = {}
    for (table, index), conditions in questions.items():
        for condition in conditions:
            query = f"select count(*), md5(array_agg(id order by id)::text) from {table} where {condition}"
            connection.execute("set enable_seqscan = on; set enable_bitmapscan = off")
            found[index, condition] = connection.execute(query).fetchone()
            with connection.transaction(force_rollback=True):
                _force(connection, table, index)
                assert index in str(connection.execute(f"explain {query}").fetchall())
                assert connection.execute(query).fetchone() == found[index, condition], (index, condition)
    return found


def candidates(connection, questions=QUESTIONS):
    """Count the TIDs that each index gives before the table is read, which would hide wrong ones."""
    found = {}
    for (table, index), conditions in questions.items():
        for condition in conditions:
            with connection.transaction(force_rollback=True):
                _force(connection, table, index)
                query = f"explain (analyze, timing off, format json) select from {table} where {condition}"
                [scan] = one(connection, query)[0]["Plan"]["Plans"]
                found[index, condition] = scan["Actual Rows"]
    return found


def _force(connection, table, index):
    connection.execute(
        "set local enable_seqscan = off; set local enable_bitmapscan = on; set local jit = off"
    )
    others = (
        "update pg_index set indisvalid = false where indrelid = %s::regclass and indexrelid <> %s::regclass"
    )
    connection.execute(others, [table, index])
    # This refreshes the table's list of indexes.
    connection.execute(f"alter table {table} reset (fillfactor)")


def assert_amcheck_passes(connection, indexes=INDEXES):
    if connection.info.server_version >= 180000:
        connection.execute("create extension if not exists amcheck")
        for index in indexes:
            connection.execute("select gin_index_check(%s)", [index])


def metapage(connection, index):
    return one(connection, "select to_jsonb(m) from gin_metapage_info(get_raw_page(%s, 0)) m", index)


def pages(connection, index):
    """Return each page's right link, count and flags, by block."""
    found = connection.execute(
        """select block, rightlink, maxoff, flags
           from pg_relation_size(%(index)s::text) size,
           generate_series(0, size / current_setting('block_size')::int - 1) block,
           gin_page_opaque_info(get_raw_page(%(index)s, block))""",
        {"index": index},
    )
    return {block: (link, count, set(flags)) for block, link, count, flags in found}
