"""Reads the tree. Any block number and any offset may be looked up."""

import numpy as np
from numpy.typing import NDArray

from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_i64, prefetch, trailing_zeros
from pagelab.storage.tidstore import nodes
from pagelab.storage.tidstore.arena import IS_RANKED, MEMBERS, NOTHING, ROOT, ROOT_SHIFT
from pagelab.storage.tidstore.leaves import count_below, expand, has_offset, is_bitmap, word_at
from pagelab.storage.tidstore.nodes import CHUNK_BITS, CHUNKS

_NO_BLOCK = 1 << 62


@inline
def root_for(tree: Bytes, block: int) -> int:
    """Return the root, or NOTHING if the tree is too low to hold this block."""
    return load_i64(tree, ROOT) if block >> load_i64(tree, ROOT_SHIFT) + CHUNK_BITS == 0 else NOTHING


@inline
def _lowest_node(tree: Bytes, block: int) -> tuple[int, int]:
    """Return the node with the block's slot.

    If there is none, return NOTHING and the position of its rank.
    """
    node = root_for(tree, block)
    if node == NOTHING:
        return NOTHING, NOTHING if block < 0 else MEMBERS
    shift = load_i64(tree, ROOT_SHIFT)
    while shift:
        place, found = nodes.locate(tree, node, nodes.chunk_of(block, shift))
        if not found:
            return NOTHING, nodes.rank_at(node, place)
        node, shift = load_i64(tree, nodes.slot_at(node, place)), shift - CHUNK_BITS
    return node, NOTHING


@inline
def _positions(tree: Bytes, node: int, rank_position: int, block: int) -> tuple[int, int]:
    """Return the positions of a block's leaf and rank, given the result of `_lowest_node`."""
    if node == NOTHING:
        return NOTHING, rank_position
    place, found = nodes.locate(tree, node, nodes.chunk_of(block, 0))
    return nodes.slot_at(node, place) * found, nodes.rank_at(node, place)  # A branch would be unpredictable.


@inline
def _find(tree: Bytes, block: int) -> tuple[int, int]:
    node, rank_position = _lowest_node(tree, block)
    return _positions(tree, node, rank_position, block)


@inline
def leaf_of(tree: Bytes, block: int) -> int:
    return load_i64(tree, _find(tree, block)[0])


@inline
def tid_is_member(tree: Bytes, block: int, offset: int) -> bool:
    """Tell, in a kernel, whether a TID is a member. `tree` is what `TidStore.freeze` returned."""
    return has_offset(tree, leaf_of(tree, int(np.int64(block))), int(np.int64(offset)))


@inline
def tid_rank(tree: Bytes, block: int, offset: int) -> int:
    """Count, in a kernel, the members before this TID. Return -1 if the store is not ranked."""
    if not load_i64(tree, IS_RANKED):
        return -1
    leaf_position, rank_position = _find(tree, int(np.int64(block)))
    return load_i64(tree, rank_position) + count_below(
        tree, load_i64(tree, leaf_position), int(np.int64(offset))
    )


@kernel
def probe(
    tree: Bytes, tids: Integers, scratch: Integers, members: NDArray[np.bool_], ranks: Integers
) -> None:
    """Fill `members` or `ranks`, whichever is not empty.

    A lookup is a chain of cache misses. A group of lookups takes each step together and prefetches
    for the next, so that the waits overlap. `scratch` has two rows and sets the group's size.
    """
    trail, rank_positions = scratch[0], scratch[1]  # The trail holds nodes, then slot positions, then leaves.
    wants_ranks = len(ranks) > 0
    prefix, node, rank_position = _NO_BLOCK, NOTHING, NOTHING
    for start in range(0, len(tids), len(trail)):
        group = tids[start : start + len(trail)]
        for index in range(len(group)):
            block = group[index] >> OFFSET_BITS
            if block >> CHUNK_BITS != prefix:
                prefix = block >> CHUNK_BITS
                node, rank_position = _lowest_node(tree, block)
                prefetch(tree, nodes.first_read_at(node, nodes.chunk_of(block, 0)))
            trail[index], rank_positions[index] = node, rank_position
        for index in range(len(group)):
            block = group[index] >> OFFSET_BITS
            trail[index], rank_positions[index] = _positions(tree, trail[index], rank_positions[index], block)
            prefetch(tree, trail[index])
            prefetch(tree, rank_positions[index] if wants_ranks else NOTHING)
        for index in range(len(group)):
            leaf = trail[index] = load_i64(tree, trail[index])
            prefetch(tree, word_at(leaf, 0) * is_bitmap(leaf))  # A branch would be unpredictable.
        group_members, group_ranks = members[start:], ranks[start:]
        for index in range(len(group)):
            leaf, offset = trail[index], group[index] & OFFSET_MASK
            if wants_ranks:
                group_ranks[index] = load_i64(tree, rank_positions[index]) + count_below(tree, leaf, offset)
            else:
                group_members[index] = has_offset(tree, leaf, offset)


@inline
def _next_leaf(tree: Bytes, block: int) -> tuple[int, int]:
    """Return the first block from this one on that has members, and its leaf or else NOTHING."""
    node, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
    while node != NOTHING and shift >= 0:
        chunk = nodes.next_chunk(tree, node, nodes.chunk_of(block, shift))
        if chunk != nodes.chunk_of(block, shift):
            block = (block >> shift) + chunk - nodes.chunk_of(block, shift) << shift
        if chunk == CHUNKS:  # That carried into a higher byte: start again from the top.
            node, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
        else:
            node, shift = nodes.child_of(tree, node, chunk), shift - CHUNK_BITS
    return block, node


@kernel
def collect(tree: Bytes, block: int, last_block: int, bitmap: Integers, tids: Integers) -> int:
    """Fill `tids` with the members of as many whole blocks as fit, and count them."""
    count = 0
    while True:
        block, leaf = _next_leaf(tree, block)
        if leaf == NOTHING or block > last_block or count + count_below(tree, leaf, OFFSET_MASK) > len(tids):
            return count
        for index in range(expand(tree, leaf, bitmap)):
            word, bitmap[index] = int(bitmap[index]), 0
            while word:
                tids[count] = block << OFFSET_BITS | 64 * index + trailing_zeros(word)
                count += 1
                word &= word - 1
        block += 1
