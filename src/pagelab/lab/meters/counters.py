"""Exact counts of what an operation did, from the server's own statistics and WAL."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from pagelab.base.processes import clean_environment, run_process
from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.data.loading import wait_until_alone
from pagelab.pgdata.majors import major_version
from pagelab.server import Connection
from pagelab.storage import FIRST_USER_OID

_STATISTICS_DELAY_SECONDS = 0.6

_TOTALS = {
    "buffers": f"SELECT sum(pg_stat_get_blocks_fetched(oid)) FROM pg_class WHERE oid >= {FIRST_USER_OID}",
    "temp_bytes": "SELECT temp_bytes FROM pg_stat_database WHERE datname = current_database()",
}
_WAL_WRITTEN = "SELECT sum(write_bytes) FROM pg_stat_io WHERE object = 'wal' AND context = 'normal'"
_WAL_FILES = "SELECT pg_walfile_name(%s::pg_lsn), pg_walfile_name(%s::pg_lsn)"
_SIZES = f"""
    SELECT CASE WHEN relnamespace = 'pg_toast'::regnamespace THEN 'toast_bytes'
                WHEN relkind = 'i' THEN 'index_bytes' ELSE 'table_bytes' END, sum(pg_relation_size(oid))
    FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'm', 'i', 't') GROUP BY 1
"""


class Counting:
    """Counts what the server does from the creation of this object until `finish`."""

    def __init__(self, connection: Connection, tools: Path, directory: Path) -> None:
        self._connection, self._tools, self._directory = connection, tools, directory
        self.major = connection.info.server_version // 10_000
        self._queries = _TOTALS | (
            {"wal_written_bytes": _WAL_WRITTEN} if major_version(self.major).counts_wal_io else {}
        )
        self._sizes()  # Reading catalogs for the first time can write WAL.
        self._before = self._totals()
        self._start = wal_position(self._connection)

    def finish(self, work: int = 1) -> dict[str, float]:
        """Return the counts divided by `work`, and the current sizes of the relations."""
        end = wal_position(self._connection)
        after = self._totals()
        counts = {name: max(after[name] - self._before[name], 0) for name in after}
        counts["wal_bytes"] = lsn_bytes(end) - lsn_bytes(self._start)
        if counts["wal_bytes"]:
            own_query(self._connection, "SELECT pg_switch_wal()")  # This writes all the WAL to its files.
            [files] = own_query(self._connection, _WAL_FILES, [self._start, end])
            counts |= wal_records(self._tools, self._directory, self._start, end, files)
        return {name: count / work for name, count in counts.items()} | self._sizes()

    def _totals(self) -> dict[str, float]:
        flush_statistics(self._connection)
        return {
            name: float(own_query(self._connection, sql)[0][0] or 0) for name, sql in self._queries.items()
        }

    def _sizes(self) -> dict[str, float]:
        found = {name: float(size or 0) for name, size in own_query(self._connection, _SIZES)}
        return dict.fromkeys(("table_bytes", "index_bytes", "toast_bytes"), 0.0) | found


def flush_statistics(connection: Connection) -> None:
    """Make the server's statistics include all that this session and those before it have done."""
    wait_until_alone(connection)
    if major_version(connection.info.server_version // 10_000).flushes_statistics_on_demand:
        own_query(connection, "SELECT pg_stat_force_next_flush()")
    else:
        for _ in range(2):  # Wait for the session's report, then for the statistics collector's.
            time.sleep(_STATISTICS_DELAY_SECONDS)
            own_query(connection, "SELECT 1")


def wal_position(connection: Connection) -> str:
    [(lsn,)] = own_query(connection, "SELECT pg_current_wal_insert_lsn()")
    return str(lsn)


def lsn_bytes(lsn: str) -> int:
    high, low = lsn.split("/")
    return int(high, 16) << 32 | int(low, 16)


def wal_records(tools: Path, directory: Path, start: str, end: str, files: Sequence[str]) -> dict[str, float]:
    """Count records and bytes of full-page images, in all and by resource manager.

    `files` are the first and the last segment. Without them pg_waldump takes the segment size from any
    file in the directory, and fails if that one has not been written yet.
    """
    command = [str(tools / "pg_waldump"), "--stats", "-p", str(directory), "-s", start, "-e", end, *files]
    printed = run_process(command, capture_output=True, text=True, env=clean_environment()).stdout
    counts: dict[str, float] = {}
    share = r" +\( *[\d.]+\) +"
    for manager, records, image_bytes in re.findall(rf"(?m)^(\w+) +(\d+){share}\d+{share}(\d+)", printed):
        for name, count in (("wal_records", int(records)), ("wal_image_bytes", int(image_bytes))):
            counts[name] = counts.get(name, 0) + count
            if count:
                counts[f"{name}.{manager}"] = count
    return counts


def counts_in_messages(messages: list[str], major: int) -> dict[str, float]:
    """Return the counts in the messages of trace_sort and VACUUM (VERBOSE)."""
    text = "\n".join(messages)
    counts: dict[str, float] = {}
    if re.search(r"begin \w+ sort", text):
        counts["sort_runs"] = len(re.findall(r"finished writing (?:final )?run", text))
        if major_version(major).has_merge_passes:
            counts["merge_passes"] = text.count("starting merge pass")
    if "vacuuming" in text:
        scanned = re.findall(r'scanned index "(.*)" to remove', text)  # Before 15, each pass has a line.
        passes = map(int, re.findall(r"index scans: (\d+)", text))
        counts["index_passes"] = sum(passes) or (scanned.count(scanned[0]) if scanned else 0)
    return counts
