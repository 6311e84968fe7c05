"""Carries pg_commit_ts and pg_xact over. Both are arrays of transactions, cut into pages."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pagelab.base.ownership import Ownership
from pagelab.pgdata.control import Control
from pagelab.storage import read_file

_XIDS = 1 << 32
LOG_SEGMENT_PAGES = 32
_TIMESTAMP_BYTES = 10  # The time and the replication origin.
_STATUSES_IN_A_BYTE = 4


def copy_transaction_logs(
    old: Path, control: Control, new: Path, block_size: int, ownership: Ownership
) -> None:
    """Copy pg_commit_ts, and also pg_xact, since a commit timestamp expires with its transaction's status."""
    next_xid, old_block_size = control.next_full_xid % _XIDS, control.format.block_size
    for name, oldest_xid, entry_bytes, xids_in_an_entry in (
        ("pg_commit_ts", control.oldest_commit_timestamp_xid, _TIMESTAMP_BYTES, 1),
        ("pg_xact", control.oldest_xid, 1, _STATUSES_IN_A_BYTE),
    ):
        page_entries = block_size // entry_bytes
        segment_entries = LOG_SEGMENT_PAGES * page_entries
        for segment in _segments(oldest_xid, next_xid, segment_entries * xids_in_an_entry):
            first = segment * segment_entries
            entries = _read_entries(old / name, old_block_size, entry_bytes, first, segment_entries)
            pages = np.zeros((LOG_SEGMENT_PAGES, block_size), np.uint8)
            pages[:, : page_entries * entry_bytes] = np.frombuffer(entries, np.uint8).reshape(
                LOG_SEGMENT_PAGES, -1
            )
            ownership.write(new / name / f"{segment:04X}", pages.tobytes())


def logs_bytes(old: Path, control: Control) -> int:
    """Return the disk space that `copy_transaction_logs` needs."""
    names = ("pg_commit_ts", "pg_xact") if control.has_commit_timestamps else ()
    return sum(file.stat().st_size for name in names for file in (old / name).iterdir())


def _segments(oldest_xid: int, next_xid: int, segment_xids: int) -> Iterator[int]:
    has_wrapped = next_xid < oldest_xid
    for first, last in [(oldest_xid, _XIDS - 1), (0, next_xid)] if has_wrapped else [(oldest_xid, next_xid)]:
        yield from range(first // segment_xids, last // segment_xids + 1)


def _read_entries(log: Path, block_size: int, entry_bytes: int, first: int, count: int) -> bytes:
    """Read entries of the old log. Missing ones are returned as zeros, which mean that nothing is known."""
    page_entries = block_size // entry_bytes
    segment_entries, content = LOG_SEGMENT_PAGES * page_entries, bytearray()
    for segment in range(first // segment_entries, (first + count - 1) // segment_entries + 1):
        size = LOG_SEGMENT_PAGES * block_size
        stored = (read_file(log / f"{segment:04X}", size) or b"").ljust(size, b"\0")
        for start in range(0, size, block_size):
            content += stored[start : start + page_entries * entry_bytes]
    skipped = first % segment_entries * entry_bytes
    return bytes(content[skipped : skipped + count * entry_bytes])
