"""Decides for each table how replication will find the row that an UPDATE or a DELETE means."""

from contextlib import suppress
from typing import NamedTuple

import psycopg

from pagelab.move.sessions import Session
from pagelab.pgdata.majors import Major

FULL = "FULL"
GENERATED = "A generated column is among those that identify its rows."

_TABLES = """
    WITH keys AS (
        SELECT indrelid, indexrelid, indisprimary, indisreplident,
            bool_and(attnotnull) AS is_not_null, bool_or(attgenerated <> '') AS is_generated
        FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])
        WHERE indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL
        GROUP BY 1, 2, 3, 4
    ), of_tables AS (
        SELECT indrelid,
            bool_or(is_generated) FILTER (WHERE indisprimary) AS has_generated_primary_key,
            bool_or(is_generated) FILTER (WHERE indisreplident) AS has_generated_identity,
            min(quote_ident(relname)) FILTER (WHERE is_not_null AND NOT is_generated) AS usable_index
        FROM keys JOIN pg_class ON oid = indexrelid GROUP BY 1
    )
    SELECT oid, oid::regclass::text, relpages::int8 * current_setting('block_size')::int, relreplident,
        has_generated_primary_key, has_generated_identity, usable_index,
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped)
    FROM pg_class c LEFT JOIN of_tables ON indrelid = oid
    WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
    ORDER BY 2
"""
_COLUMNS = """
    SELECT attname, format_type(atttypid, NULL) FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""


class RowIdentity(NamedTuple):
    oid: int
    table: str
    size_bytes: int
    identity: str  # As in pg_class.relreplident.
    change: str = ""  # The words after REPLICA IDENTITY, if the table needs another one.
    obstacle: str = ""  # Why the table cannot be replicated, and must be copied at the switch.


def row_identities(session: Session, newest: Major) -> list[RowIdentity]:
    """`newest` is the later major version of the two sides, since each publishes in its turn."""
    found = []
    for oid, table, size, identity, in_primary, in_identity, index, has_generated in session.run(_TABLES):
        # This is None if the table has no index that serves as its replica identity.
        is_key_generated = {"d": in_primary, "i": in_identity}.get(identity)
        change = obstacle = ""
        if is_key_generated is not None:
            obstacle = GENERATED if is_key_generated else ""
        elif index and identity != "f":
            change = f"USING INDEX {index}"
        elif in_primary or (has_generated and newest.must_publish_whole_identity):
            obstacle = GENERATED
        elif identity != "f" or in_primary is None:
            obstacle = _incomparable_column(session, oid)
            change = "" if obstacle or identity == "f" else FULL
        found.append(RowIdentity(oid, table, size, identity, change, obstacle))
    return found


def _incomparable_column(session: Session, table: int) -> str:
    for column, type_name in session.run(_COLUMNS, table):
        with suppress(psycopg.errors.UndefinedFunction):
            # The statement is only parsed, since a domain may forbid nulls.
            session.run(f"PREPARE equality AS SELECT DISTINCT NULL::{type_name}; DEALLOCATE equality")
            continue
        return f'It has no key, and the type {type_name} of its column "{column}" has no equality.'
    return ""
