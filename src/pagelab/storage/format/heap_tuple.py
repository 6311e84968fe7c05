"""A heap row's header, and whether the row is alive. `row` is the position of the header in its page."""

from pagelab.geometry import Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.faults import fault
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, load_u8, load_u16, load_u32
from pagelab.storage.visibility.transaction_logs import Logs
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

T_XMIN = 0
T_XMAX = 4
T_CID = 8
T_CTID = 12
T_CTID_OFFSET = 16
T_INFOMASK2 = 18
T_INFOMASK = 20
T_HOFF = 22
T_BITS = 23

HEAP_HASNULL = 0x0001
HEAP_HASVARWIDTH = 0x0002
HEAP_HASEXTERNAL = 0x0004
HEAP_XMAX_KEYSHR_LOCK = 0x0010
HEAP_XMAX_EXCL_LOCK = 0x0040
HEAP_XMAX_LOCK_ONLY = 0x0080
HEAP_XMIN_COMMITTED = 0x0100
HEAP_XMIN_INVALID = 0x0200
HEAP_XMAX_COMMITTED = 0x0400
HEAP_XMAX_INVALID = 0x0800
HEAP_XMAX_IS_MULTI = 0x1000
HEAP_MOVED = 0xC000
HEAP_XMIN_FROZEN = HEAP_XMIN_COMMITTED | HEAP_XMIN_INVALID
_KNOWN_LIVE = HEAP_XMIN_COMMITTED | HEAP_XMAX_INVALID

HEAP_NATTS_MASK = 0x07FF  # These three are in infomask2.
HEAP_HOT_UPDATED = 0x4000
HEAP_ONLY_TUPLE = 0x8000

# What a line pointer stands for. The states from DEAD_POINTER on are dead rows.
UNUSED = 0
REDIRECT = 1
LIVE = 2
PENDING = 3  # Inserted by a transaction that is still open.
DEAD_POINTER = 4
RECENTLY_DELETED = 5  # VACUUM must keep it for now.
DELETED = 6
ROLLED_BACK = 7


@inline
def infomask(page: Bytes, row: int) -> int:
    return load_u16(page, row + T_INFOMASK)


@inline
def header_length(page: Bytes, row: int) -> int:
    return load_u8(page, row + T_HOFF)


@inline
def stored_columns(page: Bytes, row: int) -> int:
    """Columns added to the table since the row was written are not among them."""
    return load_u16(page, row + T_INFOMASK2) & HEAP_NATTS_MASK


@inline
def is_heap_only(page: Bytes, row: int) -> bool:
    """No index points at the row: it is reached through its HOT chain."""
    return load_u16(page, row + T_INFOMASK2) & HEAP_ONLY_TUPLE != 0


@inline
def is_hot_updated(page: Bytes, row: int) -> bool:
    return load_u16(page, row + T_INFOMASK2) & HEAP_HOT_UPDATED != 0


@inline
def is_frozen(page: Bytes, row: int) -> bool:
    return infomask(page, row) & HEAP_XMIN_FROZEN == HEAP_XMIN_FROZEN


@inline
def inserter(page: Bytes, row: int) -> int:
    return FROZEN_XID if is_frozen(page, row) else load_u32(page, row + T_XMIN)


@inline
def insertion_stamp(page: Bytes, row: int) -> int:
    """xmin above the infomask. With HEAP_XMAX_INVALID set, the row's state depends on nothing else."""
    return load_u32(page, row + T_XMIN) << 16 | infomask(page, row)


@inline
def is_only_locked(mask: int) -> bool:
    # Before 9.3 an exclusive lock had this one bit to itself, and pg_upgrade keeps such rows.
    old_form = HEAP_XMAX_IS_MULTI | HEAP_XMAX_EXCL_LOCK | HEAP_XMAX_KEYSHR_LOCK
    return mask & HEAP_XMAX_LOCK_ONLY != 0 or mask & old_form == HEAP_XMAX_EXCL_LOCK


@inline
def deleter(page: Bytes, row: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """The transaction that set out to update or delete the row, INVALID_XID, or a fault."""
    mask = infomask(page, row)
    if mask & HEAP_XMAX_INVALID or is_only_locked(mask):
        return INVALID_XID
    xmax = load_u32(page, row + T_XMAX)
    return multixact_updater(xmax, history, logs, geometry) if mask & HEAP_XMAX_IS_MULTI else xmax


@inline
def row_state(page: Bytes, row: int, horizon: int, history: History, logs: Logs, geometry: Geometry) -> int:
    """A state or a fault. Deletions from `horizon` on are recent; INVALID_XID makes none so."""
    mask = infomask(page, row)
    if mask & _KNOWN_LIVE == _KNOWN_LIVE:
        return LIVE
    if not mask & HEAP_XMIN_COMMITTED:
        if mask & HEAP_XMIN_INVALID:
            return ROLLED_BACK
        if mask & HEAP_MOVED:
            return fault(faults.MOVED_ROW, 0)
        inserted = outcome(load_u32(page, row + T_XMIN), history, logs, geometry)
        if inserted != COMMITTED:
            return ROLLED_BACK if inserted == ABORTED else PENDING if inserted == OPEN else inserted
    xid = deleter(page, row, history, logs, geometry)
    if xid <= INVALID_XID:
        return LIVE if xid == INVALID_XID else xid
    if not mask & HEAP_XMAX_COMMITTED:
        deleted = outcome(xid, history, logs, geometry)
        if deleted != COMMITTED:
            return LIVE if deleted >= 0 else deleted
    return DELETED if horizon == INVALID_XID or precedes(xid, horizon) else RECENTLY_DELETED
