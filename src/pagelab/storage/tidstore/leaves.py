"""A leaf is the content of a slot at the lowest level: the offsets of one block, in one of three forms.

    low bits  form
    x1        a bitmap of offsets 1 to 63, in the slot. No row has offset 0, which frees that bit
    10        up to four offsets of any size, ascending, in the slot
    00        the position and length of a bitmap just long enough for the largest offset

NOTHING reads as a bitmap of no words, so a missing block needs no case of its own.
"""

from pagelab.storage.jit import inline
from pagelab.storage.raw import Bytes, load_i64, popcount, store_u64, trailing_zeros
from pagelab.storage.tidstore.addresses import MAX_OFFSET, Integers
from pagelab.storage.tidstore.arena import NOTHING, WORD, allocate, release

_SHORT_BITMAP = 1
_LIST = 2
_FORM_BITS = 2

_LIST_LENGTH = 4
_LANE_BITS = 15
_UNUSED_LANE = (1 << _LANE_BITS) - 1  # Above every offset, so it is never counted in a rank.

_POSITION_SHIFT = 16


@inline
def is_embedded(leaf: int) -> bool:
    return leaf & (_SHORT_BITMAP | _LIST) != 0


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
def has_offset(tree: Bytes, leaf: int, offset: int) -> bool:
    """Every form is tried and the right answer kept: that costs less than one mispredicted branch."""
    is_short = leaf & _SHORT_BITMAP != 0
    in_list = False
    for index in range(_LIST_LENGTH):
        in_list |= _lane(leaf, index) == offset
    in_list &= leaf & (_SHORT_BITMAP | _LIST) == _LIST
    in_reach = (not is_embedded(leaf)) & (offset >> 6 < _length_words(leaf))
    word = load_i64(tree, word_at(leaf, offset >> 6) * in_reach) * in_reach | leaf * (
        is_short & (offset < 64)
    )
    return (in_list | (word >> (offset & 63) & 1 != 0)) & (offset > 0) & (offset <= MAX_OFFSET)


@inline
def count_below(tree: Bytes, leaf: int, offset: int) -> int:
    offset = min(max(offset, 0), MAX_OFFSET + 1)
    lower_bits = (1 << (offset & 63)) - 1
    if leaf & _SHORT_BITMAP:
        return popcount(leaf & ~_SHORT_BITMAP & (lower_bits if offset < 64 else -1))
    count = 0
    if leaf & _LIST:
        for index in range(_LIST_LENGTH):
            count += _lane(leaf, index) < offset
        return count
    for index in range(_length_words(leaf)):
        wanted = -(index < offset >> 6) | lower_bits * (index == offset >> 6)
        count += popcount(load_i64(tree, word_at(leaf, index)) & wanted)
    return count


@inline
def expand(tree: Bytes, leaf: int, bitmap: Integers) -> int:
    """Set the leaf's offsets in a zeroed bitmap. Returns how many of its words may now be in use."""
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
    """The smallest leaf for `count` offsets, to take the place of `old`. NOTHING when there is no room."""
    while bitmap[words - 1] == 0:
        words -= 1
    if words == 1:
        return int(bitmap[0]) | _SHORT_BITMAP
    if count <= _LIST_LENGTH:
        return _as_list(bitmap, words)
    old_words = 0 if is_embedded(old) else _length_words(old)
    at = NOTHING if words == old_words else allocate(tree, words, WORD * words)
    if at != NOTHING:
        leaf = at << _POSITION_SHIFT | words << _FORM_BITS
    elif words <= old_words:  # Also when it should shrink but cannot: removing must work in a full store.
        leaf = old
    else:
        return NOTHING
    for index in range(_length_words(leaf)):
        store_u64(tree, word_at(leaf, index), bitmap[index])
    return leaf


@inline
def release_leaf(tree: Bytes, leaf: int) -> None:
    if leaf != NOTHING and not is_embedded(leaf):
        release(tree, _length_words(leaf), word_at(leaf, 0))
