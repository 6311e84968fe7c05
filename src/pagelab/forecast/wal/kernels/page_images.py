"""Learns from a page's image what kind of page it is, how many items it has, and who its neighbours are.

An image lacks the free space in the middle of the page, so the special space is found from its end.
"""

from typing import Any

from pagelab.forecast.wal.kernels import tables
from pagelab.forecast.wal.kernels.records import u16_at, u32_at
from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage import PD_LOWER, PD_LSN, PD_SPECIAL, Bytes, inline, lp_len, lp_off

INVALID_BLOCK = 0xFFFFFFFF

_T_INFOMASK2, _HEAP_ONLY_TUPLE = 18, 0x8000
_BTREE_SPECIAL_BYTES, _BTPO_NEXT, _BTPO_FLAGS, _BTP_LEAF, _HIGHEST_CYCLE_ID = 16, 4, 12, 0x1, 0xFF7F
_GIN_SPECIAL_BYTES, _GIN_DATA, _GIN_LEAF, _GIN_KINDS, _GIN_FLAGS = 8, 0x1, 0x2, 0x1F, 0xFF
_GIN_FIRST_SEGMENT, _GIN_SEGMENT_HEADER_BYTES = 32, 8
_SINGLE_LEAF_SHARE = 0.7  # A leaf whose TIDs span this much of the table is taken for the whole list.


@inline
def image_lsn(image: Bytes) -> int:
    return u32_at(image, PD_LSN) << 32 | u32_at(image, PD_LSN + 4)


@inline
def describe_page(image: Bytes, block_size: int, relation: int, fork: int, entry: Any) -> None:
    special_bytes = block_size - u16_at(image, PD_SPECIAL)
    special, last_word = len(image) - special_bytes, u16_at(image, len(image) - 2)
    entry["items"] = max(u16_at(image, PD_LOWER) - PAGE_HEADER_BYTES, 0) // LINE_POINTER_BYTES
    entry["kind"] = tables.FIXED_PAGE
    if fork != 0:
        entry["kind"] = tables.MAP_PAGE
    elif special_bytes == 0:
        entry["kind"] = tables.HEAP_PAGE
        _find_hot_rows(image, block_size, entry)
    elif special_bytes == _BTREE_SPECIAL_BYTES and last_word <= _HIGHEST_CYCLE_ID:
        if u16_at(image, special + _BTPO_FLAGS) & _BTP_LEAF:
            entry["kind"] = tables.BTREE_LEAF
            left, right = u32_at(image, special), u32_at(image, special + _BTPO_NEXT)
            entry["left"] = tables.page_key(relation, 0, left) if left else tables.NONE
            entry["right"] = tables.page_key(relation, 0, right) if right else tables.NONE
    elif special_bytes == _GIN_SPECIAL_BYTES and last_word <= _GIN_FLAGS:
        right = u32_at(image, special)
        entry["right"] = tables.NONE if right == INVALID_BLOCK else tables.page_key(relation, 0, right)
        if last_word & _GIN_KINDS == _GIN_LEAF:
            entry["kind"] = tables.GIN_ENTRY_LEAF
        elif last_word & _GIN_KINDS == _GIN_LEAF | _GIN_DATA:
            entry["kind"] = tables.GIN_POSTING_LEAF
            entry["list_bytes"] = _posting_list_bytes(image, right == INVALID_BLOCK)
    elif entry["key"] & INVALID_BLOCK != 0:  # Block 0 is the metapage of most kinds of index.
        entry["kind"] = tables.OTHER_PAGE


@inline
def row_in_image(image: Bytes, block_size: int, offset: int) -> tuple[int, int]:
    """Return where a row starts and ends."""
    pointer = u32_at(image, PAGE_HEADER_BYTES + LINE_POINTER_BYTES * (offset - 1))
    start = max(lp_off(pointer) - (block_size - len(image)), 0)
    return start, start + lp_len(pointer)


@inline
def set_row_bit(bits: Any, offset: int) -> None:
    bits[offset % tables.ROW_BITS >> 6] |= 1 << (offset & 63)


@inline
def has_row_bit(bits: Any, offset: int) -> bool:
    return bool(bits[offset % tables.ROW_BITS >> 6] >> (offset & 63) & 1)


@inline
def _find_hot_rows(image: Bytes, block_size: int, entry: Any) -> None:
    """Mark the heap-only rows, and leave those at the end of the page out of its count of items."""
    last_root = 1
    for offset in range(1, entry["items"] + 1):
        start, end = row_in_image(image, block_size, offset)
        if u16_at(image[start:end], _T_INFOMASK2) & _HEAP_ONLY_TUPLE:
            set_row_bit(entry["hot_rows"], offset)
        elif u32_at(image, PAGE_HEADER_BYTES + LINE_POINTER_BYTES * (offset - 1)) != 0:
            last_root = offset
    entry["items"] = last_root


@inline
def _posting_list_bytes(image: Bytes, is_rightmost: bool) -> int:
    """Estimate the size of a posting tree from one leaf, as if its TIDs were spread evenly over the table."""
    at, end = _GIN_FIRST_SEGMENT, min(u16_at(image, PD_LOWER), len(image))
    first_block = last_block = u16_at(image, at) << 16 | u16_at(image, at + 2)
    while at + _GIN_SEGMENT_HEADER_BYTES <= end:
        last_block = u16_at(image, at) << 16 | u16_at(image, at + 2)
        at += _GIN_SEGMENT_HEADER_BYTES + (u16_at(image, at + 6) + 1 & -2)
    leaf_bytes, share = max(end - _GIN_FIRST_SEGMENT, 0), (last_block - first_block + 1) / (last_block + 1)
    if is_rightmost and share >= _SINGLE_LEAF_SHARE:
        return leaf_bytes
    return int(min(leaf_bytes / max(share, 0.001), 1 << 24)) + (0 if is_rightmost else 2 * leaf_bytes)
