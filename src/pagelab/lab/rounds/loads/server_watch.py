"""The lab's own connection to a server under load, and the figures that are read through it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pagelab.lab.data.loading import wait_until_alone
from pagelab.lab.load.side import Side
from pagelab.lab.meters.counters import lsn_bytes
from pagelab.server import Connection
from pagelab.storage import FIRST_USER_OID

# These override what the database or the role has set. data/bookkeeping.py says why search_path matters.
_OWN_OPTIONS = (
    "-c search_path=pg_catalog,pg_temp -c role=none -c default_transaction_read_only=off "
    "-c idle_session_timeout=0 -c statement_timeout=0 -c default_transaction_isolation=read\\ committed"
)
_FACTS = """
    SELECT bytes_per_wal_segment, database_block_size, timeline_id, current_setting('wal_recycle')::bool,
        (SELECT setting::int FROM pg_settings WHERE name = 'checkpoint_timeout'),
        (SELECT min(pid) FROM pg_stat_activity WHERE backend_type = 'checkpointer')
    FROM pg_control_init(), pg_control_checkpoint()
"""
_BLOCKS_READ = f"""
    SELECT coalesce(sum(pg_stat_get_blocks_fetched(oid) - pg_stat_get_blocks_hit(oid)), 0)
    FROM pg_class WHERE oid >= {FIRST_USER_OID}
"""
_SIZE_AND_VACUUMS = f"""
    SELECT pg_database_size(current_database()), coalesce(sum(pg_stat_get_autovacuum_count(oid)), 0)
    FROM pg_class WHERE oid >= {FIRST_USER_OID}
"""


def own_connection(side: Side) -> Connection:
    return side.server.connect(side.placement.database, _OWN_OPTIONS)


class ServerWatch:
    """Its methods may be called only while the server is not stopped."""

    def __init__(self, side: Side, connection: Connection) -> None:
        self._postmaster, self.connection = side.server.pid, connection
        # A client that is stopped may hold a lock that a query here needs.
        limit_ms = min(max(round(side.placement.timeout_seconds * 1000), 1), 2**31 - 1)
        connection.execute(f"SET lock_timeout = {limit_ms}")
        facts = self._row(_FACTS)
        self.wal_segment_bytes: int = facts[0]
        self._block_bytes: int = facts[1]
        self.timeline: int = facts[2]
        self.recycles_wal: bool = facts[3]
        self.checkpoint_timeout_seconds: int = facts[4]
        self.checkpointer: int = facts[5] or 0

    def wal_position(self) -> int:
        return lsn_bytes(str(self._row("SELECT pg_current_wal_insert_lsn()")[0]))

    def read_bytes(self) -> float:
        """Return what the sessions that have ended read into shared_buffers, from the user's relations."""
        wait_until_alone(self.connection)
        return float(self._row(_BLOCKS_READ)[0]) * self._block_bytes

    def totals(self, children: list[int]) -> dict[str, float]:
        """Return figures that only grow or accumulate, so that two readings give a cycle's share."""
        size, vacuums = self._row(_SIZE_AND_VACUUMS)
        totals = {"wal_bytes": self.wal_position(), "growth_bytes": size, "autovacuums": int(vacuums)}
        with suppress(PermissionError):  # In a container, even root may not read another user's figures.
            # The postmaster's figure includes those of the children that have exited.
            totals["written_bytes"] = sum(map(_written_bytes, [self._postmaster, *children]))
        return totals

    def _row(self, query: str) -> tuple[Any, ...]:
        [row] = self.connection.execute(query).fetchall()
        return row


def _written_bytes(pid: int) -> int:
    """Return what a process has written to files. The kernel leaves out what it sent to its client."""
    try:
        return int(re.findall(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[0])
    except (FileNotFoundError, ProcessLookupError):  # Its figure has passed to the postmaster.
        return 0
