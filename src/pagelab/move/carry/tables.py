"""Carries the rows of unlogged tables, materialized views and any other table that is not published.

A table is copied in parts of a few pages, each in a transaction of its own. When a part changes on the
leader, the rows that its transaction wrote are deleted on the follower, and it is copied again.
"""

from dataclasses import dataclass, field

from pagelab.base.units import KB
from pagelab.move.carry.write_counts import WriteCounts
from pagelab.move.carry.writing import copy_rows, writing
from pagelab.move.sessions import Session
from pagelab.move.snapshots import Snapshot, StoredTable, in_pages, snapshot_in, stored_tables
from pagelab.progress import Step, report_progress
from pagelab.server import literal

_PART_BYTES, _PARTS_AT_A_TIME = 256 * KB, 128
_STAMPS = """
    SELECT part, rows, hashes FROM generate_series({first}, {last}) part, LATERAL (
        SELECT count(*) AS rows, sum(hashtidextended(t.ctid, t.xmin::text::int8)) AS hashes
        FROM ONLY {table} t
        WHERE t.ctid >= ('(' || part.part::int8 * {pages} || ',0)')::tid
            AND t.ctid < ('(' || (part.part::int8 + 1) * {pages} || ',0)')::tid
    ) stamp WHERE rows > 0
"""


@dataclass
class _Copied:
    filenode: int
    stamps: dict[int, tuple[int, ...]]  # They change whenever a part's rows do.
    transactions: dict[int, str] = field(default_factory=dict)  # The follower's xmin of each part's rows.


class TableCarrier:
    def __init__(self, leader: Session, follower: Session) -> None:
        self._leader, self._follower, self._counts = leader, follower, WriteCounts(leader)
        self._oids = [table.oid for table in stored_tables(leader) if not table.is_published]
        self._copied: dict[int, _Copied] = {}

    def run(self) -> None:
        if not (written := self._counts.written_since_last_asked(self._oids)):
            return
        with snapshot_in(self._leader) as snapshot:
            for table in stored_tables(self._leader, f"c.oid IN ({', '.join(map(str, written))})"):
                self._carry(snapshot, table)

    def _carry(self, snapshot: Snapshot, table: StoredTable) -> None:
        pages, before = _PART_BYTES // snapshot.block_size, self._copied.get(table.oid)
        now = self._copied[table.oid] = _Copied(table.filenode, _stamps(snapshot, table, pages))
        if before is None and table.is_view and self._is_equal(snapshot, table):
            return
        condition = ""
        if before and before.filenode == now.filenode:
            if before.stamps == now.stamps:
                now.transactions = before.transactions
                return
            if before.transactions:
                kept = (part for part, stamp in before.stamps.items() if now.stamps.get(part) == stamp)
                now.transactions = {part: before.transactions.pop(part) for part in kept}
                condition = f"WHERE xmin = ANY ('{{{','.join(before.transactions.values())}}}'::xid[])"
        with writing(self._follower, table):
            self._follower.run(f"DELETE FROM ONLY {table.name} {condition}")
        waiting = [part for part in now.stamps if part not in now.transactions]
        for done, part in enumerate(waiting):
            report_progress(Step(f"Copying {table.name}", done, len(waiting)))
            with writing(self._follower, table):
                copy_rows(
                    self._leader, self._follower, table, in_pages(table, part * pages, (part + 1) * pages)
                )
                now.transactions[part] = self._follower.value("SELECT pg_current_xact_id()::xid::text")
            snapshot.release_locks()

    def _is_equal(self, snapshot: Snapshot, view: StoredTable) -> bool:
        [theirs] = stored_tables(self._follower, f"c.oid = {literal(view.name)}::regclass")
        with snapshot_in(self._follower) as other:
            return theirs.is_populated == view.is_populated and other.digest(theirs) == snapshot.digest(view)


def _stamps(snapshot: Snapshot, table: StoredTable, pages: int) -> dict[int, tuple[int, ...]]:
    stamps: dict[int, tuple[int, ...]] = {}
    parts = -(-snapshot.page_count(table) // pages)
    for first in range(0, parts, _PARTS_AT_A_TIME):
        last = min(first + _PARTS_AT_A_TIME, parts) - 1
        query = _STAMPS.format(first=first, last=last, table=table.name, pages=pages)
        stamps |= {part: tuple(stamp) for part, *stamp in snapshot.read(query)}
    return stamps
