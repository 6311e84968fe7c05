"""Decides whether one heap tuple is live. `row` is the position of its header in the page."""

from pagelab.geometry import Geometry
from pagelab.storage.format import faults, heap_tuple
from pagelab.storage.format.faults import fault
from pagelab.storage.format.heap_tuple import (
    HEAP_MOVED,
    HEAP_XMAX_COMMITTED,
    HEAP_XMAX_INVALID,
    HEAP_XMAX_IS_MULTI,
    HEAP_XMIN_COMMITTED,
    HEAP_XMIN_INVALID,
)
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, load_u32
from pagelab.storage.visibility.slru import Logs
from pagelab.storage.visibility.transaction_status import (
    ABORTED,
    COMMITTED,
    FROZEN_XID,
    INVALID_XID,
    OPEN,
    History,
    multixact_updater,
    outcome,
    precedes,
)

_KNOWN_LIVE = HEAP_XMIN_COMMITTED | HEAP_XMAX_INVALID

# What a line pointer stands for. The states from DEAD_POINTER on are dead rows.
UNUSED = 0
REDIRECT = 1
LIVE = 2
PENDING = 3  # The inserting transaction is still open.
DEAD_POINTER = 4
RECENTLY_DELETED = 5  # VACUUM must keep it for now.
DELETED = 6
ROLLED_BACK = 7


@inline
def inserting_xid(page: Bytes, row: int) -> int:
    return FROZEN_XID if heap_tuple.is_frozen(page, row) else load_u32(page, row + heap_tuple.T_XMIN)


@inline
def insertion_stamp(page: Bytes, row: int) -> int:
    """Pack xmin and the infomask. With HEAP_XMAX_INVALID set, the tuple's state depends on nothing else."""
    return load_u32(page, row + heap_tuple.T_XMIN) << 16 | heap_tuple.infomask(page, row)


@inline
def deleting_xid(page: Bytes, row: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """Return the transaction that tried to update or delete the tuple, or INVALID_XID, or a fault."""
    mask = heap_tuple.infomask(page, row)
    if mask & HEAP_XMAX_INVALID or heap_tuple.is_only_locked(mask):
        return INVALID_XID
    xmax = load_u32(page, row + heap_tuple.T_XMAX)
    return multixact_updater(xmax, history, logs, geometry) if mask & HEAP_XMAX_IS_MULTI else xmax


@inline
def tuple_state(page: Bytes, row: int, horizon: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """Return the state or a fault. Deletions from `horizon` on are recent, unless it is INVALID_XID."""
    mask = heap_tuple.infomask(page, row)
    if mask & _KNOWN_LIVE == _KNOWN_LIVE:
        return LIVE
    if not mask & HEAP_XMIN_COMMITTED:
        if mask & HEAP_XMIN_INVALID:
            return ROLLED_BACK
        if mask & HEAP_MOVED:
            return fault(faults.MOVED_ROW, 0)
        inserted = outcome(load_u32(page, row + heap_tuple.T_XMIN), history, logs, geometry)
        if inserted != COMMITTED:
            return ROLLED_BACK if inserted == ABORTED else PENDING if inserted == OPEN else inserted
    xid = deleting_xid(page, row, history, logs, geometry)
    if xid <= INVALID_XID:
        return LIVE if xid == INVALID_XID else xid
    if not mask & HEAP_XMAX_COMMITTED:
        deleted = outcome(xid, history, logs, geometry)
        if deleted != COMMITTED:
            return LIVE if deleted >= 0 else deleted
    return DELETED if horizon == INVALID_XID or precedes(xid, horizon) else RECENTLY_DELETED
