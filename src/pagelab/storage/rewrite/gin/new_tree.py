"""Builds an entry tree or a posting tree bottom-up, with one open page on each level.

GIN's downlinks are upper bounds: each holds the last key or TID of its child. So nothing is compared.
"""

from typing import NamedTuple

import numpy as np

from pagelab.geometry import LINE_POINTER_BYTES
from pagelab.storage.format import gin
from pagelab.storage.format.btree import CONTENT_FLAGS, T_INFO
from pagelab.storage.format.gin import GIN_DATA, MOST_LEVELS, NO_PAGE, POSTING_ITEM_BYTES, RIGHT_BOUND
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
from pagelab.storage.format.tid import OFFSET_BITS, load_tid, store_tid, tid_word
from pagelab.storage.kernels.jit import inline, kernel, variable
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, load_u16, store_u16, store_u64
from pagelab.storage.rewrite.gin.new_file import NewFile, new_block, put_page

# The fields of a tree's state. PAGES counts the finished pages of all trees that were built with it.
_KIND, HEIGHT, PAGES = range(3)

_FREE_SHARE = 10  # A tenth of an entry page stays free, so that the first insert does not split it.


class NewTree(NamedTuple):
    state: Integers
    blocks: Integers  # The block of each level's open page. A level's first page has none until it is closed.
    pages: Bytes

    @classmethod
    def of(cls, kind: int, block_size: int) -> "NewTree":
        """`kind` is GIN_DATA for posting trees, and 0 for the entry tree."""
        pages = np.empty((MOST_LEVELS, block_size), np.uint8)
        return cls(np.array([kind, 0, 0]), np.empty(MOST_LEVELS, np.int64), pages)


@inline
def add_level(tree: NewTree) -> None:
    """Open the first page of a new top level. On a tree without levels, that is the first leaf."""
    _open_page(tree, tree.state[HEIGHT], NO_PAGE)
    tree.state[HEIGHT] += 1


@inline
def has_room(tree: NewTree, level: int, length: int) -> bool:
    """Tell whether a level's open page takes another item. An only page is filled whole, to save a level."""
    page = tree.pages[level]
    free = page_upper(page) - page_lower(page)
    if tree.state[_KIND] == GIN_DATA:
        return free >= length
    is_filled = tree.blocks[level] != NO_PAGE and free * _FREE_SHARE < len(page)
    return free >= length + LINE_POINTER_BYTES and not is_filled


@inline
def add_entry(page: Bytes, data: Bytes, key: int, length: int, tid_field: int) -> int:
    """Add an entry of `length` bytes that starts with a key, and return its position on the page."""
    at = page_upper(page) - length
    copy_bytes(page, at, data, item_position(key), item_length(key))
    info = load_u16(data, item_position(key) + T_INFO) & CONTENT_FLAGS | length
    store_u64(page, at, tid_word(tid_field) | info << 8 * T_INFO)
    set_line_pointer(page, line_pointer_count(page) + 1, at, length)
    store_u16(page, PD_LOWER, page_lower(page) + LINE_POINTER_BYTES)
    store_u16(page, PD_UPPER, at)
    return at


@kernel
def close_leaf(file: NewFile, tree: NewTree) -> None:
    """Finish the open leaf, and open its right sibling."""
    _make_room_above(file, tree, variable(0))
    _close_page(file, tree, variable(0), variable(False))


@kernel
def finish_tree(file: NewFile, tree: NewTree) -> int:
    """Finish the rightmost page of each level, and return the root's block."""
    state, level = tree.state, variable(0)
    while level + 1 < state[HEIGHT]:
        _make_room_above(file, tree, level)
        _close_page(file, tree, level, variable(True))
        level += 1
    root = new_block(file) if state[_KIND] == GIN_DATA else gin.ROOT_BLOCK
    _finish_page(file, tree, level, root, NO_PAGE)
    return root


@kernel
def _make_room_above(file: NewFile, tree: NewTree, level: int) -> None:
    """Close the pages above a level, from the top down, that have no room for the downlink they will get."""
    top = level
    while top + 1 < tree.state[HEIGHT] and not has_room(tree, top + 1, _downlink_length(tree, top)):
        top += 1
    for full in range(top, level, -1):
        _close_page(file, tree, full, variable(False))


@kernel
def _close_page(file: NewFile, tree: NewTree, level: int, is_rightmost: bool) -> None:
    """Finish a level's page, and add its downlink to the level above, which must have room."""
    page, block = tree.pages[level], tree.blocks[level]
    if block == NO_PAGE:
        block = new_block(file)
        add_level(tree)
    sibling = NO_PAGE if is_rightmost else new_block(file)
    _finish_page(file, tree, level, block, sibling)
    parent = tree.pages[level + 1]
    if tree.state[_KIND] == GIN_DATA:
        at = page_lower(parent)
        store_tid(parent, at, block << OFFSET_BITS)
        store_tid(parent, at + gin.POSTING_ITEM_BOUND, load_tid(page, RIGHT_BOUND))
        store_tid(parent, RIGHT_BOUND, load_tid(page, RIGHT_BOUND))
        store_u16(parent, PD_LOWER, at + POSTING_ITEM_BYTES)
    else:
        add_entry(parent, page, _last_key(page, level), _downlink_length(tree, level), block << OFFSET_BITS)
    _open_page(tree, level, sibling)


@inline
def _open_page(tree: NewTree, level: int, block: int) -> None:
    start_page(tree.pages[level], gin.SPECIAL_BYTES)
    if tree.state[_KIND] == GIN_DATA:
        store_u16(tree.pages[level], PD_LOWER, gin.DATA_START)
    tree.blocks[level] = block


@inline
def _finish_page(file: NewFile, tree: NewTree, level: int, block: int, sibling: int) -> None:
    page, flags, count = tree.pages[level], 0 if level else gin.GIN_LEAF, 0
    if tree.state[_KIND] == GIN_DATA:
        flags |= GIN_DATA if level else GIN_DATA | gin.GIN_COMPRESSED
        count = (page_lower(page) - gin.DATA_START) // POSTING_ITEM_BYTES if level else 0
        if sibling == NO_PAGE:
            store_tid(page, RIGHT_BOUND, 0)  # The rightmost page of a level has no bound.
    put_page(file, block, page, sibling, count, flags)
    tree.state[PAGES] += 1


@inline
def _last_key(page: Bytes, level: int) -> int:
    pointer = line_pointer(page, line_pointer_count(page))
    return item(lp_off(pointer), lp_len(pointer) if level else gin.leaf_key_length(page, pointer))


@inline
def _downlink_length(tree: NewTree, level: int) -> int:
    if tree.state[_KIND] == GIN_DATA:
        return POSTING_ITEM_BYTES
    return aligned(item_length(_last_key(tree.pages[level], level)))
