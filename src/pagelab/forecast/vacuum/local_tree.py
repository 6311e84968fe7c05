"""Models the memory that a serial VACUUM of PostgreSQL 17 or 18 allocates for its radix tree of dead TIDs.

No tree is built. VACUUM adds blocks in rising order, so only the rightmost node of each level can still
grow, and it is enough to count that node's children. The server counts whole allocator blocks: slabs for
each class of node, which take a new block only when no freed node is left, and a bump allocator for leaves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagelab.base.units import KB, MB
from pagelab.pgdata.majors import major_version
from pagelab.storage import Integers, inline, kernel

MIN_LEAF_BLOCK_BYTES, MAX_LEAF_BLOCK_BYTES = 8 * KB, 8 * MB
LIMIT_PER_LEAF_BLOCK = 16

LEVELS, _BITS_PER_LEVEL = 4, 8
_NODE_CHILDREN = (4, 16, 32, 64, 256)
_NODES_PER_SLAB = (169, 46, 53, 41, 62)
_SLAB_BYTES = (8 * KB, 8 * KB, 16 * KB, 32 * KB, 128 * KB)
_SMALLEST_CLASS = 0

OFFSETS_IN_CHILD_SLOT = 3
_LEAF_HEADER_BYTES, _WORD_BYTES, _OFFSETS_PER_WORD = 8, 8, 64
_LEAF_BLOCK_HEADER_BYTES, _BUMP_CONTEXT_BYTES = 32, 112
# 17 also puts the tree's own structures in the first leaf block, and counts a context for iterating.
_STRUCTURES_BYTES_17, _ITERATION_CONTEXT_BYTES_17 = 104, 1024

_STATE = np.dtype(
    [
        ("limit_bytes", np.int64),
        ("empty_bytes", np.int64),
        ("empty_leaf_room", np.int64),
        ("largest_leaf_block", np.int64),
        ("passes", np.int64),
        ("bytes", np.int64),
        ("bytes_before_last", np.int64),
        ("last_block", np.int64),
        ("height", np.int64),  # The height is zero while the tree is empty.
        ("children", np.int64, LEVELS),
        ("node_class", np.int64, LEVELS),
        ("free_nodes", np.int64, len(_NODE_CHILDREN)),
        ("leaf_room", np.int64),
        ("next_leaf_block", np.int64),
    ]
)
_State = Any


def leaf_block_cap(limit_bytes: int) -> int:
    """Return the size up to which leaf blocks double under a memory limit."""
    share = max(limit_bytes // LIMIT_PER_LEAF_BLOCK, MIN_LEAF_BLOCK_BYTES)
    return min(1 << (share.bit_length() - 1), MAX_LEAF_BLOCK_BYTES)


class LocalTree:
    """Counts the tree's bytes.

    With `unlimited`, the limit only sizes leaf blocks and never empties the tree.
    """

    def __init__(self, major: int, limit_bytes: int, *, unlimited: bool = False) -> None:
        self._states = np.zeros(1, _STATE)
        self._tree = tree = self._states[0]
        structures, context = (
            (_STRUCTURES_BYTES_17, _ITERATION_CONTEXT_BYTES_17)
            if major_version(major).tid_tree_has_iteration_context
            else (0, 0)
        )
        tree["limit_bytes"] = np.iinfo(np.int64).max if unlimited else limit_bytes
        tree["empty_bytes"] = MIN_LEAF_BLOCK_BYTES + context
        headers = _BUMP_CONTEXT_BYTES + _LEAF_BLOCK_HEADER_BYTES + structures
        tree["empty_leaf_room"] = MIN_LEAF_BLOCK_BYTES - headers
        tree["largest_leaf_block"] = leaf_block_cap(limit_bytes)

    def add(self, blocks: Integers, counts: Integers, last_offsets: Integers) -> None:
        """Add pages with dead rows, in ascending order, with the number and highest offset of those rows."""
        if not len(blocks) == len(counts) == len(last_offsets):
            raise ValueError("every page needs a block number, a count and an offset")
        _add_pages(self._states, blocks, counts, last_offsets)

    @property
    def passes(self) -> int:
        """Return the number of index passes, if the table ended here."""
        return int(self._tree["passes"])

    @property
    def size_bytes(self) -> int:
        return int(self._tree["bytes"])

    @property
    def bytes_before_last_page(self) -> int:
        """Return the size when VACUUM last checked its limit, which it does before reading each page."""
        return int(self._tree["bytes_before_last"])


@kernel
def _add_pages(states: NDArray[np.void], blocks: Integers, counts: Integers, last_offsets: Integers) -> None:
    tree = states[0]
    for page in range(len(blocks)):
        if tree["height"] == 0 or tree["bytes"] > tree["limit_bytes"]:
            _start_pass(tree)
        tree["bytes_before_last"] = tree["bytes"]
        _add_key(tree, blocks[page])
        if counts[page] > OFFSETS_IN_CHILD_SLOT:
            _allocate_leaf(tree, leaf_bytes(last_offsets[page]))


@inline
def leaf_bytes(last_offset: int) -> int:
    return _LEAF_HEADER_BYTES + (last_offset // _OFFSETS_PER_WORD + 1) * _WORD_BYTES


@inline
def _start_pass(tree: _State) -> None:
    tree["passes"] += 1
    tree["height"] = 0
    tree["bytes"] = tree["empty_bytes"]
    tree["leaf_room"] = tree["empty_leaf_room"]
    tree["next_leaf_block"] = MIN_LEAF_BLOCK_BYTES
    for node_class in range(len(_NODE_CHILDREN)):
        tree["free_nodes"][node_class] = 0


@inline
def _add_key(tree: _State, block: int) -> None:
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
def top_level(key: int) -> int:
    level = 0
    while level < LEVELS - 1 and key >> (_BITS_PER_LEVEL * (level + 1)):
        level += 1
    return level


@inline
def _start_node(tree: _State, level: int) -> None:
    _allocate_node(tree, _SMALLEST_CLASS)
    tree["node_class"][level] = _SMALLEST_CLASS
    tree["children"][level] = 1


@inline
def _add_child(tree: _State, level: int) -> None:
    node_class = tree["node_class"][level]
    if tree["children"][level] == _NODE_CHILDREN[node_class] and node_class + 1 < len(_NODE_CHILDREN):
        _allocate_node(tree, node_class + 1)
        tree["free_nodes"][node_class] += 1
        tree["node_class"][level] = node_class + 1
    tree["children"][level] += 1


@inline
def _allocate_node(tree: _State, node_class: int) -> None:
    if tree["free_nodes"][node_class] == 0:
        tree["free_nodes"][node_class] = _NODES_PER_SLAB[node_class]
        tree["bytes"] += _SLAB_BYTES[node_class]
    tree["free_nodes"][node_class] -= 1


@inline
def _allocate_leaf(tree: _State, size_bytes: int) -> None:
    if tree["leaf_room"] < size_bytes:
        block_bytes = tree["next_leaf_block"]
        tree["bytes"] += block_bytes
        tree["leaf_room"] = block_bytes - _LEAF_BLOCK_HEADER_BYTES
        tree["next_leaf_block"] = min(2 * block_bytes, tree["largest_leaf_block"])
    tree["leaf_room"] -= size_bytes
