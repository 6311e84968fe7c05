"""Works out what pending changes would do to the digest of a follower's table, without writing to it."""

from pagelab.move.comparison.pending import Change, Unchanged, Values
from pagelab.move.snapshots import Digest, Snapshot, StoredTable, digest_query
from pagelab.server import literal

_ROWS_AT_A_TIME = 500
# The equality of a key's type may lie in any schema, so it is taken from the key's B-tree.
_EQUALITIES = """
    SELECT quote_ident(attname), format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
    FROM pg_index CROSS JOIN unnest(indkey::int2[], indclass::oid[]) keys (number, class)
    JOIN pg_attribute ON attrelid = indrelid AND attnum = number JOIN pg_opclass c ON c.oid = class
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
    JOIN pg_operator o ON o.oid = amopopr JOIN pg_am m ON m.oid = opcmethod
    WHERE indrelid = {table}::regclass AND indisunique AND amname = 'btree' AND amopstrategy = 3
"""


def effect_of(changes: list[Change], table: StoredTable, follower: Snapshot) -> Digest:
    removed: list[Values] = []
    added: list[Values] = []
    written: dict[tuple[object, ...], Values] = {}
    operators = follower.session.mapping(_EQUALITIES.format(table=literal(table.name))) if changes else {}
    for change in changes:
        old = change.old
        if old is not None and not change.is_old_whole:
            key = tuple(old[column] for column in change.key_columns)
            equalities = {column: operators.get(table.columns[column], "=") for column in change.key_columns}
            old = written.pop(key, None) or _look_up(follower, table, equalities, old)
        if old is not None:
            removed.append(old)
        if change.new is not None:
            new = [
                old[column] if value is Unchanged.VALUE and old else value
                for column, value in enumerate(change.new)
            ]
            written[tuple(new[column] for column in change.key_columns)] = new
            added.append(new)
    return _digest(follower, table, added).plus(_digest(follower, table, removed), -1)


def _look_up(
    follower: Snapshot, table: StoredTable, equalities: dict[int, str], key: Values
) -> Values | None:
    found = " AND ".join(
        f"{table.columns[column]} {equals} {_constant(key[column], table.types[column])}"
        for column, equals in equalities.items()
    )
    columns = ", ".join(
        f"CASE WHEN num_nulls({name}) = 0 THEN format('%s', {name}) END" for name in table.columns
    )
    rows = follower.read(f"SELECT {columns} FROM ONLY {table.name} WHERE {found}")
    return list(rows[0]) if rows else None


def _digest(follower: Snapshot, table: StoredTable, rows: list[Values]) -> Digest:
    total = Digest()
    for first in range(0, len(rows), _ROWS_AT_A_TIME):
        listed = ", ".join(
            f"({', '.join([*map(_constant, row, table.types), 'NULL'])})"  # A table may have no column.
            for row in rows[first : first + _ROWS_AT_A_TIME]
        )
        columns = [f"column{number + 1}" for number in range(len(table.columns))]
        [(count, hashes)] = follower.read(digest_query(columns, f"(VALUES {listed}) pending"))
        total = total.plus(Digest(count, int(hashes)))
    return total


def _constant(value: object, type_name: str) -> str:
    return f"{literal(value) if isinstance(value, str) else 'NULL'}::{type_name}"
