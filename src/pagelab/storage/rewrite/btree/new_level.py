"""Fills one level of a B-tree from left to right, as full as CREATE INDEX would.

One entry is always held back. It gathers the TIDs of equal keys, and is placed only once the key after
it is known, so that a page never lacks the room for its high key. Each page that closes hands a pivot to the
level above, with the block of the page that opens.
"""

from typing import NamedTuple

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.format import btree
from pagelab.storage.format.btree import CONTENT_FLAGS, ENTRY_HEADER_BYTES, HIGH_KEY, NO_PAGE, PIVOT_TID_BYTES
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.page import (
    ALIGNMENT,
    PD_LOWER,
    PD_UPPER,
    aligned,
    line_pointer,
    line_pointer_count,
    lp_len,
    lp_off,
    page_lower,
    page_upper,
    set_line_pointer,
    start_page,
)
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK, TID_BYTES, load_tid, store_tid, tid_word
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.btree.pivots import UNREADABLE, write_pivot
from pagelab.storage.rewrite.tid_map import GONE

# The fields of a level's state. The last two describe the output that the caller has not taken yet.
LEVEL, FREE_TARGET, POSTING_CAP, BLOCK, NEXT_FREE_BLOCK, HELD_KEY, HELD_TIDS, CLOSED, PIVOT_END = range(9)
STATE_LENGTH = 9

_NO_KEY_FOLLOWS = 0
_FEW_WORDS = 3
_INNER_FILLFACTOR = 70
_POSTING_SHARE = 10  # A posting list takes at most a tenth of a page.


class Level(NamedTuple):
    state: Integers
    page: Bytes
    held: Bytes  # The entry that is held back: its key, then its TIDs.
    layout: Integers  # The layout of the key columns.
    values: Integers  # Scratch space for the values of two keys.
    # The output, with a row for each closed page.
    pages: Bytes
    blocks: Integers
    pivots: Bytes
    pivot_keys: Integers
    pivot_links: Integers


@kernel
def start_level(
    state: Integers, page: Bytes, height: int, block: int, leaf_fillfactor: int, merges: bool
) -> None:
    """Set a level's state, and open its first page, which is to go in `block`."""
    raw.fill_bytes(state, 0, 8 * STATE_LENGTH, 0)
    state[LEVEL], state[BLOCK], state[NEXT_FREE_BLOCK] = height, block, block + 1
    state[FREE_TARGET] = len(page) * (100 - (_INNER_FILLFACTOR if height else leaf_fillfactor)) // 100
    if merges and not height:
        state[POSTING_CAP] = (len(page) // _POSTING_SHARE & -ALIGNMENT) - LINE_POINTER_BYTES
    _open_page(page, height, NO_PAGE)


@kernel
def add_entries(level: Level, data: Bytes, keys: Integers, tids: Integers) -> int:
    """Add entries until the output is full. Return how many were added, or UNREADABLE."""
    state, held = level.state, level.held
    kept_flags = CONTENT_FLAGS | (btree.INDEX_ALT_TID_MASK if state[LEVEL] else 0)
    for index in range(len(keys)):
        if tids[index] == GONE:
            continue
        at, length = item_position(keys[index]), item_length(keys[index])
        if _joins_held(state, held, data, at, length):
            raw.store_u64(held, length + state[HELD_TIDS] * TID_BYTES, tid_word(tids[index]))
            state[HELD_TIDS] += 1
            continue
        if state[CLOSED] == len(level.blocks):
            return index
        if state[HELD_TIDS] and not _place_held(level, length):
            return UNREADABLE
        _copy_words(held, 0, data, at, length)
        info = raw.load_u16(data, at + btree.T_INFO) & kept_flags | length
        raw.store_u64(held, 0, tid_word(tids[index]) | info << 8 * btree.T_INFO)
        state[HELD_KEY], state[HELD_TIDS] = length, 1
    return len(keys)


@kernel
def end_level(level: Level) -> bool:
    """Complete the rightmost page, which stays in `level.page`. The output must have room for one more."""
    if not _place_held(level, _NO_KEY_FOLLOWS):
        return False
    page, special = level.page, len(level.page) - btree.SPECIAL_BYTES
    lower = page_lower(page) - LINE_POINTER_BYTES  # The rightmost page has no high key.
    raw.copy_bytes(
        page, PAGE_HEADER_BYTES, page, PAGE_HEADER_BYTES + LINE_POINTER_BYTES, lower - PAGE_HEADER_BYTES
    )
    raw.store_u32(page, lower, 0)
    raw.store_u16(page, PD_LOWER, lower)
    if raw.load_u32(page, special + btree.BTPO_PREV) == NO_PAGE:
        raw.store_u16(
            page, special + btree.BTPO_FLAGS, raw.load_u16(page, special + btree.BTPO_FLAGS) | btree.BTP_ROOT
        )
    return True


@inline
def _open_page(page: Bytes, level: int, left_sibling: int) -> None:
    special = len(page) - btree.SPECIAL_BYTES
    start_page(page, btree.SPECIAL_BYTES)
    # The first line pointer is kept for the high key.
    raw.store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + LINE_POINTER_BYTES)
    raw.store_u32(page, special + btree.BTPO_PREV, left_sibling)
    raw.store_u32(page, special + btree.BTPO_LEVEL, level)
    raw.store_u16(page, special + btree.BTPO_FLAGS, 0 if level else btree.BTP_LEAF)


@inline
def _copy_words(target: Bytes, target_at: int, source: Bytes, at: int, length: int) -> None:
    """Copy a key. Most keys are a few words long, and a call to memmove would cost more than the copy."""
    if length > 8 * _FEW_WORDS:
        raw.copy_bytes(target, target_at, source, at, length)
        return
    for word in range(_FEW_WORDS):
        within = min(8 * word, length - 8)  # Repeating the last word avoids a branch on the length.
        raw.store_u64(target, target_at + within, raw.load_i64(source, at + within))


@inline
def _joins_held(state: Integers, held: Bytes, data: Bytes, at: int, length: int) -> bool:
    """Tell whether an entry has the held key and still fits its posting list."""
    if length != state[HELD_KEY] or aligned(length + (state[HELD_TIDS] + 1) * TID_BYTES) > state[POSTING_CAP]:
        return False
    for word in range(ENTRY_HEADER_BYTES, length, 8):
        if raw.load_i64(held, word) != raw.load_i64(data, at + word):
            return False
    return (raw.load_u16(held, btree.T_INFO) ^ raw.load_u16(data, at + btree.T_INFO)) & CONTENT_FLAGS == 0


@inline
def _place_held(level: Level, next_key_length: int) -> bool:
    """Put the held entry on the page, first closing the page if it is full. Return False on damage."""
    state, page, held = level.state, level.page, level.held
    key_length, tid_count, is_leaf = state[HELD_KEY], state[HELD_TIDS], state[LEVEL] == 0
    length = key_length if tid_count == 1 else aligned(key_length + tid_count * TID_BYTES)
    free = page_upper(page) - page_lower(page) - LINE_POINTER_BYTES - length
    is_full = free < 0
    if next_key_length != _NO_KEY_FOLLOWS:
        high_key_length = max(next_key_length, key_length + PIVOT_TID_BYTES if is_leaf else 0)
        is_full = (
            free < high_key_length or free - LINE_POINTER_BYTES + length - key_length < state[FREE_TARGET]
        )
    if is_full and line_pointer_count(page) > HIGH_KEY and not _close_page(level):
        return False
    if tid_count > 1:
        store_tid(held, key_length, load_tid(held, 0))
        raw.fill_bytes(
            held, key_length + tid_count * TID_BYTES, length - key_length - tid_count * TID_BYTES, 0
        )
        store_tid(held, 0, key_length << OFFSET_BITS | btree.BT_IS_POSTING | tid_count)
        raw.store_u16(
            held,
            btree.T_INFO,
            raw.load_u16(held, btree.T_INFO) & CONTENT_FLAGS | btree.INDEX_ALT_TID_MASK | length,
        )
    elif not is_leaf and line_pointer_count(page) == HIGH_KEY:
        length = ENTRY_HEADER_BYTES  # The first child has no lower bound: a pivot of no columns.
        raw.store_u16(held, btree.T_OFFSET, 0)
        raw.store_u16(held, btree.T_INFO, btree.INDEX_ALT_TID_MASK | length)
    _put_item(page, line_pointer_count(page) + 1, held, length)
    raw.store_u16(page, PD_LOWER, page_lower(page) + LINE_POINTER_BYTES)
    return True


@inline
def _put_item(page: Bytes, offset: int, source: Bytes, length: int) -> None:
    upper = page_upper(page) - length
    _copy_words(page, upper, source, 0, length)
    set_line_pointer(page, offset, upper, length)
    raw.store_u16(page, PD_UPPER, upper)


@kernel
def _close_page(level: Level) -> bool:
    state, page, pivot = level.state, level.page, level.pivots[level.state[PIVOT_END] :]
    length = state[HELD_KEY]
    if state[LEVEL] == 0:
        last = line_pointer(page, line_pointer_count(page))
        length = write_pivot(
            page, item(lp_off(last), lp_len(last)), level.held[:length], level.layout, level.values, pivot
        )
        if length == UNREADABLE:
            return False
    else:
        raw.copy_bytes(pivot, 0, level.held, 0, length)
    _put_item(page, HIGH_KEY, pivot, length)
    closed, sibling = state[CLOSED], state[NEXT_FREE_BLOCK]
    raw.store_u32(page, len(page) - btree.SPECIAL_BYTES + btree.BTPO_NEXT, sibling)
    raw.copy_bytes(level.pages[closed], 0, page, 0, len(page))
    level.blocks[closed] = state[BLOCK]
    level.pivot_keys[closed] = item(state[PIVOT_END], length)
    level.pivot_links[closed] = sibling << OFFSET_BITS | load_tid(pivot, 0) & OFFSET_MASK
    _open_page(page, state[LEVEL], state[BLOCK])
    state[BLOCK], state[NEXT_FREE_BLOCK] = sibling, sibling + 1
    state[CLOSED], state[PIVOT_END] = closed + 1, state[PIVOT_END] + length
    return True
