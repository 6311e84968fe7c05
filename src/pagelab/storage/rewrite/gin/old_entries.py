"""Unpacks the keys of an old GIN index with their TIDs, one batch a call, and checks them on the way."""

from typing import NamedTuple

from pagelab.storage.format import btree, faults, gin, tuple_values
from pagelab.storage.format.compression import LZ4, SIZE_BITS
from pagelab.storage.format.faults import NO_FAULT, at_offset, fault
from pagelab.storage.format.gin import BAD_LIST, NO_PAGE
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.page import aligned, line_pointer, line_pointer_count, lp_len, lp_off, page_lower
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK, TID_BYTES, load_tid
from pagelab.storage.format.tuple_values import LENGTH, NO_BITMAP, ROLE, VARLENA, VARLENA_HEADER_BYTES
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, load_u8, load_u16, load_u32
from pagelab.storage.rewrite.gin.old_file import BLOCK, OldFile, expect_page, read_page, start_read_ahead
from pagelab.storage.rewrite.gin.old_tree import (
    AT_END,
    AT_LEAF,
    LEAF_BLOCK,
    LEAF_DEPTH,
    OldTree,
    next_leaf,
    start_at,
)

BATCH_FULL = 4

# The fields of a walk's state. The first four describe the batch, and the caller sets them to zero.
KEYS, TIDS, KEY_BYTES, LONGEST_KEY = range(4)
HAS_LZ4, IN_POSTING_TREE = range(4, 6)
_OFFSET, _LAST_OFFSET, _LAST_TID, _LAST_RANK = range(6, 10)
NEXT_PENDING, PENDING_PAGES, _UNFINISHED_ROW = range(10, 13)
STATE_LENGTH = 13

_BAD_KEY = -1


class Walk(NamedTuple):
    state: Integers
    layout: Integers  # The layout of the index's columns. The role says whether one can be compressed.
    value: Integers  # Scratch space for one value.
    # The batch. For each key: an item in `data`, where its TIDs end, and its length if it is compressible.
    data: Bytes
    keys: Integers
    ends: Integers
    compressible_bytes: Integers
    packed_tids: Integers


@kernel
def take_entries(walk: Walk, file: OldFile, entry_tree: OldTree, posting_tree: OldTree) -> int:
    """Add to the batch from the entry tree. Return BATCH_FULL, AT_END, SEGMENT_WANTED or a fault.

    A batch may end within a posting tree. The next one then starts with the same key.
    """
    state = walk.state
    while _has_room(walk, file.geometry.block_size):
        if state[IN_POSTING_TREE] and state[KEYS]:
            result = next_leaf(file, posting_tree)
            if result == AT_END:
                state[IN_POSTING_TREE] = False
            elif result != AT_LEAF:
                return result
            elif not _take_posting_leaf(walk, posting_tree.pages[posting_tree.state[LEAF_DEPTH]]):
                return fault(faults.BAD_POSTING_LIST, 0)
        elif state[IN_POSTING_TREE] or state[_OFFSET] < state[_LAST_OFFSET]:
            state[_OFFSET] += not state[IN_POSTING_TREE]
            result = _take_entry(walk, entry_tree.pages[entry_tree.state[LEAF_DEPTH]], posting_tree)
            if result != NO_FAULT:
                file.state[BLOCK] = entry_tree.state[LEAF_BLOCK]
                return at_offset(result, state[_OFFSET])
        else:
            result = next_leaf(file, entry_tree)
            if result != AT_LEAF:
                return result
            leaf = entry_tree.pages[entry_tree.state[LEAF_DEPTH]]
            state[_OFFSET], state[_LAST_OFFSET] = 0, line_pointer_count(leaf)
            result = _check_entries(file, leaf)
            if result != NO_FAULT:
                return result
    return BATCH_FULL


@kernel
def take_pending(walk: Walk, file: OldFile, page: Bytes) -> int:
    """Add to the batch from the pending list, with one TID for each key. Return as `take_entries` does."""
    state = walk.state
    while _has_room(walk, len(page)):
        if state[_OFFSET] < state[_LAST_OFFSET]:
            state[_OFFSET] += 1
            if not _take_pending_entry(walk, page, line_pointer(page, state[_OFFSET])):
                return at_offset(fault(faults.BAD_INDEX_ENTRY, 0), state[_OFFSET])
        elif state[NEXT_PENDING] == NO_PAGE:
            return fault(faults.BAD_GIN_PAGE, 0) if state[_UNFINISHED_ROW] else AT_END
        else:
            result = read_page(file, state[NEXT_PENDING], page)
            if result != NO_FAULT:
                return result
            if gin.page_flags(page) & ~gin.GIN_LIST_FULLROW != gin.GIN_LIST:
                return fault(faults.BAD_GIN_PAGE, 0)
            state[_OFFSET], state[_LAST_OFFSET] = 0, line_pointer_count(page)
            state[NEXT_PENDING] = gin.right_link(page)
            state[PENDING_PAGES] += 1
    return BATCH_FULL


@inline
def _has_room(walk: Walk, block_size: int) -> bool:
    """Tell whether the batch can take any one entry or leaf. Each TID takes at least a byte of a page."""
    state = walk.state
    return bool(
        state[KEYS] < len(walk.keys)
        and state[TIDS] + block_size <= len(walk.packed_tids)
        and state[KEY_BYTES] + block_size <= len(walk.data)
    )


@inline
def _check_entries(file: OldFile, leaf: Bytes) -> int:
    """Check the line pointers of a leaf of the entry tree, and start to read its posting trees."""
    for offset in range(1, line_pointer_count(leaf) + 1):
        pointer = line_pointer(leaf, offset)
        if not gin.is_sound_entry(leaf, pointer):
            return at_offset(fault(faults.BAD_LINE_POINTER, 0), offset)
        field = load_tid(leaf, lp_off(pointer))
        if field & OFFSET_MASK == gin.POSTING_TREE:
            expect_page(file, field >> OFFSET_BITS)
    start_read_ahead(file)
    return NO_FAULT


@inline
def _take_entry(walk: Walk, leaf: Bytes, posting_tree: OldTree) -> int:
    state = walk.state
    pointer = line_pointer(leaf, state[_OFFSET])
    at, end = lp_off(pointer), lp_off(pointer) + lp_len(pointer)
    field, start = load_tid(leaf, at), at + gin.leaf_key_length(leaf, pointer)
    rank = _take_key(walk, leaf, at, start) if start <= end else _BAD_KEY
    if rank < state[_LAST_RANK]:
        return fault(faults.BAD_INDEX_ENTRY, 0)
    state[_LAST_RANK], listed = rank, field & OFFSET_MASK
    if state[IN_POSTING_TREE] or listed == 0:
        return NO_FAULT
    state[_LAST_TID] = 0
    if listed == gin.POSTING_TREE:
        state[IN_POSTING_TREE] = True
        start_at(posting_tree, field >> OFFSET_BITS)
        return NO_FAULT
    if field >> OFFSET_BITS & gin.COMPRESSED_LIST:
        count = gin.decode_segment(leaf, start, end, walk.packed_tids, state[TIDS])
    else:
        count = _take_array(walk, leaf, start, end, listed)
    if count != state[TIDS] + listed:
        return fault(faults.BAD_INDEX_ENTRY, 0)
    state[TIDS] = walk.ends[state[KEYS] - 1] = count
    return NO_FAULT


@inline
def _take_posting_leaf(walk: Walk, leaf: Bytes) -> bool:
    state, packed_tids, count = walk.state, walk.packed_tids, walk.state[TIDS]
    if gin.page_flags(leaf) & gin.GIN_COMPRESSED:
        at = gin.DATA_START
        while at < page_lower(leaf):
            first, count = count, gin.decode_segment(leaf, at, page_lower(leaf), packed_tids, count)
            if count == BAD_LIST or packed_tids[first] <= state[_LAST_TID]:
                return False
            at, state[_LAST_TID] = gin.segment_end(leaf, at), packed_tids[count - 1]
    else:
        count = _take_array(walk, leaf, gin.DATA_START, len(leaf) - gin.SPECIAL_BYTES, gin.item_count(leaf))
    if count == BAD_LIST or (page_lower(leaf) < gin.DATA_START and gin.page_flags(leaf) & gin.GIN_COMPRESSED):
        return False
    state[TIDS] = walk.ends[state[KEYS] - 1] = count
    return gin.right_link(leaf) == NO_PAGE or gin.unpack(state[_LAST_TID]) <= load_tid(leaf, gin.RIGHT_BOUND)


@inline
def _take_array(walk: Walk, page: Bytes, at: int, limit: int, listed: int) -> int:
    """Append the plain TIDs that PostgreSQL wrote before 9.4. Return the new count, or BAD_LIST."""
    state = walk.state
    if at + listed * TID_BYTES > limit:
        return BAD_LIST
    for index in range(listed):
        tid = load_tid(page, at + index * TID_BYTES)
        if not gin.is_possible_tid(tid) or gin.pack(tid) <= state[_LAST_TID]:
            return BAD_LIST
        state[_LAST_TID] = walk.packed_tids[state[TIDS] + index] = gin.pack(tid)
    return int(state[TIDS] + listed)


@inline
def _take_pending_entry(walk: Walk, page: Bytes, pointer: int) -> bool:
    state, at = walk.state, lp_off(pointer)
    if not gin.is_sound_entry(page, pointer) or _take_key(walk, page, at, at + lp_len(pointer)) == _BAD_KEY:
        return False
    # A page without the full-row flag holds only one row, which goes on at the start of the next page.
    tid = load_tid(page, at)
    if not gin.is_possible_tid(tid) or (state[_UNFINISHED_ROW] and state[_UNFINISHED_ROW] != tid):
        return False
    state[_UNFINISHED_ROW] = 0 if gin.page_flags(page) & gin.GIN_LIST_FULLROW else tid
    walk.packed_tids[state[TIDS]] = gin.pack(tid)
    state[TIDS] = walk.ends[state[KEYS] - 1] = state[TIDS] + 1
    return True


@inline
def _take_key(walk: Walk, page: Bytes, at: int, end: int) -> int:
    """Add the key from `at` to `end`, with its header and no TID yet. Return its rank, or _BAD_KEY.

    The rank is all that is known of a key's order without a comparator: its column, then its null category.
    """
    state, start, column, category, compressible = walk.state, btree.values_start(page, at), 0, 0, 0
    is_null = load_u16(page, at + btree.T_INFO) & btree.INDEX_NULL_MASK != 0
    if start >= end or end & 1:
        return _BAD_KEY
    if len(walk.layout) > 1:
        start, column = start + gin.COLUMN_NUMBER_BYTES, load_u16(page, start) - 1
    if start >= end or not 0 <= column < len(walk.layout):
        return _BAD_KEY
    if is_null:
        category = load_u8(page, start)
        if not 0 < category <= gin.LAST_NULL_CATEGORY:
            return _BAD_KEY
    elif not tuple_values.locate_values(
        page, start, end, NO_BITMAP, walk.layout[column : column + 1], walk.value
    ):
        return _BAD_KEY
    elif walk.layout[column, LENGTH] == VARLENA:
        start = item_position(walk.value[0])
        if tuple_values.is_pointer(page, start):
            return _BAD_KEY
        if tuple_values.is_compressed(page, start):
            state[HAS_LZ4] |= load_u32(page, start + VARLENA_HEADER_BYTES) >> SIZE_BITS == LZ4
        elif walk.layout[column, ROLE]:
            compressible = item_length(walk.value[0])
    copy_bytes(walk.data, state[KEY_BYTES], page, at, end - at)
    walk.keys[state[KEYS]], walk.ends[state[KEYS]] = item(state[KEY_BYTES], end - at), state[TIDS]
    walk.compressible_bytes[state[KEYS]] = compressible
    state[KEYS] += 1
    state[KEY_BYTES] += aligned(end - at)
    state[LONGEST_KEY] = max(state[LONGEST_KEY], end - at)
    return column * (gin.LAST_NULL_CATEGORY + 1) + category
