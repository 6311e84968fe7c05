"""Finds the leaves of an old entry tree or posting tree, from left to right.

The right links define the order, so a page that its parent does not know of (an unfinished split) is found
too. The downlinks are followed alongside, and each must be met on the way. That reveals a skipped page.
"""

from typing import NamedTuple

import numpy as np

from pagelab.storage.format import faults, gin
from pagelab.storage.format.faults import NO_FAULT, at_offset, fault
from pagelab.storage.format.gin import GIN_DATA, GIN_LEAF, MOST_LEVELS, NO_PAGE
from pagelab.storage.format.page import line_pointer, line_pointer_count, lp_off
from pagelab.storage.format.tid import OFFSET_BITS, load_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.gin.old_file import BLOCK, OldFile, expect_page, read_page, start_read_ahead

AT_LEAF, AT_END = 2, 3  # These results differ from those of `read_page`.

# The fields of a tree's state. DEPTH is the level whose next page is wanted, counted from the root.
_KIND, _DEPTH, LEAF_DEPTH, LEAF_BLOCK = range(4)
# The fields of each level: its next block, and the downlinks on its page that have been met, and all of them.
_NEXT_BLOCK, _DOWNLINKS_MET, _DOWNLINKS = range(3)
_UNKNOWN = -1


class OldTree(NamedTuple):
    state: Integers
    levels: Integers
    pages: Bytes  # The current page of each level.

    @classmethod
    def of(cls, kind: int, block_size: int) -> "OldTree":
        """`kind` is GIN_DATA for posting trees, and 0 for the entry tree."""
        pages = np.empty((MOST_LEVELS, block_size), np.uint8)
        return cls(np.array([kind, 0, 0, 0]), np.zeros((MOST_LEVELS, 3), np.int64), pages)


@inline
def start_at(tree: OldTree, root: int) -> None:
    tree.state[_DEPTH], tree.state[LEAF_DEPTH], tree.levels[0, _NEXT_BLOCK] = 0, _UNKNOWN, root


@kernel
def next_leaf(file: OldFile, tree: OldTree) -> int:
    """Move to the next leaf. Return AT_LEAF, AT_END, a fault, or SEGMENT_WANTED to be called again."""
    state, levels = tree.state, tree.levels
    while True:
        depth, downlink = state[_DEPTH], NO_PAGE
        if depth > 0:
            parent = levels[depth - 1]
            if parent[_DOWNLINKS_MET] < parent[_DOWNLINKS]:
                downlink = _downlink(tree.pages[depth - 1], parent[_DOWNLINKS_MET])
            elif parent[_NEXT_BLOCK] != NO_PAGE:
                state[_DEPTH] -= 1
                continue
        block = downlink if levels[depth, _NEXT_BLOCK] == _UNKNOWN else levels[depth, _NEXT_BLOCK]
        if block == NO_PAGE:
            if downlink != NO_PAGE:
                file.state[BLOCK] = downlink
                return fault(faults.CHILD_WITHOUT_SIBLING, 0)
            return AT_END if depth == state[LEAF_DEPTH] else fault(faults.BAD_GIN_PAGE, 0)
        page = tree.pages[depth]
        result = read_page(file, block, page)
        if result != NO_FAULT:
            return result
        if not _belongs_at(page, state, depth):
            return fault(faults.BAD_GIN_PAGE, 0)
        if block == downlink:
            levels[depth - 1, _DOWNLINKS_MET] += 1
        levels[depth, _NEXT_BLOCK] = gin.right_link(page)
        if gin.page_flags(page) & GIN_LEAF:
            state[LEAF_DEPTH], state[LEAF_BLOCK] = depth, block
            return AT_LEAF
        count = _count_downlinks(file, page)
        if count < 0:
            return count
        levels[depth, _DOWNLINKS_MET], levels[depth, _DOWNLINKS], state[_DEPTH] = 0, count, depth + 1
        if state[LEAF_DEPTH] == _UNKNOWN:
            levels[depth + 1, _NEXT_BLOCK] = _UNKNOWN


@inline
def _belongs_at(page: Bytes, state: Integers, depth: int) -> bool:
    flags, is_root = gin.page_flags(page), depth == 0
    if flags & ~(GIN_LEAF | gin.GIN_INCOMPLETE_SPLIT | gin.GIN_COMPRESSED) != state[_KIND]:
        return False
    if is_root and gin.right_link(page) != NO_PAGE:
        return False
    if state[_KIND] != GIN_DATA and not is_root and line_pointer_count(page) == 0:
        return False  # Nothing is ever removed from the entry tree.
    if state[LEAF_DEPTH] == _UNKNOWN:
        return depth + 1 < MOST_LEVELS
    return bool((flags & GIN_LEAF != 0) == (depth == state[LEAF_DEPTH]))


@inline
def _count_downlinks(file: OldFile, page: Bytes) -> int:
    """Check an inner page and start to read its children. Return their number, or a fault."""
    is_data = gin.page_flags(page) & GIN_DATA != 0
    count = gin.item_count(page) if is_data else line_pointer_count(page)
    if is_data and gin.DATA_START + count * gin.POSTING_ITEM_BYTES > len(page) - gin.SPECIAL_BYTES:
        return fault(faults.BAD_GIN_PAGE, 0)
    for index in range(count):
        is_sound = is_data or gin.is_sound_entry(page, line_pointer(page, index + 1))
        if not is_sound or _downlink(page, index) == NO_PAGE:
            return at_offset(fault(faults.BAD_INDEX_ENTRY, 0), index + 1)
        expect_page(file, _downlink(page, index))
    start_read_ahead(file)
    return count


@inline
def _downlink(page: Bytes, index: int) -> int:
    if gin.page_flags(page) & GIN_DATA:
        return load_tid(page, gin.DATA_START + index * gin.POSTING_ITEM_BYTES) >> OFFSET_BITS
    return load_tid(page, lp_off(line_pointer(page, index + 1))) >> OFFSET_BITS
