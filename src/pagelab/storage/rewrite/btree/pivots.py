"""Makes the pivot tuple that separates two leaves, without calling a comparison function.

Everything on the left must be at most the pivot, and everything on the right above it. The last key on the
left with its highest TID is always such a pivot. The first key on the right is a shorter one, cut
after any column that provably differs. Different bytes alone prove nothing: 1.0 equals 1.00.
"""

from pagelab.storage.format import btree
from pagelab.storage.format.btree import CONTENT_FLAGS, PIVOT_TID_BYTES, locate_entry_values, values_start
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.page import aligned
from pagelab.storage.format.tid import OFFSET_BITS, TID_BYTES, load_tid, store_tid
from pagelab.storage.format.tuple_values import LENGTH, NULL, ROLE, content_of, is_compressed
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, Integers

UNPROVABLE, BYTEWISE = range(2)  # In a BYTEWISE key column, equal values always have equal bytes.
UNREADABLE = -1


@inline
def write_pivot(
    page: Bytes, last: int, right: Bytes, layout: Integers, values: Integers, target: Bytes
) -> int:
    """Write the pivot between the item `last` and the key `right`. Return its length, or UNREADABLE."""
    at, left_values, right_values = item_position(last), values[: len(layout)], values[len(layout) :]
    highest_tid, left = load_tid(page, at), last
    if raw.load_u16(page, at + btree.T_INFO) & btree.INDEX_ALT_TID_MASK:
        left = item(at, highest_tid >> OFFSET_BITS)
        highest_tid = load_tid(
            page, at + item_length(left) + ((highest_tid & btree.BT_OFFSET_MASK) - 1) * TID_BYTES
        )
    if not locate_entry_values(page, left, layout, left_values):
        return UNREADABLE
    if not locate_entry_values(right, item(0, len(right)), layout, right_values):
        return UNREADABLE
    for column in range(len(layout)):
        if _provably_differ(page, left_values[column], right, right_values[column], layout[column]):
            return _write_prefix(right, 0, right_values[: column + 1], 0, target)
    length = _write_prefix(page, at, left_values, PIVOT_TID_BYTES, target)
    store_tid(target, 0, len(layout) | btree.BT_PIVOT_HEAP_TID_ATTR)
    store_tid(target, length - TID_BYTES, highest_tid)
    return length


@inline
def _provably_differ(left: Bytes, left_value: int, right: Bytes, right_value: int, column: Integers) -> bool:
    if left_value == NULL or right_value == NULL:
        return (left_value == NULL) != (right_value == NULL)
    if column[ROLE] == UNPROVABLE:
        return False
    if column[LENGTH] == -1:
        if is_compressed(left, item_position(left_value)) or is_compressed(right, item_position(right_value)):
            return False
        left_value, right_value = content_of(left, left_value), content_of(right, right_value)
    length = item_length(left_value)
    if length != item_length(right_value):
        return True
    return raw.compare_bytes(left, item_position(left_value), right, item_position(right_value), length) != 0


@inline
def _write_prefix(data: Bytes, at: int, values: Integers, extra_bytes: int, target: Bytes) -> int:
    end = values_start(data, at)
    for value in values:
        end = max(end, item_position(value) + item_length(value))
    length = aligned(end - at) + extra_bytes
    raw.fill_bytes(target, 0, length, 0)
    raw.copy_bytes(target, 0, data, at, end - at)
    store_tid(target, 0, len(values))
    raw.store_u16(
        target,
        btree.T_INFO,
        raw.load_u16(data, at + btree.T_INFO) & CONTENT_FLAGS | btree.INDEX_ALT_TID_MASK | length,
    )
    return length
