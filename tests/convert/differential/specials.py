"""Objects that a random table does not cover. Every one of them must convert."""

from differential.model import Piece, Question, Write, contents
from differential.tables import index_states
from differential.unfinished import HOLD_SNAPSHOT, cancelled, hold_lock, overtaken


def _bounded_column(block_size):
    """Return a type that gets no TOAST table at this size but needs one at half of it, and a full value."""
    width = block_size // 20
    letters = f"string_agg(chr(66000 + abs(hashint4(n)) % 40000), '') from generate_series(1, {width}) n"
    return f"varchar({width})", f"(select {letters})"


def bounded_table(rng, block_size):
    column, longest = _bounded_column(block_size)
    target = rng.choice([block_size - 32, block_size - 32, block_size // 2, 128])
    history = [
        f"create table bounded (id int, v {column}) with (toast_tuple_target = {target})",
        "insert into bounded select n, noise(n, n) from generate_series(1, 40) n",
    ]
    steps = [Write(f"insert into bounded values (0, {longest})"), contents("bounded")]
    return Piece("bounded", history, steps, {"toast_tuple_target"})


def half_detached_partition(rng, block_size):
    column, longest = _bounded_column(block_size)
    history = [
        f"create table parent (id int primary key, v {rng.choice([column, column, 'text'])})"
        " partition by range (id)",
        "create table staying partition of parent for values from (0) to (50)",
        "create table leaving partition of parent for values from (50) to (200)",
        "insert into parent select n, noise(n, n) from generate_series(1, 99) n",
        "create index on only parent (v)",
        cancelled("alter table parent detach partition leaving concurrently", "begin; table parent"),
    ]
    steps = [
        contents("parent"),
        Write("insert into parent values (150)", is_refused=True),
        Write("insert into leaving values (60)", is_refused=True),
        Write(f"insert into leaving values (150, {longest})"),
        Write("alter table parent detach partition leaving finalize"),
        contents("leaving"),
        index_states("parent"),
    ]
    return Piece("parent", history, steps, {"half detached"})


def unique_index_over_duplicates(rng, block_size):
    rows = rng.randint(20, 400)
    history = [
        f"create table doubled as select n as id, n as code from generate_series(1, {rows}) n",
        overtaken(
            "create unique index concurrently doubled_code on doubled (gated(code))",
            "insert into doubled values (0, 5)",
        ),
    ]
    steps = [
        Write("insert into doubled values (-1, 7)", is_refused=True),
        Write("insert into doubled values (-2, 5)", is_refused=True),
        Write("insert into doubled values (-3, 0)"),
        Write("insert into doubled values (-4, 0)", is_refused=True),
        contents("doubled"),
        index_states("doubled"),
    ]
    return Piece("doubled", history, steps, {"unique over duplicates"})


def half_reindexed_table(rng, block_size):
    """Its TOAST table is left with a second, invalid index too."""
    obstacle = rng.choice([HOLD_SNAPSHOT, hold_lock("redone", "access share")])
    rows = f"select n, noise({block_size}, n) from generate_series"
    history = [
        "create table redone (id int primary key, body text)",
        f"insert into redone {rows}(1, 5) n",
        cancelled("reindex table concurrently redone", obstacle),
        f"insert into redone {rows}(6, 9) n",
    ]
    steps = [
        Write("insert into redone values (3)", is_refused=True),
        Write(f"insert into redone {rows}(10, 12) n"),
        contents("redone"),
        index_states("redone"),
    ]
    return Piece("redone", history, steps, {"half reindexed table"})


def unvalidated_constraints(rng, block_size):
    history = [
        "create table maker (id int generated always as identity primary key)",
        f"insert into maker select from generate_series(1, {rng.randint(5, 300)})",
        "create table item as select n as id, n as maker from generate_series(-3, 5) n",
        "alter table item add constraint known foreign key (maker) references maker not valid",
        "alter table item add constraint positive check (id > 0) not valid",
    ]
    steps = [
        Write("insert into item values (9, 9999)", is_refused=True),
        Write("insert into item values (-9, 1)", is_refused=True),
        Write("delete from maker where id = 2", is_refused=True),
        Write("alter table item validate constraint known", is_refused=True),
        Write("insert into maker default values"),
        contents("maker"),
    ]
    return Piece("item", history, steps, {"not valid"})


def shrunken_table(rng, block_size):
    """It has become shorter for a harmless reason, which must not be taken for a loss."""
    shrinking = rng.choice(
        [
            ["delete from shrunken where id > 100", "vacuum shrunken"],
            ["delete from shrunken where id > 100", "vacuum (index_cleanup off) shrunken"],
            ["delete from shrunken", "vacuum (truncate off) shrunken"],
            ["truncate shrunken"],
        ]
    )
    history = [
        "create table shrunken (id int primary key, v text)",
        "insert into shrunken select n, md5(n::text) from generate_series(1, 1500) n",
        "vacuum analyze shrunken",
        *shrinking,
    ]
    steps = [
        Write("insert into shrunken values (1400)"),
        Question("select id from shrunken where id > 90", "shrunken_pkey"),
    ]
    return Piece("shrunken", history, steps, {"shrunken"})


def large_objects(rng, block_size):
    sizes = [rng.randint(0, 100), rng.randint(1, 3) * block_size, rng.randint(4, 6) * block_size + 1]
    history = [
        f"select lo_from_bytea({oid}, noise({size}, 0)::bytea)" for oid, size in enumerate(sizes, 900_000)
    ]
    whole = Question("select oid, md5(lo_get(oid)) from pg_largeobject_metadata")
    steps = [whole, Write(f"select lo_put(900002, {rng.randrange(8 * block_size)}, 'patch')"), whole]
    return Piece("large objects", history, steps, {"large objects"})


def table_emptied_by_crash():
    """Recovery empties an unlogged table, and leaves its relpages as it was."""
    history = [
        "create unlogged table fleeting (id int primary key)",
        "insert into fleeting select generate_series(1, 3000)",
        "vacuum analyze fleeting",
    ]
    steps = [Question("select id from fleeting", expected=[]), Write("insert into fleeting values (1)")]
    return Piece("fleeting", history, steps, {"crash"})


SPECIALS = [
    bounded_table,
    half_detached_partition,
    unique_index_over_duplicates,
    half_reindexed_table,
    unvalidated_constraints,
    shrunken_table,
]
