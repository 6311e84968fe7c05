"""Reads whole tables in one snapshot, a few pages at a time, so that no lock is held for long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pagelab.base.units import MB
from pagelab.move.sessions import Row, Session
from pagelab.move.state import NAME
from pagelab.server import literal

_DIGEST_BYTES = 8 * MB
_TABLES = f"""
    SELECT c.oid, c.oid::regclass::text, relkind = 'm', relispopulated, relhasrules, relfilenode,
        EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
            WHERE prrelid = c.oid AND pubname = '{NAME}'),
        coalesce(names, '{{}}'), coalesce(types, '{{}}')
    FROM pg_class c, LATERAL (
        SELECT array_agg(quote_ident(attname) ORDER BY attnum) AS names,
            array_agg(format_type(atttypid, atttypmod) ORDER BY attnum) AS types
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    ) columns
    WHERE c.oid >= 16384 AND relkind IN ('r', 'm') AND relpersistence <> 't'
"""


class StoredTable(NamedTuple):
    """A table or a materialized view. Its names are quoted, and its generated columns are left out."""

    oid: int
    name: str
    is_view: bool
    is_populated: bool
    has_rules: bool
    filenode: int
    is_published: bool
    columns: list[str]
    types: list[str]


class Digest(NamedTuple):
    """The number of rows and the sum of their hashes. Neither depends on the order of the rows."""

    rows: int = 0
    hashes: int = 0

    def plus(self, other: "Digest", sign: int = 1) -> "Digest":
        return Digest(self.rows + sign * other.rows, self.hashes + sign * other.hashes)


def stored_tables(session: Session, condition: str = "true") -> list[StoredTable]:
    return [StoredTable(*row) for row in session.run(f"{_TABLES} AND {condition} ORDER BY 2")]


def row_hash(columns: list[str]) -> str:
    return f'hashtextextended(ROW({", ".join(columns)})::text COLLATE "C", 0)'


def digest_query(columns: list[str], rows: str) -> str:
    return f"SELECT count(*), coalesce(sum({row_hash(columns)}), 0) FROM {rows}"


def in_pages(table: StoredTable, first: int, end: int) -> str:
    return f"ONLY {table.name} WHERE ctid >= '({first},0)' AND ctid < '({end},0)'"


class Snapshot:
    def __init__(self, session: Session) -> None:
        self.session = session
        [(self.block_size, self.text)] = session.run(
            "SELECT current_setting('block_size')::int, pg_current_snapshot()::text"
        )
        session.run("SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0")
        session.run("SAVEPOINT unlocked")

    def read(self, query: str) -> list[Row]:
        rows = self.session.run(query)
        self.release_locks()
        return rows

    def release_locks(self) -> None:
        self.session.run("ROLLBACK TO unlocked")

    def page_count(self, table: StoredTable) -> int:
        [(size,)] = self.read(f"SELECT pg_relation_size({literal(table.name)})")
        return int(size // self.block_size) if table.is_populated else 0

    def digest(self, table: StoredTable) -> Digest:
        total, step = Digest(), _DIGEST_BYTES // self.block_size
        for first in range(0, self.page_count(table), step):
            [(rows, hashes)] = self.read(digest_query(table.columns, in_pages(table, first, first + step)))
            total = total.plus(Digest(rows, int(hashes)))
        return total

    def was_rewritten(self, table: StoredTable) -> bool:
        """Tell whether TRUNCATE or the like has since given the table a file that this snapshot misreads."""
        query = "SELECT pg_relation_filenode(oid) <> relfilenode FROM pg_class WHERE oid = {}::regclass"
        return bool(self.read(query.format(literal(table.name)))[0][0])


@contextmanager
def snapshot_in(session: Session) -> Iterator[Snapshot]:
    with session.transaction():
        session.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        yield Snapshot(session)
