"""Takes the entries out of old B-tree pages: one key and one row address each, posting lists unrolled."""

from pagelab.geometry import Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.btree import (
    BT_IS_POSTING,
    BT_OFFSET_MASK,
    BTP_DELETED,
    BTP_HALF_DEAD,
    BTP_LEAF,
    BTP_META,
    BTPO_FLAGS,
    BTPO_LEVEL,
    BTPO_NEXT,
    ENTRY_HEADER_BYTES,
    HIGH_KEY,
    INDEX_ALT_TID_MASK,
    INDEX_SIZE_MASK,
    NO_PAGE,
    SPECIAL_BYTES,
    T_INFO,
)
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

    Returns how many pages and entries it took, the last page's sibling, and the fault of the page after.
    Above the leaves, an entry's address has the block of a child.
    """
    count, sibling, special = 0, blocks[0], geometry.block_size - SPECIAL_BYTES
    for index in range(len(pages)):
        page = pages[index]
        if blocks[index] != sibling:
            return index, count, sibling, NO_FAULT
        result = page_fault(page, blocks[index], geometry, has_checksums)
        if result == NO_FAULT:
            result = _take_page(page, index << geometry.block_shift, level, keys, tids, count)
        if result < 0:
            return index, count, sibling, result
        count, sibling = result, load_u32(page, special + BTPO_NEXT)
    return len(pages), count, sibling, NO_FAULT


@inline
def _take_page(page: Bytes, position: int, level: int, keys: Integers, tids: Integers, count: int) -> int:
    """The new count of entries, or a fault."""
    upper, special, most = page_upper(page), len(page) - SPECIAL_BYTES, count + len(page) // TID_BYTES
    flags = load_u16(page, special + BTPO_FLAGS)
    is_of_level = load_u32(page, special + BTPO_LEVEL) == level and (flags & BTP_LEAF != 0) == (level == 0)
    if page_special(page) != special or flags & BTP_META or not is_of_level:
        return fault(faults.BAD_TREE_PAGE, level)
    if flags & (BTP_DELETED | BTP_HALF_DEAD):
        return count
    first = HIGH_KEY + (load_u32(page, special + BTPO_NEXT) != NO_PAGE)
    for offset in range(first, line_pointer_count(page) + 1):
        pointer = line_pointer(page, offset)
        if not item_fits(pointer, ENTRY_HEADER_BYTES, upper, special):
            return at_offset(fault(faults.BAD_LINE_POINTER, 0), offset)
        at, length = lp_off(pointer), lp_len(pointer)
        info, first_tid, key_length, addresses = load_u16(page, at + T_INFO), at, length, 1
        is_sound = info & INDEX_SIZE_MASK == length
        if level == 0 and info & INDEX_ALT_TID_MASK:
            header = load_tid(page, at)
            key_length, addresses = header >> OFFSET_BITS, header & BT_OFFSET_MASK
            first_tid = at + key_length
            is_sound &= (
                header & BT_IS_POSTING != 0
                and ENTRY_HEADER_BYTES <= key_length <= length - addresses * TID_BYTES
            )
        if not is_sound or key_length % ALIGNMENT or count + addresses > most:
            return at_offset(fault(faults.BAD_INDEX_ENTRY, 0), offset)
        killed = KILLED if lp_flags(pointer) == LP_DEAD else 0
        for number in range(addresses):
            keys[count] = item(position + at, key_length)
            tids[count] = load_tid(page, first_tid + number * TID_BYTES) | killed
            count += 1
    return count
