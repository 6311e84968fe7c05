"""Finds out how transactions ended, and which member of a multixact changed a row.

After a clean shutdown the logs are complete, and only prepared transactions are still open. Otherwise they
are complete up to the last checkpoint, and a later transaction is taken to have committed, as most do.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import MEMBER_GROUP_BYTES, Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.addressing import member_page_of
from pagelab.storage.format.faults import fault, fault_kind
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import load_u8, load_u32
from pagelab.storage.visibility.slru import COMMIT_LOG, MULTIXACT_MEMBERS, MULTIXACT_OFFSETS, Logs, locate

OPEN, COMMITTED, ABORTED = range(3)  # These are the values in pg_xact.

INVALID_XID = 0
UNKNOWN_XID = 1  # Stands for the updater in a multixact that is not on disk yet. It counts as committed.
FROZEN_XID = 2
FIRST_NORMAL_XID = 3

_UINT32 = 0xFFFFFFFF
_FIRST_UPDATING_STATUS = 4  # A multixact member with a lower status only locks the row.
_MOST_MEMBERS = 1 << 20  # Twice the most sessions and prepared transactions that a server can have.


class History(NamedTuple):
    """What kernels know of a cluster's transactions, besides the logs."""

    is_complete: bool
    next_xid: int
    oldest_multi: int
    next_multi: int
    next_multi_offset: int
    prepared_xids: NDArray[np.uint32]  # They are sorted, and include subtransactions.


@inline
def precedes(first: int, second: int) -> bool:
    """Compare two transaction or multixact IDs, allowing for wraparound."""
    return (first - second) & (1 << 31) != 0


@inline
def outcome(xid: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """Return the transaction's status, which is OPEN, COMMITTED or ABORTED, or else a fault."""
    if xid < FIRST_NORMAL_XID:
        return ABORTED if xid == INVALID_XID else COMMITTED
    is_recorded = precedes(xid, history.next_xid)
    if history.is_complete and not is_recorded:
        return fault(faults.FUTURE_XID, xid)
    at = locate(logs, COMMIT_LOG, xid >> 2, 1, geometry)
    if at < 0:
        return at if is_recorded or fault_kind(at) == faults.LOG_SEGMENT_WANTED else COMMITTED
    status = load_u8(logs.content, at) >> 2 * (xid & 3) & 3
    if status == COMMITTED or status == ABORTED:  # noqa: SIM109 (a tuple would be searched in a loop)
        return status
    if not history.is_complete:
        return OPEN if is_recorded else COMMITTED
    # A transaction that has neither ended nor been prepared was cut off by a crash.
    return OPEN if _is_prepared(xid, history) else ABORTED


@inline
def _is_prepared(xid: int, history: History) -> bool:
    low, high = 0, len(history.prepared_xids)
    while low < high:
        middle = (low + high) >> 1
        candidate = load_u32(history.prepared_xids, 4 * middle)
        if candidate == xid:
            return True
        low, high = (middle + 1, high) if candidate < xid else (low, middle)
    return False


@inline
def multixact_updater(multi: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """Return the member that updated or deleted the row, or a fault.

    The multixact must have such a member.
    """
    if not history.is_complete and not precedes(multi, history.next_multi):
        return UNKNOWN_XID
    if multi == 0 or precedes(multi, history.oldest_multi) or not precedes(multi, history.next_multi):
        return fault(faults.UNKNOWN_MULTIXACT, multi)
    first = _first_member(multi, history, logs, geometry)
    end = _first_member((multi + 1) & _UINT32, history, logs, geometry)
    if first < 0 or end < 0:
        return first if first < 0 else end
    count = (end - first) & _UINT32
    for member in range(first, first + (count if count <= _MOST_MEMBERS else 0)):
        group, slot = (member & _UINT32) >> 2, member & 3
        at = locate(logs, MULTIXACT_MEMBERS, _group_start(group, geometry), MEMBER_GROUP_BYTES, geometry)
        if at < 0:
            return at
        if load_u8(logs.content, at + slot) >= _FIRST_UPDATING_STATUS:
            xid = load_u32(logs.content, at + 4 + 4 * slot)
            if xid != INVALID_XID:
                return xid
    return fault(faults.BAD_MULTIXACT, multi)


@inline
def _first_member(multi: int, history: History, logs: Logs, geometry: Geometry) -> int:
    used = max(multi, 1)  # The counter skips 0 when it wraps around.
    if multi == history.next_multi or used == history.next_multi:
        return history.next_multi_offset
    at = locate(logs, MULTIXACT_OFFSETS, 4 * used, 4, geometry)
    return at if at < 0 else load_u32(logs.content, at)


@inline
def _group_start(group: int, geometry: Geometry) -> int:
    page = member_page_of(group, geometry)
    within = group - page * geometry.member_groups_per_page
    return (page << geometry.block_shift) + within * MEMBER_GROUP_BYTES
