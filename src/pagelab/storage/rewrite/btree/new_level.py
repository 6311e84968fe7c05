"""Fills one level of a B-tree from left to right, as full as CREATE INDEX would.

One entry is always held back. It gathers the addresses of equal keys, and is placed only once the key after
it is known, so that a page never lacks the room for its high key. Each page that closes hands a pivot to the
level above, with the block of the page that opens.
"""

from typing import NamedTuple

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.format.btree import (
    BT_IS_POSTING,
    BTP_LEAF,
    BTP_ROOT,
    BTPO_FLAGS,
    BTPO_LEVEL,
    BTPO_NEXT,
    BTPO_PREV,
    CONTENT_FLAGS,
    ENTRY_HEADER_BYTES,
    HIGH_KEY,
    INDEX_ALT_TID_MASK,
    NO_PAGE,
    PIVOT_TID_BYTES,
    SPECIAL_BYTES,
    T_INFO,
    T_OFFSET,
)
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.page import (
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
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import (
    Bytes,
    Integers,
    copy_bytes,
    fill_bytes,
    load_i64,
    load_u16,
    load_u32,
    store_u16,
    store_u32,
    store_u64,
)
from pagelab.storage.rewrite.btree.pivots import UNREADABLE, write_pivot
from pagelab.storage.rewrite.tid_map import GONE

# A level's state. The last two describe its output since that was last taken.
LEVEL, FREE_TARGET, POSTING_CAP, BLOCK, NEXT_FREE_BLOCK, HELD_KEY, HELD_TIDS, CLOSED, PIVOT_END = range(9)
STATE_LENGTH = 9

_NO_KEY_FOLLOWS = 0
_FEW_WORDS = 3


class Level(NamedTuple):
    state: Integers
    page: Bytes
    held: Bytes  # The key, then its addresses.
    layout: Integers  # Of the key columns.
    values: Integers  # Room for those of two keys.
    # The output, with a row for each closed page.
    pages: Bytes
    blocks: Integers
    pivots: Bytes
    pivot_keys: Integers
    pivot_links: Integers


@kernel
def add_entries(level: Level, data: Bytes, keys: Integers, tids: Integers) -> int:
    """Returns how many it took before the output was full, or UNREADABLE."""
    state, held = level.state, level.held
    kept_flags = CONTENT_FLAGS | (INDEX_ALT_TID_MASK if state[LEVEL] else 0)
    for index in range(len(keys)):
        if tids[index] == GONE:
            continue
        at, length = item_position(keys[index]), item_length(keys[index])
        if _joins_held(state, held, data, at, length):
            store_u64(held, length + state[HELD_TIDS] * TID_BYTES, tid_word(tids[index]))
            state[HELD_TIDS] += 1
            continue
        if state[CLOSED] == len(level.blocks):
            return index
        if state[HELD_TIDS] and not _place_held(level, length):
            return UNREADABLE
        _copy_words(held, 0, data, at, length)
        info = load_u16(data, at + T_INFO) & kept_flags | length
        store_u64(held, 0, tid_word(tids[index]) | info << 8 * T_INFO)
        state[HELD_KEY], state[HELD_TIDS] = length, 1
    return len(keys)


@kernel
def end_level(level: Level) -> bool:
    """Complete the rightmost page, which stays in `level.page`. The output must have room for one more."""
    if not _place_held(level, _NO_KEY_FOLLOWS):
        return False
    page, special = level.page, len(level.page) - SPECIAL_BYTES
    lower = page_lower(page) - LINE_POINTER_BYTES  # It has no high key.
    copy_bytes(
        page, PAGE_HEADER_BYTES, page, PAGE_HEADER_BYTES + LINE_POINTER_BYTES, lower - PAGE_HEADER_BYTES
    )
    store_u32(page, lower, 0)
    store_u16(page, PD_LOWER, lower)
    if load_u32(page, special + BTPO_PREV) == NO_PAGE:
        store_u16(page, special + BTPO_FLAGS, load_u16(page, special + BTPO_FLAGS) | BTP_ROOT)
    return True


@kernel
def open_page(page: Bytes, level: int, left_sibling: int) -> None:
    special = len(page) - SPECIAL_BYTES
    start_page(page, SPECIAL_BYTES)
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + LINE_POINTER_BYTES)  # For the high key.
    store_u32(page, special + BTPO_PREV, left_sibling)
    store_u32(page, special + BTPO_LEVEL, level)
    store_u16(page, special + BTPO_FLAGS, 0 if level else BTP_LEAF)


@inline
def _copy_words(target: Bytes, target_at: int, source: Bytes, at: int, length: int) -> None:
    """Most keys are a few words, where a call to memmove costs more than the copy."""
    if length > 8 * _FEW_WORDS:
        copy_bytes(target, target_at, source, at, length)
        return
    for word in range(_FEW_WORDS):
        within = min(8 * word, length - 8)  # The last word again, to need no branch on the length.
        store_u64(target, target_at + within, load_i64(source, at + within))


@inline
def _joins_held(state: Integers, held: Bytes, data: Bytes, at: int, length: int) -> bool:
    if length != state[HELD_KEY] or aligned(length + (state[HELD_TIDS] + 1) * TID_BYTES) > state[POSTING_CAP]:
        return False
    for word in range(ENTRY_HEADER_BYTES, length, 8):
        if load_i64(held, word) != load_i64(data, at + word):
            return False
    return (load_u16(held, T_INFO) ^ load_u16(data, at + T_INFO)) & CONTENT_FLAGS == 0


@inline
def _place_held(level: Level, next_key_length: int) -> bool:
    state, page, held = level.state, level.page, level.held
    key_length, addresses, is_leaf = state[HELD_KEY], state[HELD_TIDS], state[LEVEL] == 0
    length = key_length if addresses == 1 else aligned(key_length + addresses * TID_BYTES)
    free = page_upper(page) - page_lower(page) - LINE_POINTER_BYTES - length
    is_full = free < 0
    if next_key_length != _NO_KEY_FOLLOWS:
        high_key_length = max(next_key_length, key_length + PIVOT_TID_BYTES if is_leaf else 0)
        is_full = (
            free < high_key_length or free - LINE_POINTER_BYTES + length - key_length < state[FREE_TARGET]
        )
    if is_full and line_pointer_count(page) > HIGH_KEY and not _close_page(level):
        return False
    if addresses > 1:
        store_tid(held, key_length, load_tid(held, 0))
        fill_bytes(held, key_length + addresses * TID_BYTES, length - key_length - addresses * TID_BYTES, 0)
        store_tid(held, 0, key_length << OFFSET_BITS | BT_IS_POSTING | addresses)
        store_u16(held, T_INFO, load_u16(held, T_INFO) & CONTENT_FLAGS | INDEX_ALT_TID_MASK | length)
    elif not is_leaf and line_pointer_count(page) == HIGH_KEY:
        length = ENTRY_HEADER_BYTES  # The first child has no lower bound: a pivot of no columns.
        store_u16(held, T_OFFSET, 0)
        store_u16(held, T_INFO, INDEX_ALT_TID_MASK | length)
    _put_item(page, line_pointer_count(page) + 1, held, length)
    store_u16(page, PD_LOWER, page_lower(page) + LINE_POINTER_BYTES)
    return True


@inline
def _put_item(page: Bytes, offset: int, source: Bytes, length: int) -> None:
    upper = page_upper(page) - length
    _copy_words(page, upper, source, 0, length)
    set_line_pointer(page, offset, upper, length)
    store_u16(page, PD_UPPER, upper)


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
        copy_bytes(pivot, 0, level.held, 0, length)
    _put_item(page, HIGH_KEY, pivot, length)
    closed, sibling = state[CLOSED], state[NEXT_FREE_BLOCK]
    store_u32(page, len(page) - SPECIAL_BYTES + BTPO_NEXT, sibling)
    copy_bytes(level.pages[closed], 0, page, 0, len(page))
    level.blocks[closed] = state[BLOCK]
    level.pivot_keys[closed] = item(state[PIVOT_END], length)
    level.pivot_links[closed] = sibling << OFFSET_BITS | load_tid(pivot, 0) & OFFSET_MASK
    open_page(page, state[LEVEL], state[BLOCK])
    state[BLOCK], state[NEXT_FREE_BLOCK] = sibling, sibling + 1
    state[CLOSED], state[PIVOT_END] = closed + 1, state[PIVOT_END] + length
    return True
