"""The layout of B-tree pages and index tuples, in version 4."""

from pagelab.storage.format.items import item_length, item_position
from pagelab.storage.format.tuple_values import NO_BITMAP, locate_values
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, Integers, load_u16

SPECIAL_BYTES = 16
BTPO_PREV, BTPO_NEXT, BTPO_LEVEL, BTPO_FLAGS = 0, 4, 8, 12  # These are offsets in the special area.
BTP_LEAF, BTP_ROOT, BTP_DELETED, BTP_META, BTP_HALF_DEAD = 1, 2, 4, 8, 16
NO_PAGE = 0
HIGH_KEY = 1  # The first line pointer, on every page but the rightmost of its level.

# These are offsets in the metapage, and then the end of its content.
BTM_MAGIC, BTM_VERSION, BTM_ROOT, BTM_LEVEL, BTM_FASTROOT, BTM_FASTLEVEL = range(24, 48, 4)
BTM_LAST_CLEANUP_NUM_HEAP_TUPLES, BTM_ALLEQUALIMAGE, META_END = 56, 64, 72
MAGIC, VERSION = 0x053162, 4

T_OFFSET, T_INFO = 4, 6
ENTRY_HEADER_BYTES = 8
INDEX_SIZE_MASK, INDEX_ALT_TID_MASK, INDEX_VAR_MASK, INDEX_NULL_MASK = 0x1FFF, 0x2000, 0x4000, 0x8000
CONTENT_FLAGS = INDEX_VAR_MASK | INDEX_NULL_MASK
# With INDEX_ALT_TID_MASK, the offset holds a count of columns or of TIDs, and these flags.
BT_OFFSET_MASK, BT_PIVOT_HEAP_TID_ATTR, BT_IS_POSTING = 0x0FFF, 0x1000, 0x2000
PIVOT_TID_BYTES = 8
MOST_KEY_COLUMNS = 32

_HEADER_WITH_NULLS_BYTES = 16


@inline
def values_start(data: Bytes, at: int) -> int:
    has_nulls = load_u16(data, at + T_INFO) & INDEX_NULL_MASK
    return at + (_HEADER_WITH_NULLS_BYTES if has_nulls else ENTRY_HEADER_BYTES)


@inline
def locate_entry_values(data: Bytes, entry: int, layout: Integers, values: Integers) -> bool:
    at = item_position(entry)
    start, end = values_start(data, at), at + item_length(entry)
    bitmap = at + ENTRY_HEADER_BYTES if start > at + ENTRY_HEADER_BYTES else NO_BITMAP
    return start <= end and locate_values(data, start, end, bitmap, layout, values)
