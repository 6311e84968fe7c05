"""A leaf is the content of a slot at the lowest level: the offsets of one block, in one of three forms.

    low bits  form
    x1        a bitmap of offsets 1 to 63, in the slot. No row has offset 0, which frees that bit
    10        up to four offsets of any size, ascending, in the slot
    00        the position and length of a bitmap just long enough for the largest offset

Every function takes NOTHING as a block without offsets.
"""

from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, Integers, load_i64, popcount, store_u64, trailing_zeros
from pagelab.storage.tidstore.arena import NOTHING, WORD, allocate, release
from pagelab.storage.tidstore.tid_arrays import MAX_OFFSET

_SHORT_BITMAP = 1
_LIST = 2
_FORM_BITS = 2

_LIST_LENGTH = 4
_LANE_BITS = 15
_UNUSED_LANE = (1 << _LANE_BITS - 1) - 1  # It exceeds every offset, so it is never counted in a rank.
_LANE_ONES = sum(1 << _FORM_BITS + _LANE_BITS * index for index in range(_LIST_LENGTH))
_LANE_TOPS = _LANE_ONES << _LANE_BITS - 1

_POSITION_SHIFT = 16


@inline
def is_bitmap(leaf: int) -> bool:
    """Tell whether the leaf points to a bitmap. It is one test, as NOTHING and lists alternate at random."""
    return leaf & -leaf > _LIST


@inline
def _lane(leaf: int, index: int) -> int:
    return leaf >> _FORM_BITS + _LANE_BITS * index & _UNUSED_LANE


@inline
def _length_words(leaf: int) -> int:
    return (leaf & (1 << _POSITION_SHIFT) - 1) >> _FORM_BITS


@inline
def word_at(leaf: int, index: int) -> int:
    return (leaf >> _POSITION_SHIFT) + WORD * index


@inline
def _lanes_below(leaf: int, offset: int) -> int:
    """Return the top bit of each list lane below `offset`. Subtracting borrows that bit, and no more."""
    return ~((leaf | _LANE_TOPS) - offset * _LANE_ONES) & _LANE_TOPS


@inline
def has_offset(tree: Bytes, leaf: int, offset: int) -> bool:
    if not 0 < offset <= MAX_OFFSET:
        return False
    # Lookups come in random order, so masks and products replace branches that would be unpredictable.
    if leaf & _SHORT_BITMAP:
        return (offset < 64) & (leaf >> (offset & 63) & 1 != 0)
    if is_bitmap(leaf):
        in_reach = offset >> 6 < _length_words(leaf)
        return in_reach & (load_i64(tree, word_at(leaf, (offset >> 6) * in_reach)) >> (offset & 63) & 1 != 0)
    return _lanes_below(leaf, offset) != _lanes_below(leaf, offset + 1)


@inline
def count_below(tree: Bytes, leaf: int, offset: int) -> int:
    offset = min(max(offset, 0), MAX_OFFSET + 1)
    lower_bits = (1 << (offset & 63)) - 1
    if leaf & _SHORT_BITMAP:
        return popcount(leaf & ~_SHORT_BITMAP & (lower_bits if offset < 64 else -1))
    # As in has_offset, products with a boolean replace branches that would be unpredictable.
    if not is_bitmap(leaf):
        return popcount(_lanes_below(leaf, offset)) * (leaf != NOTHING)
    count = 0
    for index in range(_length_words(leaf)):
        wanted = -(index < offset >> 6) | lower_bits * (index == offset >> 6)
        count += popcount(load_i64(tree, word_at(leaf, index)) & wanted)
    return count


@inline
def expand(tree: Bytes, leaf: int, bitmap: Integers) -> int:
    """Set the leaf's offsets in a zeroed bitmap. Return how many of its words may now be in use."""
    if leaf & _SHORT_BITMAP:
        bitmap[0] = leaf & ~_SHORT_BITMAP
        return 1
    words = 0
    if leaf & _LIST:
        for index in range(_LIST_LENGTH):
            offset = _lane(leaf, index)
            if offset != _UNUSED_LANE:
                bitmap[offset >> 6] |= 1 << (offset & 63)
                words = (offset >> 6) + 1
        return words
    for index in range(_length_words(leaf)):
        bitmap[index] = load_i64(tree, word_at(leaf, index))
    return _length_words(leaf)


@inline
def _as_list(bitmap: Integers, words: int) -> int:
    leaf, shift = _LIST, _FORM_BITS
    for index in range(words):
        word = int(bitmap[index])
        while word:
            leaf |= 64 * index + trailing_zeros(word) << shift
            shift += _LANE_BITS
            word &= word - 1
    return leaf | -1 << shift


@inline
def condense(tree: Bytes, bitmap: Integers, words: int, count: int, old: int) -> int:
    """Return the smallest leaf for `count` offsets to replace `old`, or NOTHING if there is no room."""
    while bitmap[words - 1] == 0:
        words -= 1
    if words == 1:
        return int(bitmap[0]) | _SHORT_BITMAP
    if count <= _LIST_LENGTH:
        return _as_list(bitmap, words)
    old_words = _length_words(old) if is_bitmap(old) else 0
    at = NOTHING if words == old_words else allocate(tree, words, WORD * words)
    if at != NOTHING:
        leaf = at << _POSITION_SHIFT | words << _FORM_BITS
    elif words <= old_words:  # Keep the old bitmap, so that removing works even in a full store.
        leaf = old
    else:
        return NOTHING
    for index in range(_length_words(leaf)):
        store_u64(tree, word_at(leaf, index), bitmap[index])
    return leaf


@inline
def release_leaf(tree: Bytes, leaf: int) -> None:
    if is_bitmap(leaf):
        release(tree, _length_words(leaf), word_at(leaf, 0))
