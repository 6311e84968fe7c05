"""Reading the tree. Any block number and any offset may be asked for."""

import numpy as np
from numpy.typing import NDArray

from pagelab.storage.jit import inline, kernel
from pagelab.storage.raw import Bytes, load_i64, trailing_zeros
from pagelab.storage.tidstore.addresses import OFFSET_BITS, OFFSET_MASK, Integers
from pagelab.storage.tidstore.arena import IS_RANKED, MEMBERS, NOTHING, ROOT, ROOT_SHIFT
from pagelab.storage.tidstore.leaves import count_below, expand, has_offset
from pagelab.storage.tidstore.nodes import (
    CHUNK_BITS,
    CHUNKS,
    child_of,
    chunk_of,
    locate,
    next_chunk,
    rank_at,
    slot_at,
)

_NO_BLOCK = 1 << 62


@inline
def root_for(tree: Bytes, block: int) -> int:
    """The root, or NOTHING if the tree is too low to hold this block."""
    return load_i64(tree, ROOT) if block >> load_i64(tree, ROOT_SHIFT) + CHUNK_BITS == 0 else NOTHING


@inline
def leaf_of(tree: Bytes, block: int) -> int:
    child, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
    while shift >= 0 and child != NOTHING:
        child = child_of(tree, child, chunk_of(block, shift))
        shift -= CHUNK_BITS
    return child


@inline
def _ranked_leaf_of(tree: Bytes, block: int) -> tuple[int, int]:
    """The block's leaf, and the number of members in earlier blocks."""
    node, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
    if node == NOTHING:
        return NOTHING, 0 if block < 0 else load_i64(tree, MEMBERS)
    while True:
        place, found = locate(tree, node, chunk_of(block, shift))
        child = load_i64(tree, slot_at(node, place * found)) * found
        if shift == 0 or not found:
            return child, load_i64(tree, rank_at(node, place))
        node, shift = child, shift - CHUNK_BITS


@inline
def tid_is_member(tree: Bytes, block: int, offset: int) -> bool:
    """For kernels. `tree` is what `TidStore.freeze` returned."""
    return has_offset(tree, leaf_of(tree, int(np.int64(block))), int(np.int64(offset)))


@inline
def tid_rank(tree: Bytes, block: int, offset: int) -> int:
    """For kernels: how many members lie before this address. -1 if the store is not ranked."""
    if not load_i64(tree, IS_RANKED):
        return -1
    leaf, before = _ranked_leaf_of(tree, int(np.int64(block)))
    return before + count_below(tree, leaf, int(np.int64(offset)))


@kernel
def probe(tree: Bytes, tids: Integers, answers: NDArray[np.bool_]) -> None:
    block, leaf = _NO_BLOCK, NOTHING
    for index, tid in enumerate(tids):
        if tid >> OFFSET_BITS != block:
            block = tid >> OFFSET_BITS
            leaf = leaf_of(tree, block)
        answers[index] = has_offset(tree, leaf, tid & OFFSET_MASK)


@kernel
def rank(tree: Bytes, tids: Integers, answers: Integers) -> None:
    block, leaf, before = _NO_BLOCK, NOTHING, 0
    for index, tid in enumerate(tids):
        if tid >> OFFSET_BITS != block:
            block = tid >> OFFSET_BITS
            leaf, before = _ranked_leaf_of(tree, block)
        answers[index] = before + count_below(tree, leaf, tid & OFFSET_MASK)


@inline
def _next_leaf(tree: Bytes, block: int) -> tuple[int, int]:
    """The first block from this one on that has members, and its leaf; NOTHING after the last."""
    node, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
    while node != NOTHING and shift >= 0:
        chunk = next_chunk(tree, node, chunk_of(block, shift))
        if chunk != chunk_of(block, shift):
            block = (block >> shift) + chunk - chunk_of(block, shift) << shift
        if chunk == CHUNKS:  # That carried into a higher byte: start again from the top.
            node, shift = root_for(tree, block), load_i64(tree, ROOT_SHIFT)
        else:
            node, shift = child_of(tree, node, chunk), shift - CHUNK_BITS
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
