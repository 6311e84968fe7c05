"""Store the wide rows of a converted copy as a new write at its block size would.

Conversion leaves a row as it is if it fits. At a smaller size it then stays inline, though the next write
would toast it; at a larger size it stays toasted, though the next write would not. Timing either state would
misjudge that size. So the server writes each such table again, in the same order, for every variant.

The rows are copied into a staging table of the same layout, whose files the real table takes over. Unlike
UPDATE or COPY, that runs no trigger, constraint or other code of the table's owner, and it also works for a
materialized view. It edits the catalogs, which is safe only in a throwaway copy.
"""

import secrets
from pathlib import Path
from typing import NamedTuple

import psycopg
from psycopg import sql

from pagelab.errors import ServerFailed
from pagelab.geometry import Geometry
from pagelab.lab.data.bookkeeping import own_change, own_query
from pagelab.lab.study.settings import SUPERUSER
from pagelab.server import Connection, Server
from pagelab.storage import FIRST_USER_OID

_SERVER_SETTINGS = {
    "autovacuum": "off",
    "fsync": "off",
    "max_logical_replication_workers": "0",
    "max_wal_senders": "0",
    "wal_level": "minimal",
}
# The database may have other values of its own. As a replica, the session fires no event triggers.
_SESSION = """
    SET ROLE NONE; SET session_replication_role = replica; SET default_transaction_read_only = off;
    SET statement_timeout = 0; SET default_table_access_method = heap; SET synchronize_seqscans = off;
    SET max_parallel_workers_per_gather = 0
"""
_DATABASES = (
    "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate AND %s IN ('', datname::text)"
)
_TABLES = f"""
    SELECT c.oid, c.oid::regclass::text, c.relpersistence = 'u', coalesce(t.spcname, ''), c.reloptions
    FROM pg_class c JOIN pg_am a ON a.oid = c.relam LEFT JOIN pg_tablespace t ON t.oid = c.reltablespace
    WHERE c.oid >= {FIRST_USER_OID} AND c.relkind IN ('r', 'm') AND c.relispopulated AND a.amname = 'heap'
        AND c.relpersistence <> 't' AND c.reltoastrelid <> 0
    ORDER BY c.oid
"""
_COLUMNS = """
    SELECT attname, format_type(atttypid, -1), attlen = -1, attisdropped OR attgenerated = 'v', attstorage,
        attcompression
    FROM pg_attribute WHERE attrelid = %s AND attnum > 0 ORDER BY attnum
"""
_INDEXES = "SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = %s AND indisvalid"
# byteasend returns its argument fetched and decompressed, which is right for any type of variable length.
_EXPANDED = "CREATE FUNCTION {}(anyelement) RETURNS anyelement STRICT STABLE LANGUAGE internal AS 'byteasend'"
_EXCHANGE_FILES = """
    WITH pair AS (SELECT * FROM pg_class WHERE oid IN ({table}::oid, {staging}::regclass::oid)),
    dependencies AS (
        UPDATE pg_depend d SET refobjid = other.oid FROM pair own, pair other
        WHERE d.classid = 'pg_class'::regclass AND d.objid = own.reltoastrelid AND d.deptype = 'i'
            AND other.oid <> own.oid
    )
    UPDATE pg_class c SET relfilenode = other.relfilenode, reltoastrelid = other.reltoastrelid
    FROM pair own, pair other WHERE c.oid = own.oid AND other.oid <> own.oid
"""
# REINDEX would make an invalid index valid, so such an index is instead no longer maintained.
_RETIRE_INVALID_INDEXES = "UPDATE pg_index SET indisready = false WHERE indrelid = {}::oid AND NOT indisvalid"

_STORAGE = {"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}
_COMPRESSION = {"p": "pglz", "l": "lz4"}
_MOST_HEADER_BYTES, _MOST_PADDING_BYTES = 32, 8  # The padding of a column also covers its null bit.


class _Table(NamedTuple):
    oid: int
    quoted_name: str
    is_unlogged: bool
    tablespace: str
    options: list[str] | None


class _Column(NamedTuple):
    name: str
    quoted_type: str
    has_variable_length: bool
    is_never_stored: bool
    storage: str
    compression: str


def rewrite_wide_rows(bindir: Path, directory: Path, database: str, smallest_block_size: int) -> None:
    """Rewrite each table that has a row which any block size of the run would toast."""
    threshold_bytes = Geometry.of(smallest_block_size).toast_threshold_bytes
    try:
        with Server(bindir, directory, _SERVER_SETTINGS, superuser=SUPERUSER) as server:
            with server.connect("template1") as connection:
                names = [name for (name,) in own_query(connection, _DATABASES, [database])]
            for name in names:
                with server.connect(name) as connection:
                    _Rewriter(connection).rewrite_tables(threshold_bytes)
    except psycopg.Error as error:
        message = f"the rows cannot be stored at this block size: {str(error).splitlines()[0]}"
        raise ServerFailed(message, detail=error.diag.message_detail or "") from None


class _Rewriter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._schema = f"pagelab_{secrets.token_hex(8)}"
        self._staging = sql.Identifier(self._schema, "staging")
        self._expanded = sql.Identifier(self._schema, "expanded")

    def rewrite_tables(self, threshold_bytes: int) -> None:
        connection, schema = self._connection, sql.Identifier(self._schema)
        connection.execute(_SESSION)
        create_function = sql.SQL(_EXPANDED).format(self._expanded)
        own_change(connection, sql.SQL("CREATE SCHEMA {}").format(schema), create_function)
        for table in map(_Table._make, own_query(connection, _TABLES)):
            columns = list(map(_Column._make, own_query(connection, _COLUMNS, [table.oid])))
            if self._has_wide_row(table, columns, threshold_bytes):
                self._rewrite(table, columns)
        own_change(connection, sql.SQL("DROP SCHEMA {} CASCADE").format(schema))
        # Otherwise the first reader of a catalog page would prune it, and look like a writer.
        catalogs = ("attribute", "class", "depend", "index", "namespace", "proc", "type")
        connection.execute("VACUUM (FREEZE) " + ", ".join(f"pg_catalog.pg_{name}" for name in catalogs))

    def _value(self, column: _Column) -> sql.Composable:
        if column.is_never_stored:
            return sql.NULL
        name = sql.Identifier(column.name)
        return sql.SQL("{}({})").format(self._expanded, name) if column.has_variable_length else name

    def _has_wide_row(self, table: _Table, columns: list[_Column], threshold_bytes: int) -> bool:
        """Return whether any row is wide. It may overestimate, but answers alike at every block size."""
        sizes = [
            sql.SQL("coalesce(pg_column_size({}), 0)::bigint").format(self._value(column))
            for column in columns
            if not column.is_never_stored
        ]
        overhead = sql.Literal(_MOST_HEADER_BYTES + _MOST_PADDING_BYTES * len(columns))
        query = sql.SQL("SELECT 1 FROM ONLY {} WHERE {} > {} LIMIT 1").format(
            sql.SQL(table.quoted_name), sql.SQL(" + ").join([overhead, *sizes]), threshold_bytes
        )
        return bool(own_query(self._connection, query))

    def _rewrite(self, table: _Table, columns: list[_Column]) -> None:
        connection, name = self._connection, sql.SQL(table.quoted_name)
        values = sql.SQL(", ").join(map(self._value, columns))
        own_change(
            connection,
            *self._staging_definition(table, columns),
            sql.SQL("INSERT INTO {} SELECT {} FROM ONLY {}").format(self._staging, values, name),
        )
        own_change(
            connection,
            sql.SQL(_EXCHANGE_FILES).format(table=table.oid, staging=self._staging.as_string(connection)),
            sql.SQL(_RETIRE_INVALID_INDEXES).format(table.oid),
        )
        own_change(connection, sql.SQL("DROP TABLE {}").format(self._staging))
        # An index's functions may need the database's own search_path. The server runs them as their
        # table's owner, and the names here are qualified.
        for (index,) in own_query(connection, _INDEXES, [table.oid]):
            connection.execute(sql.SQL("REINDEX INDEX {}").format(sql.SQL(index)))
        connection.execute(sql.SQL("VACUUM (FREEZE) {}").format(name))

    def _staging_definition(self, table: _Table, columns: list[_Column]) -> list[sql.Composed]:
        """Return the DDL of the staging table. A dropped or virtual column is null, so any type will do."""
        definitions, changes = [], []
        for number, column in enumerate(columns):
            name = sql.Identifier(f"c{number}")
            type_name = "integer" if column.is_never_stored else column.quoted_type
            definitions.append(sql.SQL("{} {}").format(name, sql.SQL(type_name)))
            if column.has_variable_length and not column.is_never_stored:
                storage = sql.SQL(_STORAGE[column.storage])
                changes.append(sql.SQL("ALTER {} SET STORAGE {}").format(name, storage))
                if method := _COMPRESSION.get(column.compression):
                    changes.append(sql.SQL("ALTER {} SET COMPRESSION {}").format(name, sql.SQL(method)))
        for option in table.options or ():
            key, _, value = option.partition("=")
            if key in ("fillfactor", "toast_tuple_target"):
                changes.append(sql.SQL("SET ({} = {})").format(sql.Identifier(key), value))
        create = sql.SQL("CREATE UNLOGGED TABLE {} ({})" if table.is_unlogged else "CREATE TABLE {} ({})")
        return [
            sql.SQL("SET LOCAL default_tablespace = {}").format(table.tablespace),
            create.format(self._staging, sql.SQL(", ").join(definitions)),
            *(sql.SQL("ALTER TABLE {} {}").format(self._staging, change) for change in changes),
        ]
