"""Models the memory that a parallel VACUUM of PostgreSQL 17 or 18 is charged for its tree of dead TIDs.

That tree lives in a dynamic shared area (dsa.c). Nodes and leaves are rounded up to a size class, each class
takes superblocks of 64 kB, and superblocks are cut from segments that grow. VACUUM is charged for whole
segments. So one count of superblocks serves every setting, which only decides how large the segments get.
"""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagelab.base.units import KB, MB
from pagelab.forecast.limits import ceil_div
from pagelab.forecast.vacuum.local_tree import LEVELS, OFFSETS_IN_CHILD_SLOT, leaf_bytes, top_level
from pagelab.storage import Integers, inline, kernel

MIN_SEGMENT_BYTES = 256 * KB
LIMIT_PER_SEGMENT = 8

_FIRST_SEGMENT_BYTES, _SEGMENTS_OF_EACH_SIZE = MB, 2
_PAGE_BYTES, _PAGES_PER_SUPERBLOCK = 4 * KB, 16
_SUPERBLOCK_BYTES = _PAGE_BYTES * _PAGES_PER_SUPERBLOCK
_SPANS_PER_PAGE = 72  # A span describes one superblock.
_FIRST_HEADER_BYTES, _LATER_HEADER_BYTES, _MAP_BYTES_PER_PAGE = 7280, 1144, 8

_SIZE_CLASSES = (16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 320, 768, 2616)
_CONTROL_BYTES = 64
_NODE_CHILDREN = (4, 15, 32, 62, 256)  # Two are smaller than in local memory, to fit a size class.
_NODE_BYTES = (40, 160, 296, 768, 2088)

_STATE = np.dtype(
    [
        ("most_superblocks", np.int64),
        ("passes", np.int64),
        ("superblocks", np.int64),
        ("superblocks_before_last", np.int64),
        ("last_block", np.int64),
        ("height", np.int64),  # The height is zero while the tree is empty.
        ("children", np.int64, LEVELS),
        ("node_class", np.int64, LEVELS),
        ("free_objects", np.int64, len(_SIZE_CLASSES)),
    ]
)
_State = Any


def segment_cap(limit_bytes: int) -> int:
    """Return the size up to which segments grow under a memory limit."""
    return 1 << (max(limit_bytes // LIMIT_PER_SEGMENT, MIN_SEGMENT_BYTES).bit_length() - 1)


def area_bytes(superblocks: int, limit_bytes: int) -> int:
    """Return the size of the segments that hold this many superblocks."""
    return next(size_bytes for size_bytes, room in _growing_area(limit_bytes) if room >= superblocks)


def _growing_area(limit_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the area's size after each new segment, with the number of superblocks that it can then hold."""
    cap_bytes = segment_cap(limit_bytes)
    size_bytes = superblocks = span_pages = leftover_pages = 0
    for number in count():
        segment_bytes = min(_FIRST_SEGMENT_BYTES << min(number // _SEGMENTS_OF_EACH_SIZE, 40), cap_bytes)
        pages = segment_bytes // _PAGE_BYTES
        header_bytes = _LATER_HEADER_BYTES if number else _FIRST_HEADER_BYTES
        pages -= ceil_div(header_bytes + pages * _MAP_BYTES_PER_PAGE, _PAGE_BYTES)
        while pages >= _PAGES_PER_SUPERBLOCK:
            if superblocks < span_pages * _SPANS_PER_PAGE:
                added = min(span_pages * _SPANS_PER_PAGE - superblocks, pages // _PAGES_PER_SUPERBLOCK)
                superblocks += added
                pages -= added * _PAGES_PER_SUPERBLOCK
            elif leftover_pages:  # A page of spans goes where earlier segments have no room for a superblock.
                span_pages, leftover_pages = span_pages + 1, leftover_pages - 1
            else:
                span_pages, pages = span_pages + 1, pages - 1
        leftover_pages += pages
        size_bytes += segment_bytes
        yield size_bytes, superblocks


class SharedTree:
    """Counts the tree's superblocks. Without a limit, the tree is never emptied."""

    def __init__(self, limit_bytes: int | None = None) -> None:
        self._states = np.zeros(1, _STATE)
        self._tree = self._states[0]
        self._tree["most_superblocks"] = np.iinfo(np.int64).max
        if limit_bytes is not None:
            fitting = takewhile(lambda area: area[0] <= limit_bytes, _growing_area(limit_bytes))
            self._tree["most_superblocks"] = max((room for _, room in fitting), default=0)

    def add(self, blocks: Integers, counts: Integers, last_offsets: Integers) -> None:
        """Add pages with dead rows, in rising order, with the number and the highest offset of those rows."""
        if not len(blocks) == len(counts) == len(last_offsets):
            raise ValueError("every page needs a block number, a count and an offset")
        _add_pages(self._states, blocks, counts, last_offsets)

    @property
    def passes(self) -> int:
        return int(self._tree["passes"])

    @property
    def superblocks(self) -> int:
        return int(self._tree["superblocks"])

    @property
    def superblocks_before_last_page(self) -> int:
        """Return the count when VACUUM last checked its limit, which it does before reading each page."""
        return int(self._tree["superblocks_before_last"])


@kernel
def _add_pages(states: NDArray[np.void], blocks: Integers, counts: Integers, last_offsets: Integers) -> None:
    tree = states[0]
    for page in range(len(blocks)):
        tree["superblocks_before_last"] = tree["superblocks"]
        if tree["height"] == 0 or tree["superblocks"] > tree["most_superblocks"]:
            _start_pass(tree)
        _add_key(tree, blocks[page])
        if counts[page] > OFFSETS_IN_CHILD_SLOT:
            _allocate(tree, leaf_bytes(last_offsets[page]))


@inline
def _start_pass(tree: _State) -> None:
    tree["passes"] += 1
    tree["height"] = 0
    tree["superblocks"] = 0
    for size_class in range(len(_SIZE_CLASSES)):
        tree["free_objects"][size_class] = 0
    _allocate(tree, _CONTROL_BYTES)


@inline
def _add_key(tree: _State, block: int) -> None:
    """Blocks come in rising order, so only the rightmost node of each level can still grow."""
    is_first = tree["height"] == 0
    while tree["height"] <= top_level(block):  # Add the first path, or new roots above the old one.
        _start_node(tree, tree["height"])
        tree["height"] += 1
    if not is_first:
        fork_level = top_level(block ^ tree["last_block"])
        _add_child(tree, fork_level)
        for level in range(fork_level):
            _start_node(tree, level)
    tree["last_block"] = block


@inline
def _start_node(tree: _State, level: int) -> None:
    _allocate(tree, _NODE_BYTES[0])
    tree["node_class"][level] = 0
    tree["children"][level] = 1


@inline
def _add_child(tree: _State, level: int) -> None:
    node_class = tree["node_class"][level]
    if tree["children"][level] == _NODE_CHILDREN[node_class] and node_class + 1 < len(_NODE_CHILDREN):
        _allocate(tree, _NODE_BYTES[node_class + 1])
        tree["free_objects"][_size_class(_NODE_BYTES[node_class])] += 1
        tree["node_class"][level] = node_class + 1
    tree["children"][level] += 1


@inline
def _allocate(tree: _State, size_bytes: int) -> None:
    size_class = _size_class(size_bytes)
    if tree["free_objects"][size_class] == 0:
        tree["free_objects"][size_class] = _SUPERBLOCK_BYTES // _SIZE_CLASSES[size_class]
        tree["superblocks"] += 1
    tree["free_objects"][size_class] -= 1


@inline
def _size_class(size_bytes: int) -> int:
    size_class = 0
    while _SIZE_CLASSES[size_class] < size_bytes:
        size_class += 1
    return size_class
