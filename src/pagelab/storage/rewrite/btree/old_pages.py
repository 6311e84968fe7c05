"""Extracts the entries of old B-tree pages as one key and one TID each, with posting lists unrolled."""

from pagelab.geometry import Geometry
from pagelab.storage.format import btree, faults
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, HIGH_KEY, NO_PAGE
from pagelab.storage.format.faults import NO_FAULT, at_offset, fault
from pagelab.storage.format.items import item
from pagelab.storage.format.page import (
    ALIGNMENT,
    LP_DEAD,
    item_fits,
    line_pointer,
    line_pointer_count,
    lp_flags,
    lp_len,
    lp_off,
    page_fault,
    page_special,
    page_upper,
)
from pagelab.storage.format.tid import OFFSET_BITS, TID_BYTES, load_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u16, load_u32
from pagelab.storage.rewrite.tid_map import KILLED


@kernel
def take_entries(
    pages: Bytes,
    blocks: Integers,
    level: int,
    geometry: Geometry,
    has_checksums: bool,
    keys: Integers,
    tids: Integers,
) -> tuple[int, int, int, int]:
    """Check and unpack pages for as long as each is the right sibling of the one before.

    Return the numbers of pages and entries taken, the last page's sibling, and the fault of the next page.
    Above the leaves, an entry's TID holds the block number of a child.
    """
    count, sibling, special = 0, blocks[0], geometry.block_size - btree.SPECIAL_BYTES
    for index in range(len(pages)):
        page = pages[index]
        if blocks[index] != sibling:
            return index, count, sibling, NO_FAULT
        result = page_fault(page, blocks[index], geometry, has_checksums)
        if result == NO_FAULT:
            result = _take_page(page, index << geometry.block_shift, level, keys, tids, count)
        if result < 0:
            return index, count, sibling, result
        count, sibling = result, load_u32(page, special + btree.BTPO_NEXT)
    return len(pages), count, sibling, NO_FAULT


@inline
def _take_page(page: Bytes, position: int, level: int, keys: Integers, tids: Integers, count: int) -> int:
    """Append the entries of one page. Return the new count of entries, or a fault."""
    upper, special, most = page_upper(page), len(page) - btree.SPECIAL_BYTES, count + len(page) // TID_BYTES
    flags = load_u16(page, special + btree.BTPO_FLAGS)
    is_of_level = load_u32(page, special + btree.BTPO_LEVEL) == level and (flags & btree.BTP_LEAF != 0) == (
        level == 0
    )
    if page_special(page) != special or flags & btree.BTP_META or not is_of_level:
        return fault(faults.BAD_TREE_PAGE, level)
    if flags & (btree.BTP_DELETED | btree.BTP_HALF_DEAD):
        return count
    first = HIGH_KEY if load_u32(page, special + btree.BTPO_NEXT) == NO_PAGE else HIGH_KEY + 1
    for offset in range(first, line_pointer_count(page) + 1):
        pointer = line_pointer(page, offset)
        if not item_fits(pointer, ENTRY_HEADER_BYTES, upper, special):
            return at_offset(fault(faults.BAD_LINE_POINTER, 0), offset)
        at, length = lp_off(pointer), lp_len(pointer)
        info, first_tid, key_length, tid_count = load_u16(page, at + btree.T_INFO), at, length, 1
        is_sound = info & btree.INDEX_SIZE_MASK == length
        if level == 0 and info & btree.INDEX_ALT_TID_MASK:
            header = load_tid(page, at)
            key_length, tid_count = header >> OFFSET_BITS, header & btree.BT_OFFSET_MASK
            first_tid = at + key_length
            is_sound &= (
                header & btree.BT_IS_POSTING != 0
                and ENTRY_HEADER_BYTES <= key_length <= length - tid_count * TID_BYTES
            )
        if not is_sound or key_length % ALIGNMENT or count + tid_count > most:
            return at_offset(fault(faults.BAD_INDEX_ENTRY, 0), offset)
        killed = KILLED if lp_flags(pointer) == LP_DEAD else 0
        for number in range(tid_count):
            keys[count] = item(position + at, key_length)
            tids[count] = load_tid(page, first_tid + number * TID_BYTES) | killed
            count += 1
    return count
