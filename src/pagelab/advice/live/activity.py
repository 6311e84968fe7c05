"""What a running server does, from two readings of its statistics. No right is needed to read them."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pagelab.pgdata.majors import major_version
from pagelab.server import LiveServer

_LEAST_RECORD_BYTES = 40  # A WAL record has a header of 24 bytes, and mostly a block reference.
_ROWS_OF_A_LARGE_SCAN = 1000
# Only users' tables count, because pagelab's own queries read the catalogs.
_TABLES = """
    SELECT relid,
        heap_blks_read + coalesce(idx_blks_read, 0) + coalesce(toast_blks_read + tidx_blks_read, 0),
        heap_blks_hit + coalesce(idx_blks_hit, 0) + coalesce(toast_blks_hit + tidx_blks_hit, 0),
        coalesce(toast_blks_read + toast_blks_hit + tidx_blks_read + tidx_blks_hit, 0),
        pg_stat_get_numscans(relid), pg_stat_get_tuples_returned(relid),
        CASE WHEN reltuples > 0 THEN relpages / reltuples ELSE 0.02 END
    FROM pg_statio_user_tables JOIN pg_class c ON c.oid = relid
    WHERE heap_blks_read + heap_blks_hit + coalesce(idx_blks_read + idx_blks_hit, 0) > 0
"""
# A BRIN index counts ten rows for each page that it selects.
_INDEXES = """
    SELECT indexrelid, indrelid, pg_stat_get_numscans(indexrelid), pg_stat_get_tuples_returned(indexrelid),
        CASE WHEN amname = 'brin' THEN 0.1::float8 END
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_am m ON m.oid = relam
    WHERE pg_stat_get_numscans(indexrelid) > 0
"""
_WAL = """
    SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' ELSE wal_bytes END::float8,
        wal_fpi, wal_records,
        extract(epoch FROM now() - coalesce(stats_reset, pg_postmaster_start_time()))::float8
    FROM pg_stat_wal
"""


class TableCounts(NamedTuple):
    read: int = 0
    hit: int = 0
    toast: int = 0
    scans: int = 0
    scanned_rows: int = 0
    pages_per_row: float = 0


class IndexCounts(NamedTuple):
    table_oid: int = 0
    scans: int = 0
    rows: int = 0
    pages_per_row: float | None = None  # None stands for its table's.


TableKey = tuple[str, int]  # The database and the table's OID.


class Reading(NamedTuple):
    moment: float
    tables: dict[TableKey, TableCounts]
    wal_bytes: float
    images: int
    records: int
    indexes: dict[TableKey, IndexCounts]


@dataclass(frozen=True)
class Activity:
    """The percentages of blocks are shares of `block_accesses`. WAL's images are unknown on a standby."""

    seconds: float
    block_accesses: int
    blocks_read: int  # From outside shared_buffers.
    read_percent: float
    scan_percent: float  # Of scans over 1,000 rows or more in page order. The rest is mostly lookups.
    toast_percent: float
    wal_bytes: int
    image_percent: float | None  # At most this share of the WAL is page images.


def take_reading(servers: Mapping[str, LiveServer]) -> Reading:
    tables = {
        (database, oid): TableCounts(*counts)
        for database, server in servers.items()
        for oid, *counts in server.rows(_TABLES)
    }
    indexes = {
        (database, oid): IndexCounts(*counts)
        for database, server in servers.items()
        for oid, *counts in server.rows(_INDEXES)
    }
    [(wal_bytes, images, records, _)] = next(iter(servers.values())).rows(_WAL)
    return Reading(time.monotonic(), tables, wal_bytes or 0, images, records, indexes)


def reading_at_reset(server: LiveServer, now: Reading, *, is_standby: bool) -> Reading:
    [(*_, seconds)] = server.rows(_WAL)
    return Reading(now.moment - seconds, {}, now.wal_bytes if is_standby else 0, 0, 0, {})


def activity_between(first: Reading, last: Reading, block_size: int, *, is_standby: bool) -> Activity:
    read = accesses = toast = 0
    scanned, through_indexes = 0.0, _pages_of_index_ranges(first, last)
    for key, after in last.tables.items():
        before = first.tables.get(key, TableCounts())
        if after.hit < before.hit or after.read < before.read:  # Its statistics were reset meanwhile.
            before = TableCounts()
        own = after.read - before.read + after.hit - before.hit
        rows, scans = after.scanned_rows - before.scanned_rows, after.scans - before.scans
        read, accesses, toast = (
            read + after.read - before.read,
            accesses + own,
            toast + after.toast - before.toast,
        )
        sequential = rows * after.pages_per_row if rows >= _ROWS_OF_A_LARGE_SCAN * scans else 0
        scanned += min(sequential + through_indexes[key], own)
    wal_bytes = max(last.wal_bytes - first.wal_bytes, 0)
    # The statistics count images but not their bytes, which holes and compression make fewer than a block.
    image_bytes = min(
        (last.images - first.images) * block_size,
        wal_bytes - (last.records - first.records) * _LEAST_RECORD_BYTES,
    )
    return Activity(
        seconds=last.moment - first.moment,
        block_accesses=accesses,
        blocks_read=read,
        read_percent=100 * read / max(accesses, 1),
        scan_percent=100 * scanned / max(accesses, 1),
        toast_percent=100 * toast / max(accesses, 1),
        wal_bytes=round(wal_bytes),
        image_percent=None if is_standby else 100 * max(image_bytes, 0) / max(wal_bytes, 1),
    )


def _pages_of_index_ranges(first: Reading, last: Reading) -> defaultdict[TableKey, float]:
    """Return the pages that the rows of large index scans would fill, by table.

    Rows that lie scattered take far more accesses than that, and so still count mostly as lookups.
    """
    pages: defaultdict[TableKey, float] = defaultdict(float)
    for (database, oid), after in last.indexes.items():
        before = first.indexes.get((database, oid), IndexCounts())
        if after.scans < before.scans:  # Its statistics were reset meanwhile.
            before = IndexCounts()
        rows, key = after.rows - before.rows, (database, after.table_oid)
        if key in last.tables and rows >= _ROWS_OF_A_LARGE_SCAN * (after.scans - before.scans):
            pages[key] += rows * (after.pages_per_row or last.tables[key].pages_per_row)
    return pages


def checkpoint_spacing(server: LiveServer) -> tuple[float | None, float | None]:
    """Return the mean seconds between checkpoints, and the percentage that came before their time."""
    view, timed, requested = major_version(server.major).checkpoint_statistics
    [(count, early, seconds)] = server.rows(
        f"SELECT {timed} + {requested}, {requested}, extract(epoch FROM now() - "
        f"stats_reset)::float8 FROM {view}"
    )
    return (seconds / count, 100 * early / count) if count and seconds else (None, None)
