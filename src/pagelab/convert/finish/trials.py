"""Tries an index's definition on a temporary table, to learn whether the new server can fill such an index.

A rebuild proves little if the table is empty, and nothing about a partitioned index. It also takes values
that are compressed already, where an INSERT takes them whole. Every trial runs in a transaction that is
rolled back, with the privileges of the table's owner.
"""

import re
from typing import NamedTuple

from pagelab.convert.finish.sessions import sql_name
from pagelab.convert.finish.user_code import owner_of, run_as
from pagelab.server import SingleUser, StatementFailed, from_hex, hex_of
from pagelab.storage import Relation

_FIRST_SUPERUSER = 10
_MADE_UP_ROWS = 400  # Enough to split a page.
_WIDEST_ROWS = 50
_LONGEST_MADE_UP_TEXT = 8192
_TABLE = "pg_temp.pagelab_trial"
_NAME = r'(?:"(?:[^"]|"")*"|[^\s".]+)'
_DEFINITION = re.compile(
    rf"CREATE (?:UNIQUE )?INDEX {_NAME} ON (?:ONLY )?{_NAME}\.{_NAME} (USING .*)", re.DOTALL
)
_LIMIT_EXCEEDED, _INTERNAL_ERROR, _INVALID_PARAMETER = "54", "XX000", "22023"

# A made-up value is the first of these texts that its type can read. They cover the built-in types that have
# more than a B-tree, contrib's, pgvector's and PostGIS's. Each row has its own number n.
_VALUES = (
    "n",
    "format('{%s}', n)",
    "format('[%s,%s)', n, n + 1)",
    "format('{[%s,%s)}', n, n + 1)",
    "format('(%s,%1$s)', n)",
    "format('((0,0),(%s,%1$s))', n)",
    "format('<(%s,0),1>', n)",
    "format('key=>%s', n)",
    "format('10.0.%s.%s', n / 256, n % 256)",
    "format('%s-01-01', 2000 + n)",
    "format('[%s-01-01,%1$s-02-01)', 2000 + n)",
    "lpad(n::text, 32, '0')",
    "format('POINT(%s 0)', n / 10.0)",
)
_VALUES_OF_A_WIDTH = (
    "format('[%s%s]', n, repeat(',1', {width} - 1))",
    "format('{{1:%s}}/{width}', n)",
    "rpad(n::bit(16)::text, {width}, '1')",
)


class _Column(NamedTuple):
    name: str  # These two are SQL.
    type: str
    is_text: bool
    width: int  # Its type modifier, or else that of the index; -1 if neither has one.


class Definition(NamedTuple):
    """An index without its name and its table's, so the indexes of a table's partitions are all equal."""

    columns: tuple[_Column, ...]
    using: str  # CREATE INDEX from USING on, without the predicate.
    expressions: str  # The key and the included columns, as a select list.
    predicate: str


def read_definition(server: SingleUser, index: Relation) -> Definition:
    keys = (
        "SELECT string_agg(pg_get_indexdef(indexrelid, k, false), ', ') FROM generate_series(1, indnatts) k"
    )
    texts = ("pg_get_indexdef(indexrelid)", keys, "coalesce(pg_get_expr(indpred, indrelid), '')")
    [row] = server.run(f"SELECT {', '.join(map(hex_of, texts))} FROM pg_index WHERE indexrelid = {index.oid}")
    statement, expressions, predicate = map(from_hex, row)
    using = _DEFINITION.sub(r"\1", statement).removesuffix(f" WHERE {predicate}")
    columns = server.run(
        f"SELECT {hex_of('quote_ident(attname)')}, {hex_of('format_type(atttypid, atttypmod)')},"
        " typcategory = 'S', coalesce(nullif(greatest(atttypmod, typtypmod), -1),"
        " (SELECT max(atttypmod) FROM pg_attribute WHERE attrelid = indexrelid))"
        " FROM pg_index JOIN pg_attribute ON attrelid = indrelid JOIN pg_type t ON t.oid = atttypid"
        f" WHERE indexrelid = {index.oid} AND attnum > 0 AND (attnum = ANY (indkey) OR attnum IN ("
        " SELECT refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = indexrelid"
        " AND refobjid = indrelid)) ORDER BY attnum"
    )
    return Definition(
        tuple(
            _Column(from_hex(name), from_hex(kind), text == "t", int(width))
            for name, kind, text, width in columns
        ),
        using,
        expressions,
        predicate or "true",
    )


def try_made_up_rows(server: SingleUser, table: Relation, definition: Definition) -> None:
    """Raise the server's error if the index cannot hold values of its columns' declared widths."""
    owner = owner_of(server, table)
    values = ", ".join(f"{_made_up_value(server, owner, one)} AS {one.name}" for one in definition.columns)
    _try_rows(server, table, definition, f"SELECT {values} FROM generate_series(1, {_MADE_UP_ROWS}) n")


def try_widest_rows(server: SingleUser, table: Relation, definition: Definition) -> None:
    """Raise the server's error if the table's widest rows could not be inserted again."""
    row = f"ROW({', '.join(column.name for column in definition.columns)})::text"
    widest = (
        f"SELECT {row} AS whole FROM ONLY {sql_name(server, table)} WHERE {definition.predicate}"
        f" ORDER BY octet_length({row}) DESC LIMIT {_WIDEST_ROWS}"
    )
    _try_rows(server, table, definition, f"SELECT (whole::{_TABLE}).* FROM ({widest}) widest")


def digest_of_keys(server: SingleUser, table: Relation, definition: Definition, most_rows: int) -> str:
    """Sum up what the index would store for the table's first rows, in a form that no setting changes."""
    digest = f"hashtext(encode(record_send(ROW({definition.expressions})), 'hex'))"
    keys = f"SELECT CASE WHEN {definition.predicate} THEN {digest} END FROM ONLY {sql_name(server, table)}"
    query = f"SELECT coalesce(sum(key), 0) FROM ({keys} LIMIT {most_rows}) keys (key)"
    return run_as(server, owner_of(server, table), query, returns="bigint")[0][0]


def _try_rows(server: SingleUser, table: Relation, definition: Definition, rows: str) -> None:
    owner, names = owner_of(server, table), ", ".join(column.name for column in definition.columns)
    create = f"CREATE TABLE {_TABLE} AS SELECT {names} FROM {sql_name(server, table)} WITH NO DATA"
    run_as(server, _FIRST_SUPERUSER, create)
    server.run(
        f"UPDATE pg_class SET relowner = {owner} WHERE oid = '{_TABLE}'::regclass;"
        " UPDATE pg_attribute a SET attstorage = o.attstorage, attcompression = o.attcompression"
        f" FROM pg_attribute o WHERE a.attrelid = '{_TABLE}'::regclass AND o.attrelid = {table.oid}"
        " AND o.attname = a.attname;"
        # The owner may lack the TEMPORARY privilege, which everyone has by default.
        " UPDATE pg_database SET datacl = NULL WHERE datname = current_database()"
    )
    # An error of the expressions themselves says nothing about the block size.
    can_evaluate = not _error_of(
        server, owner, f"SELECT count(ROW({definition.expressions})) FROM ({rows}) r"
    )
    if error := _error_of(server, owner, f"CREATE INDEX ON {_TABLE} {definition.using}"):
        if error.sqlstate.startswith((_LIMIT_EXCEEDED, _INTERNAL_ERROR, _INVALID_PARAMETER)):
            raise error
    elif can_evaluate:
        error = _error_of(server, owner, f"INSERT INTO {_TABLE} {rows}")
        if error and error.sqlstate.startswith((_LIMIT_EXCEEDED, _INTERNAL_ERROR)):
            raise error


def _made_up_value(server: SingleUser, owner: int, column: _Column) -> str:
    if column.is_text:
        filler = min(max(column.width, 0), _LONGEST_MADE_UP_TEXT) // 2
        choices = [f"format('%s word%1$s %s', n, repeat('ab', {filler}))"]
    else:
        widths = _VALUES_OF_A_WIDTH if column.width > 0 else ()
        choices = [*(value.format(width=column.width) for value in widths), *_VALUES]
    for choice in choices:
        value = f"({choice})::text::{column.type}"
        if not _error_of(server, owner, f"SELECT count({value}) FROM generate_series(1, {_MADE_UP_ROWS}) n"):
            return value
    return f"NULL::{column.type}"


def _error_of(server: SingleUser, role: int, statement: str) -> StatementFailed | None:
    server.run("SAVEPOINT trial")
    try:
        run_as(server, role, statement)
    except StatementFailed as error:
        if error.is_fatal:
            raise
        server.run("ROLLBACK TO trial")
        return error
    return None
