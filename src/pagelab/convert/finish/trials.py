"""Tries an index's definition on a temporary table, to learn whether the new server can fill such an index.

A rebuild proves little if the table is empty, and nothing about a partitioned index. It also takes values
that are compressed already, where an INSERT takes them whole. Every trial runs in a transaction that is
rolled back, with the privileges of the table's owner.
"""

import re
from typing import NamedTuple

from pagelab.convert.finish.sessions import sql_name
from pagelab.convert.finish.user_code import owner_of, run_as
from pagelab.server import Session, StatementFailed, from_hex, hex_of
from pagelab.storage import Relation

_MADE_UP_ROWS = 400  # This many rows are enough to split a page.
_WIDEST_ROWS = 50
_LONGEST_MADE_UP_TEXT = 8192
_TABLE = "pg_temp.pagelab_trial"
_NAME = r'(?:"(?:[^"]|"")*"|[^\s".]+)'
_DEFINITION = re.compile(
    rf"CREATE (?:UNIQUE )?INDEX {_NAME} ON (?:ONLY )?{_NAME}\.{_NAME} (USING .*)", re.DOTALL
)
LIMIT_EXCEEDED, _INTERNAL_ERROR, _INVALID_PARAMETER = "54", "XX000", "22023"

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
    name: str  # The name and the type are both written as SQL.
    type: str
    is_text: bool
    width: int  # Its type modifier, or -1 if it has none.


class Definition(NamedTuple):
    """An index definition without index or table names, so that it is equal for all partitions."""

    columns: tuple[_Column, ...]
    using: str  # CREATE INDEX from USING on, without the predicate.
    keys: tuple[str, ...]  # The expression of each key and each included column.
    predicate: str


def read_definition(server: Session, index: Relation) -> Definition:
    of_index = f"FROM pg_index WHERE indexrelid = {index.oid}"
    texts = ("pg_get_indexdef(indexrelid)", "coalesce(pg_get_expr(indpred, indrelid), '')")
    statement, predicate = map(from_hex, server.run(f"SELECT {', '.join(map(hex_of, texts))} {of_index}")[0])
    keys = server.run(
        f"SELECT {hex_of('pg_get_indexdef(indexrelid, generate_series(1, indnatts), false)')} {of_index}"
    )
    used = (
        f"SELECT indrelid, unnest(indkey) {of_index} UNION SELECT refobjid, refobjsubid FROM pg_depend"
        f" WHERE classid = 'pg_class'::regclass AND refclassid = classid AND objid = {index.oid}"
    )
    return Definition(
        _read_columns(server, f"(attrelid, attnum) IN ({used})"),
        _DEFINITION.sub(r"\1", statement).removesuffix(f" WHERE {predicate}"),
        tuple(from_hex(key) for [key] in keys),
        predicate or "true",
    )


def try_made_up_rows(server: Session, table: Relation, definition: Definition) -> None:
    """Raise the server's error if the index cannot hold values of its columns' declared widths."""
    names = ", ".join(column.name for column in definition.columns)
    owner = _create_table(server, table, names)
    if not _can_evaluate(server, owner, definition, rows := _made_up_rows(server, owner, definition.columns)):
        # The expressions reject the made-up values, so make up the expressions' results instead.
        keys, using = {}, definition.using
        for number, key in enumerate(definition.keys):
            is_column = key in (column.name for column in definition.columns)
            keys[key if is_column else f"pagelab_key_{number}"] = key
            using = using if is_column else using.replace(key, f"pagelab_key_{number}", 1)
        server.run(f"DROP TABLE {_TABLE}")
        _create_table(server, table, ", ".join(f"{key} AS {name}" for name, key in keys.items()))
        rows = _made_up_rows(server, owner, _read_columns(server, f"attrelid = '{_TABLE}'::regclass"))
        definition = definition._replace(using=using)
    _fill_index(server, owner, definition, rows)


def try_widest_rows(server: Session, table: Relation, definition: Definition) -> None:
    """Raise the server's error if the table's widest rows could not be inserted again."""
    names = ", ".join(column.name for column in definition.columns)
    widest = (
        f"SELECT ROW({names})::text AS whole FROM ONLY {sql_name(server, table)} WHERE {definition.predicate}"
        f" ORDER BY octet_length(ROW({names})::text) DESC LIMIT {_WIDEST_ROWS}"
    )
    owner = _create_table(server, table, names)
    _fill_index(server, owner, definition, f"SELECT (whole::{_TABLE}).* FROM ({widest}) widest")


def digest_of_keys(server: Session, table: Relation, definition: Definition, most_rows: int) -> str:
    """Return a checksum of the index's keys for the table's first rows. No output setting affects it."""
    digest = f"hashtext(encode(record_send(ROW({', '.join(definition.keys)})), 'hex'))"
    keys = f"SELECT CASE WHEN {definition.predicate} THEN {digest} END FROM ONLY {sql_name(server, table)}"
    query = f"SELECT coalesce(sum(key), 0) FROM ({keys} LIMIT {most_rows}) keys (key)"
    return run_as(server, owner_of(server, table), query, returns="bigint")[0][0]


def shows_a_limit(error: StatementFailed) -> bool:
    """Tell whether an error of a trial can come from the block size."""
    return error.sqlstate.startswith((LIMIT_EXCEEDED, _INTERNAL_ERROR, _INVALID_PARAMETER))


def _read_columns(server: Session, condition: str) -> tuple[_Column, ...]:
    rows = server.run(
        f"SELECT {hex_of('quote_ident(attname)')}, {hex_of('format_type(atttypid, atttypmod)')},"
        " typcategory = 'S', greatest(atttypmod, typtypmod) FROM pg_attribute"
        f" JOIN pg_type t ON t.oid = atttypid WHERE attnum > 0 AND {condition} ORDER BY attnum"
    )
    return tuple(
        _Column(from_hex(name), from_hex(kind), text == "t", int(width)) for name, kind, text, width in rows
    )


def _create_table(server: Session, table: Relation, select_list: str) -> int:
    """Create the empty temporary table, and return its owner, who is the owner of `table`."""
    owner = owner_of(server, table)
    # The owner may lack the TEMPORARY privilege, which everyone has by default.
    server.run("UPDATE pg_database SET datacl = NULL WHERE datname = current_database()")
    run_as(
        server,
        owner,
        f"CREATE TABLE {_TABLE} AS SELECT {select_list} FROM {sql_name(server, table)} WITH NO DATA",
    )
    server.run(
        "UPDATE pg_attribute a SET attstorage = o.attstorage, attcompression = o.attcompression"
        f" FROM pg_attribute o WHERE a.attrelid = '{_TABLE}'::regclass AND o.attrelid = {table.oid}"
        " AND o.attname = a.attname"
    )
    return owner


def _can_evaluate(server: Session, owner: int, definition: Definition, rows: str) -> bool:
    """Tell whether the rows give keys without nulls. If none does, the query divides by zero."""
    query = f"SELECT 1 / count(*) FROM ({rows}) r WHERE num_nulls({', '.join(definition.keys)}) = 0"
    return not _error_of(server, owner, query)


def _fill_index(server: Session, owner: int, definition: Definition, rows: str) -> None:
    run_as(server, owner, f"CREATE INDEX ON {_TABLE} {definition.using}")
    error = _error_of(server, owner, f"INSERT INTO {_TABLE} {rows}")
    if error and error.sqlstate != _INVALID_PARAMETER:  # From an INSERT, that error is about the value.
        error.detail = re.sub(r'"pagelab_trial\w*"', "a trial copy of the index", error.detail)
        raise error


def _made_up_rows(server: Session, owner: int, columns: tuple[_Column, ...]) -> str:
    values = ", ".join(f"{_made_up_value(server, owner, column)} AS {column.name}" for column in columns)
    return f"SELECT {values} FROM generate_series(1, {_MADE_UP_ROWS}) n"


def _made_up_value(server: Session, owner: int, column: _Column) -> str:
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


def _error_of(server: Session, role: int, statement: str) -> StatementFailed | None:
    server.run("SAVEPOINT trial")
    try:
        run_as(server, role, statement)
    except StatementFailed as error:
        if error.is_fatal:
            raise
        server.run("ROLLBACK TO trial")
        return error
    return None
