"""The layout of a heap tuple's header. `row` is the position of the header in its page."""

from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, load_u8, load_u16

T_XMIN = 0
T_XMAX = 4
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

HEAP_NATTS_MASK = 0x07FF  # These three are in infomask2.
HEAP_HOT_UPDATED = 0x4000
HEAP_ONLY_TUPLE = 0x8000


@inline
def infomask(page: Bytes, row: int) -> int:
    return load_u16(page, row + T_INFOMASK)


@inline
def header_length(page: Bytes, row: int) -> int:
    return load_u8(page, row + T_HOFF)


@inline
def stored_columns(page: Bytes, row: int) -> int:
    """Return the number of columns in the tuple. Columns added to the table later are not among them."""
    return load_u16(page, row + T_INFOMASK2) & HEAP_NATTS_MASK


@inline
def is_heap_only(page: Bytes, row: int) -> bool:
    """Tell whether the tuple has no index entry, and is reached only through its HOT chain."""
    return load_u16(page, row + T_INFOMASK2) & HEAP_ONLY_TUPLE != 0


@inline
def is_hot_updated(page: Bytes, row: int) -> bool:
    return load_u16(page, row + T_INFOMASK2) & HEAP_HOT_UPDATED != 0


@inline
def is_frozen(page: Bytes, row: int) -> bool:
    return infomask(page, row) & HEAP_XMIN_FROZEN == HEAP_XMIN_FROZEN


@inline
def is_only_locked(mask: int) -> bool:
    # Before 9.3 an exclusive lock had this one bit to itself, and pg_upgrade keeps such rows.
    old_form = HEAP_XMAX_IS_MULTI | HEAP_XMAX_EXCL_LOCK | HEAP_XMAX_KEYSHR_LOCK
    return mask & HEAP_XMAX_LOCK_ONLY != 0 or mask & old_form == HEAP_XMAX_EXCL_LOCK
