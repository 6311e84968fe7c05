"""Puts keys with their new TIDs on the pages of a new GIN index. Keys without a TID are left out."""

from typing import NamedTuple

from pagelab.geometry import LINE_POINTER_BYTES
from pagelab.storage.format import gin
from pagelab.storage.format.gin import NO_PAGE, SEGMENT_HEADER_BYTES
from pagelab.storage.format.items import item, item_length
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
    start_page,
)
from pagelab.storage.format.tid import OFFSET_BITS, store_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, fill_bytes, store_u16
from pagelab.storage.rewrite.gin.new_file import NewFile, is_full, new_block, put_page
from pagelab.storage.rewrite.gin.new_tree import (
    HEIGHT,
    NewTree,
    add_entry,
    add_level,
    close_leaf,
    finish_tree,
    has_room,
)

# The fields of the writer's state. NEXT_KEY and NEXT_TID say how far it has come in the batch.
MOST_ENTRY_BYTES, NEXT_KEY, NEXT_TID, KEYS_WRITTEN = range(4)
# TAIL is the pending list's open page. Its last row has the TID `_ROW`, and starts at `_ROW_OFFSET`.
HEAD, TAIL, PENDING_PAGES, PENDING_ROWS, TAIL_ROWS, _ROW, _ROW_OFFSET = range(4, 11)
STATE_LENGTH = 11

_TOO_MANY = -1


class Batch(NamedTuple):
    data: Bytes
    keys: Integers  # Items in `data`.
    ends: Integers  # For each key, where its TIDs end.
    packed_tids: Integers
    goes_on: bool  # The next batch has more TIDs of the last key.


@kernel
def add_keys(
    state: Integers, batch: Batch, file: NewFile, entry_tree: NewTree, posting_tree: NewTree, scratch: Bytes
) -> bool:
    """Add keys to the entry tree, until the file's window is full or the batch is done. Tell if it is done.

    If the last key goes on and may still fit a posting list, its TIDs from NEXT_TID on are not taken.
    """
    while state[NEXT_KEY] < len(batch.keys):
        if is_full(file):
            return False
        key, start, end = batch.keys[state[NEXT_KEY]], state[NEXT_TID], batch.ends[state[NEXT_KEY]]
        goes_on = batch.goes_on and state[NEXT_KEY] + 1 == len(batch.keys)
        room, list_bytes, tid_field = state[MOST_ENTRY_BYTES] - item_length(key), 0, 0
        if posting_tree.state[HEIGHT]:
            if start < end:
                state[NEXT_TID] = _fill_posting_leaf(file, posting_tree, batch.packed_tids, start, end)
                continue
            if goes_on:
                break
            tid_field = finish_tree(file, posting_tree) << OFFSET_BITS | gin.POSTING_TREE
            posting_tree.state[HEIGHT] = 0
        elif start < end and room >= 0:
            list_bytes = _encode_list(scratch, room, batch.packed_tids, start, end)
            if list_bytes == _TOO_MANY:
                add_level(posting_tree)
                continue
            if goes_on:
                break
            tid_field = (item_length(key) | gin.COMPRESSED_LIST) << OFFSET_BITS | end - start
        if tid_field:
            length = aligned(item_length(key) + list_bytes)
            if not has_room(entry_tree, 0, length):
                close_leaf(file, entry_tree)
            at = add_entry(entry_tree.pages[0], batch.data, key, length, tid_field)
            copy_bytes(entry_tree.pages[0], at + item_length(key), scratch, 0, list_bytes)
            state[KEYS_WRITTEN] += 1
        state[NEXT_KEY], state[NEXT_TID] = state[NEXT_KEY] + 1, end
    return True


@inline
def _encode_list(scratch: Bytes, room: int, packed_tids: Integers, start: int, end: int) -> int:
    """Encode TIDs as the one segment of a posting list. Return its length, or _TOO_MANY."""
    if SEGMENT_HEADER_BYTES + end - start - 1 > room:
        return _TOO_MANY
    following, length = gin.encode_segment(scratch, 0, room, packed_tids, start, end)
    return length if following == end else _TOO_MANY


@inline
def _fill_posting_leaf(file: NewFile, tree: NewTree, packed_tids: Integers, start: int, end: int) -> int:
    """Add at least one TID to a posting tree, and more until a leaf is full. Return the next one's index."""
    if not has_room(tree, 0, SEGMENT_HEADER_BYTES):
        close_leaf(file, tree)
    leaf = tree.pages[0]
    at, upper = page_lower(leaf), page_upper(leaf)
    while start < end and at + SEGMENT_HEADER_BYTES <= upper:
        limit = min(at + gin.LONGEST_SEGMENT_BYTES, upper)
        start, at = gin.encode_segment(leaf, at, limit, packed_tids, start, end)
    store_u16(leaf, PD_LOWER, at)
    store_tid(leaf, gin.RIGHT_BOUND, gin.unpack(packed_tids[start - 1]))
    return start


@kernel
def add_pending(state: Integers, batch: Batch, file: NewFile, tail: Bytes, scratch: Bytes) -> bool:
    """Add entries to the pending list, until the window is full or the batch is done. Tell if it is done."""
    while state[NEXT_KEY] < len(batch.keys):
        if is_full(file):
            return False
        key, start, end = batch.keys[state[NEXT_KEY]], state[NEXT_TID], batch.ends[state[NEXT_KEY]]
        length = aligned(item_length(key))
        if start < end and length <= state[MOST_ENTRY_BYTES]:
            if state[HEAD] == NO_PAGE:
                state[HEAD] = state[TAIL] = new_block(file)
                state[PENDING_PAGES] = 1
                start_page(tail, gin.SPECIAL_BYTES)
            tid = gin.unpack(batch.packed_tids[start])
            if tid != state[_ROW]:
                state[_ROW], state[_ROW_OFFSET] = tid, line_pointer_count(tail) + 1
                state[PENDING_ROWS] += 1
                state[TAIL_ROWS] += 1
            if page_upper(tail) - page_lower(tail) < length + LINE_POINTER_BYTES:
                _close_tail(state, file, tail, scratch)
                continue
            add_entry(tail, batch.data, key, length, tid)
        state[NEXT_KEY], state[NEXT_TID] = state[NEXT_KEY] + 1, end
    return True


@inline
def _close_tail(state: Integers, file: NewFile, tail: Bytes, closed: Bytes) -> None:
    """Open a new page for the unfinished last row.

    A page either ends with a whole row and has the full-row flag, or holds only a part of one row.
    So if the row shares its page, the entries that it has there move to the new page.
    """
    copy_bytes(closed, 0, tail, 0, len(tail))
    start_page(tail, gin.SPECIAL_BYTES)
    flags, rows = gin.GIN_LIST, state[TAIL_ROWS] - 1
    if rows:
        flags |= gin.GIN_LIST_FULLROW
        moved = line_pointer_count(closed) + 1 - state[_ROW_OFFSET]
        for offset in range(state[_ROW_OFFSET], state[_ROW_OFFSET] + moved):
            pointer = line_pointer(closed, offset)
            add_entry(tail, closed, item(lp_off(pointer), lp_len(pointer)), lp_len(pointer), state[_ROW])
        lower = page_lower(closed) - moved * LINE_POINTER_BYTES
        upper = lp_off(line_pointer(closed, state[_ROW_OFFSET] - 1))
        fill_bytes(closed, lower, upper - lower, 0)
        store_u16(closed, PD_LOWER, lower)
        store_u16(closed, PD_UPPER, upper)
    block, state[TAIL] = state[TAIL], new_block(file)
    put_page(file, block, closed, state[TAIL], rows, flags)
    state[TAIL_ROWS], state[_ROW_OFFSET] = 1, 1
    state[PENDING_PAGES] += 1
