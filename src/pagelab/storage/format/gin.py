"""The layout of GIN's pages, entries and posting lists.

An index is a tree of keys, the *entry tree*. Each key has its TIDs in a posting list or in a posting tree.
Rows that have not been merged into these yet are in the pending list, with one entry for each key.

Posting lists count in *packed* TIDs, `block << 11 | offset`. A list is made of segments: one plain TID, and
then the distance to each next one, seven bits a byte.
"""

import struct

from pagelab.geometry import INDEX_ENTRY_CAP_BYTES, LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, INDEX_SIZE_MASK, T_INFO
from pagelab.storage.format.page import (
    ALIGNMENT,
    aligned,
    item_fits,
    lp_len,
    lp_off,
    page_special,
    page_upper,
)
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK, TID_BYTES, load_tid, tid_word
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import (
    Bytes,
    Integers,
    choose,
    leading_zeros,
    load_i64,
    load_u8,
    load_u16,
    load_u32,
    store_u64,
)

SPECIAL_BYTES = 8
RIGHTLINK, MAXOFF, FLAGS = 0, 4, 6  # These are offsets in the special area.
GIN_DATA, GIN_LEAF, GIN_DELETED, GIN_META, GIN_LIST = 0x1, 0x2, 0x4, 0x8, 0x10
GIN_LIST_FULLROW = 0x20  # The last row on this page of the pending list ends here.
GIN_INCOMPLETE_SPLIT, GIN_COMPRESSED = 0x40, 0x80
NO_PAGE = 0xFFFFFFFF
META_BLOCK, ROOT_BLOCK = 0, 1
MOST_LEVELS = 40  # With two children a page, block numbers run out before that.

# The pending list's head, tail, free bytes on the tail, pages and rows; the planner's counts of all pages,
# entry pages, data pages and keys; and the version.
META = struct.Struct("<4Iq3I4xqi4x")
VERSION = 2
FIRST_VERSION_WITH_NULLS = 1

# On a leaf, an entry's TID field holds the position of its posting list and the number of TIDs in it.
POSTING_TREE = 0xFFFF  # With this number, the field holds the root of a posting tree.
COMPRESSED_LIST = 1 << 31  # This bit is added to the position. Before PostgreSQL 9.4, lists were arrays.
COLUMN_NUMBER_BYTES = 2  # With several columns, each key starts with the number of its column.
LAST_NULL_CATEGORY = 3  # The categories are 1 for a null key, 2 for a value without keys, 3 for a null value.

# A page of a posting tree has its highest TID and then its content, without line pointers.
RIGHT_BOUND, DATA_START = PAGE_HEADER_BYTES, PAGE_HEADER_BYTES + 8
POSTING_ITEM_BYTES, POSTING_ITEM_BOUND = 10, 4  # An inner page holds children's blocks and right bounds.
SEGMENT_HEADER_BYTES = 8  # The first TID, and the number of bytes of distances.
LONGEST_SEGMENT_BYTES = 384  # On a page of a posting tree, the server splits any longer segment.

PACKED_OFFSET_BITS = 11
PACKED_OFFSET_MASK = (1 << PACKED_OFFSET_BITS) - 1
_PACKED_LIMIT = 1 << 32 + PACKED_OFFSET_BITS
_GOES_ON = 0x80  # This bit is set in each byte of a distance but the last.
_EACH_GOES_ON = 0x0080808080808080
BAD_LIST = -1


def most_entry_bytes(block_size: int) -> int:
    """Return the limit for an entry with its posting list: a third of a page."""
    room = block_size - aligned(PAGE_HEADER_BYTES + 3 * LINE_POINTER_BYTES) - SPECIAL_BYTES
    return min(room // 3, INDEX_ENTRY_CAP_BYTES) & -ALIGNMENT


@inline
def page_flags(page: Bytes) -> int:
    return load_u16(page, len(page) - SPECIAL_BYTES + FLAGS)


@inline
def right_link(page: Bytes) -> int:
    return load_u32(page, len(page) - SPECIAL_BYTES + RIGHTLINK)


@inline
def item_count(page: Bytes) -> int:
    """Return the number of items on a page of a posting tree, unless it is a compressed leaf."""
    return load_u16(page, len(page) - SPECIAL_BYTES + MAXOFF)


@inline
def is_sound_entry(page: Bytes, pointer: int) -> bool:
    """Tell whether a line pointer leads to an entry that lies within the page and has the same length."""
    return item_fits(pointer, ENTRY_HEADER_BYTES, page_upper(page), page_special(page)) and load_u16(
        page, lp_off(pointer) + T_INFO
    ) & INDEX_SIZE_MASK == lp_len(pointer)


@inline
def leaf_key_length(page: Bytes, pointer: int) -> int:
    """Return the length that an entry on a leaf of the entry tree has without its posting list."""
    field = load_tid(page, lp_off(pointer))
    return lp_len(pointer) if field & OFFSET_MASK == POSTING_TREE else field >> OFFSET_BITS & ~COMPRESSED_LIST


@inline
def pack(tid: int) -> int:
    return tid >> OFFSET_BITS << PACKED_OFFSET_BITS | tid & PACKED_OFFSET_MASK


@inline
def unpack(packed: int) -> int:
    return packed >> PACKED_OFFSET_BITS << OFFSET_BITS | packed & PACKED_OFFSET_MASK


@inline
def is_possible_tid(tid: int) -> bool:
    return 0 < tid & OFFSET_MASK <= PACKED_OFFSET_MASK


@inline
def segment_end(page: Bytes, at: int) -> int:
    """Return where the next segment would start. Segments start at even positions."""
    return at + SEGMENT_HEADER_BYTES + (load_u16(page, at + TID_BYTES) + 1 & -2)


@inline
def decode_segment(page: Bytes, at: int, limit: int, packed_tids: Integers, count: int) -> int:
    """Append the rising TIDs of a segment that must end by `limit`. Return the new count, or BAD_LIST.

    `packed_tids` must have room for one TID for each byte. The lengths of the distances cannot be predicted,
    so the loop has no branch: it stores each partial sum, and moves on when a distance is complete.
    """
    start = at + SEGMENT_HEADER_BYTES
    if start > limit or segment_end(page, at) > limit or not is_possible_tid(load_tid(page, at)):
        return BAD_LIST
    packed, scale, scales, has_zero = pack(load_tid(page, at)), 1, 0, False
    store_u64(packed_tids, 8 * count, packed)
    count += 1
    for position in range(start, start + load_u16(page, at + TID_BYTES)):
        byte = load_u8(page, position)
        packed += (byte & ~_GOES_ON) * scale
        store_u64(packed_tids, 8 * count, packed)
        count += byte < _GOES_ON
        scale = choose(byte < _GOES_ON, 1, scale << 7)
        scales |= scale
        has_zero |= byte == 0
    is_sound = scale == 1 and not has_zero and scales < _PACKED_LIMIT and packed < _PACKED_LIMIT
    return count if is_sound else BAD_LIST


@inline
def encode_segment(
    page: Bytes, at: int, limit: int, packed_tids: Integers, first: int, end: int
) -> tuple[int, int]:
    """Write the TIDs from index `first` on as one segment, as many as fit before the even position `limit`.

    Return the index of the next TID and the segment's end. The first TID must fit. Up to seven bytes after
    the segment are set to zero.
    """
    start = position = at + SEGMENT_HEADER_BYTES
    index, before = first + 1, load_i64(packed_tids, 8 * first)
    while index < end:
        packed = load_i64(packed_tids, 8 * index)
        spread = _seven_bits_a_byte(packed - before)
        last_byte_shift = 63 - leading_zeros(spread | 1) & -8
        if position + (last_byte_shift >> 3) >= limit:
            break
        store_u64(page, position, spread | _EACH_GOES_ON & (1 << last_byte_shift) - 1)
        index, before, position = index + 1, packed, position + (last_byte_shift >> 3) + 1
    header = tid_word(unpack(load_i64(packed_tids, 8 * first))) | position - start << 8 * TID_BYTES
    store_u64(page, at, header)
    return index, position + 1 & -2


@inline
def _seven_bits_a_byte(number: int) -> int:
    """Spread a number of up to 56 bits, by halving its groups of bits three times."""
    number = number & 0x000000000FFFFFFF | (number & 0x00FFFFFFF0000000) << 4
    number = number & 0x00003FFF00003FFF | (number & 0x0FFFC0000FFFC000) << 2
    return number & 0x007F007F007F007F | (number & 0x3F803F803F803F80) << 1
