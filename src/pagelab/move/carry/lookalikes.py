"""Mends the tables without a key in which replication may have updated or deleted the wrong row.

It finds such a row by its values, and takes the first that is equal. But 1.0 equals 1.00, and 'Bob' can equal
'bob'. So these tables are compared again in the pause, if rows of theirs were updated or deleted.
"""

from collections.abc import Iterable

from pagelab.move.carry.write_counts import WriteCounts
from pagelab.move.carry.writing import copy_rows, writing
from pagelab.move.sessions import Session
from pagelab.move.snapshots import StoredTable, row_hash, stored_tables

_BUCKETS = 4096
_EXACT_TYPES = "{bool,int2,int4,int8,oid,text,varchar,bytea,uuid,date,time,timestamp,timestamptz,inet,money}"
_MAY_HAVE_LOOKALIKES = f"""
    relreplident = 'f'
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate)
    AND EXISTS (
        SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_collation o ON o.oid = attcollation
        WHERE attrelid = c.oid AND attnum > 0 AND NOT (
            coalesce(collisdeterministic, true) AND (
                typtype = 'e' OR atttypid = ANY ('{_EXACT_TYPES}'::regtype[]::oid[])
                OR atttypid IN ('numeric'::regtype, 'bpchar'::regtype) AND atttypmod >= 0
            )
        )
    )
"""


def tables_with_lookalikes(session: Session) -> list[StoredTable]:
    return [table for table in stored_tables(session, _MAY_HAVE_LOOKALIKES) if table.is_published]


class LookalikeMender:
    """Make it before the rows are compared, and run it once the follower is drained."""

    def __init__(self, leader: Session, follower: Session) -> None:
        self._leader, self._follower = leader, follower
        self._tables = {table.oid: table for table in tables_with_lookalikes(leader)}
        self._counts = WriteCounts(leader, with_inserts=False)
        self._unproven = self._counts.written_since_last_asked(list(self._tables))

    def trust(self, equal_tables: Iterable[int]) -> None:
        self._unproven.difference_update(equal_tables)

    def run(self) -> None:
        for oid in self._unproven | self._counts.written_since_last_asked(list(self._tables)):
            self._mend(self._tables[oid])

    def _mend(self, table: StoredTable) -> None:
        hashed = row_hash(table.columns)
        query = (
            f"SELECT hash & {_BUCKETS - 1}, count(*), sum(hash)"
            f" FROM (SELECT {hashed} FROM ONLY {table.name} OFFSET 0) hashes (hash) GROUP BY 1"
        )
        if differing := set(self._leader.run(query)) ^ set(self._follower.run(query)):
            buckets = ", ".join({str(bucket) for bucket, *_ in differing})
            rows = f"ONLY {table.name} WHERE {hashed} & {_BUCKETS - 1} IN ({buckets})"
            with writing(self._follower, table):
                self._follower.run(f"DELETE FROM {rows}")
                copy_rows(self._leader, self._follower, table, rows)
