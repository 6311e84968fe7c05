"""Indexes that work in the old cluster, but that the new server may be unable to hold or to rebuild.

The later writes are never wider than the table's rows or, if it is empty, than its declared width. A wider
row may fit the old page and not the new one, which is no fault of a conversion.
"""

from differential.model import Piece, Question, Write, contents

_INDEX = "risky_index"
_LONGEST_INDEX_TUPLE = 8100  # At any block size, with some room for its header.


def _random_key_bytes(rng, block_size):
    """Return a length that fits a B-tree at this size."""
    return int(min(block_size // 3 - 40, _LONGEST_INDEX_TUPLE) * rng.choice([0.1, 0.2, 0.45, 0.9]))


def _wide_piece(trait, history, writes, condition):
    question = Question(f"select id from risky where {condition}", _INDEX)
    steps = [*map(Write, writes), question, contents("risky")]
    return Piece("risky", history, steps, {trait}, wide_index=_INDEX)


def wide_keys(rng, block_size):
    width = _random_key_bytes(rng, block_size)
    probe = f"noise({width}, 3)"
    definition, condition = rng.choice(
        [
            ("btree (v)", f"v >= {probe}"),
            ("btree (id) include (v)", "id > 2"),
            ("hash (v)", f"v = {probe}"),
            ("gin (v)", f"v = {probe}"),
            ("spgist (v)", f"v = {probe}"),
            ("gist (id) include (v)", "id > 2"),
            ("brin (v)", f"v = {probe}"),
        ]
    )
    insert = f"insert into risky select n, noise({width}, n) from generate_series(1, 12) n"
    history = ["create table risky (id int, v text)", f"create index {_INDEX} on risky using {definition}"]
    return _wide_piece("wide keys", [*history, insert], [insert], condition)


def compressed_keys(rng, block_size):
    """Only keys longer than a sixteenth of a block are compressed, so a larger block can be worse."""
    length = rng.choice([length for length in (500, 2000, 3000) if length > block_size // 16][:2])
    columns = [f"v{number}" for number in range(rng.choice([2, 5, 8]))]
    value = f"repeat('ab', {length // 2})"
    insert = f"insert into risky select n{f', {value}' * len(columns)} from generate_series(1, 3) n"
    history = [
        f"create table risky (id int, {', '.join(f'{column} text' for column in columns)})",
        f"create index {_INDEX} on risky ({', '.join(columns)})",
        insert,
    ]
    return _wide_piece("compressed keys", history, [insert], f"v0 = {value}")


def wide_declared_type(rng, block_size):
    """The table is empty, and its type says exactly how long each key will be."""
    width = _random_key_bytes(rng, block_size)
    value = f"('x' || noise({width * 2}, {{}}))::bit({width * 8})"
    history = [f"create table risky (id int, v bit({width * 8}))", f"create index {_INDEX} on risky (v)"]
    insert = f"insert into risky select n, {value.format('n')} from generate_series(1, 12) n"
    return _wide_piece("wide declared type", history, [insert], f"v = {value.format(3)}")


def wide_definition(rng, block_size):
    """The table is empty or has no partitions yet, and an index option sets the size of the entries."""
    signature = rng.choice(
        [length for length in (124, 900, 2024, 4000) if length <= block_size // 4 - 24][-2:]
    )
    distinct = rng.choice([block_size // 8, block_size * 5 // 8])  # A Bloom filter takes 1.2 bytes for each.
    definition, condition = rng.choice(
        [
            (f"gist (v tsvector_ops(siglen = {signature}))", "v @@ 'w7'"),
            (f"brin (id int4_bloom_ops(n_distinct_per_range = {distinct}))", "id = 7"),
        ]
    )
    is_partitioned = rng.random() < 0.5
    history = [
        "create table risky (id int, v tsvector)" + " partition by range (id)" * is_partitioned,
        f"create index {_INDEX} on risky using {definition}",
    ]
    writes = ["create table risky_part partition of risky default"] * is_partitioned
    # These are enough rows to split a page, and only the inner pages of a GiST index hold signatures.
    writes.append("insert into risky select n, ('w' || n)::tsvector from generate_series(1, 900) n")
    return _wide_piece("wide definition", history, writes, condition)


def search_path_index(rng):
    """Its function finds another through search_path, which REINDEX overrides since PostgreSQL 17.

    It is made on an empty table, and so ends up as an index does that pg_upgrade brought from an older major.
    """
    function = rng.choice(["unqualified_plain", "unqualified_plain", "shadowed"])
    method = rng.choice(["btree", "hash", "gin"])
    insert = "insert into risky select n, 'café ' || n % 20 from generate_series(1, 200) n"
    history = [
        "create table risky (id int, v text)",
        f"create index {_INDEX} on risky using {method} ({function}(v))",
        insert,
    ]
    question = Question(f"select id from risky where {function}(v) = {function}('café 7')", _INDEX)
    steps = [question, Write(insert), question]
    return Piece("risky", history, steps, {f"search_path in {function}"}, unbuildable_index=_INDEX)


WIDE_INDEXES = [wide_keys, wide_keys, compressed_keys, wide_declared_type, wide_definition, wide_definition]
