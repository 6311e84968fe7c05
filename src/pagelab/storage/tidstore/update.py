"""Changes the tree. A block is changed completely or, if there is no room, not at all.

Between changes no node is empty and the root is no higher than the largest block needs.
A `link` is the position of the word that names a node: a slot of its parent, or ROOT.
"""

from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_i64, popcount, store_u64
from pagelab.storage.tidstore import nodes
from pagelab.storage.tidstore.arena import MEMBERS, NOTHING, ROOT, ROOT_SHIFT, reset
from pagelab.storage.tidstore.leaves import condense, count_below, expand, release_leaf
from pagelab.storage.tidstore.lookup import leaf_of, root_for
from pagelab.storage.tidstore.nodes import CAPACITY, CHUNK_BITS, CHUNKS, NODE_4, NODE_256

ADD, REMOVE, REPLACE = range(3)
MAX_HEIGHT = 4


@kernel
def _change_kind(tree: Bytes, link: int, kind: int) -> bool:
    old, new = load_i64(tree, link), nodes.new_node(tree, kind)
    if new == NOTHING:
        return False
    chunk = -1
    for place in range(nodes.child_count(tree, old)):
        chunk = nodes.next_chunk(tree, old, chunk + 1)
        child = load_i64(tree, nodes.slot_at(old, chunk if nodes.kind_of(old) == NODE_256 else place))
        nodes.insert_child(tree, new, chunk if kind == NODE_256 else place, chunk, child)
    nodes.release_node(tree, old)
    store_u64(tree, link, new)
    return True


@inline
def _raise_root(tree: Bytes, block: int) -> bool:
    while root_for(tree, block) == NOTHING:
        old, new, shift = load_i64(tree, ROOT), nodes.new_node(tree, NODE_4), load_i64(tree, ROOT_SHIFT)
        if new == NOTHING:
            return False
        if old == NOTHING:
            while block >> shift >= CHUNKS:
                shift += CHUNK_BITS
        else:
            nodes.insert_child(tree, new, 0, 0, old)
            shift += CHUNK_BITS
        store_u64(tree, ROOT, new)
        store_u64(tree, ROOT_SHIFT, shift)
    return True


@inline
def _put(tree: Bytes, block: int, leaf: int) -> bool:
    """Store a block's leaf. If there is no room, it may leave empty nodes for `_erase` to remove."""
    if not _raise_root(tree, block):
        return False
    link, shift = ROOT, load_i64(tree, ROOT_SHIFT)
    while shift >= 0:
        node, chunk = load_i64(tree, link), nodes.chunk_of(block, shift)
        place, found = nodes.locate(tree, node, chunk)
        if not found:
            if nodes.child_count(tree, node) == CAPACITY[nodes.kind_of(node)]:
                if not _change_kind(tree, link, nodes.kind_of(node) + 1):
                    return False
                continue
            child = nodes.new_node(tree, NODE_4) if shift else leaf
            if child == NOTHING:
                return False
            nodes.insert_child(tree, node, place, chunk, child)
        link, shift = nodes.slot_at(node, place), shift - CHUNK_BITS
    store_u64(tree, link, leaf)
    return True


@inline
def _link_at(tree: Bytes, block: int, shift: int) -> int:
    """Find the pointer to the node that branches on `block`'s byte at `shift`, or return NOTHING."""
    if root_for(tree, block) == NOTHING:
        return NOTHING
    link = ROOT
    for above in range(load_i64(tree, ROOT_SHIFT), shift, -CHUNK_BITS):
        node = load_i64(tree, link)
        place, found = nodes.locate(tree, node, nodes.chunk_of(block, above))
        if not found:
            return NOTHING
        link = nodes.slot_at(node, place)
    return link


@inline
def _lower_root(tree: Bytes) -> None:
    root = load_i64(tree, ROOT)
    if root == NOTHING or nodes.child_count(tree, root) == 0:
        reset(tree)
        return
    while load_i64(tree, ROOT_SHIFT) and nodes.child_count(tree, root) == 1:
        only_child = nodes.child_of(tree, root, 0)
        if only_child == NOTHING:
            return
        nodes.release_node(tree, root)
        root = only_child
        store_u64(tree, ROOT, root)
        store_u64(tree, ROOT_SHIFT, load_i64(tree, ROOT_SHIFT) - CHUNK_BITS)


@kernel
def _erase(tree: Bytes, block: int) -> None:
    """Take out the block's slot, then each node above it that is left empty."""
    for shift in range(0, load_i64(tree, ROOT_SHIFT) + 1, CHUNK_BITS):
        link, chunk = _link_at(tree, block, shift), nodes.chunk_of(block, shift)
        if link == NOTHING:
            continue
        node = load_i64(tree, link)
        place, found = nodes.locate(tree, node, chunk)
        if not found:
            continue
        if shift:
            child = load_i64(tree, nodes.slot_at(node, place))
            if nodes.child_count(tree, child):
                break
            nodes.release_node(tree, child)
        nodes.remove_child(tree, node, place, chunk)
        # Shrink well short of the smaller capacity, or one child coming and going would copy each time.
        if (
            nodes.kind_of(node) != NODE_4
            and 4 * nodes.child_count(tree, node) <= 3 * CAPACITY[nodes.kind_of(node) - 1]
        ):
            _change_kind(tree, link, nodes.kind_of(node) - 1)
    _lower_root(tree)


@inline
def _store_block(tree: Bytes, block: int, old: int, bitmap: Integers, words: int) -> bool:
    count = 0
    for index in range(words):
        count += popcount(bitmap[index])
    members = load_i64(tree, MEMBERS) + count - count_below(tree, old, OFFSET_MASK)
    if count == 0:
        release_leaf(tree, old)
        _erase(tree, block)
    else:
        leaf = condense(tree, bitmap, words, count, old)
        if leaf == NOTHING:
            return False
        if leaf != old:
            if not _put(tree, block, leaf):  # Only a new block needs nodes, so nothing old is erased.
                release_leaf(tree, leaf)
                _erase(tree, block)
                return False
            release_leaf(tree, old)
    store_u64(tree, MEMBERS, members)
    return True


@kernel
def change(tree: Bytes, tids: Integers, operation: int, bitmap: Integers) -> int:
    """Apply the operation to the TIDs, block by block. Return how many were done before the room ran out.

    `bitmap` is scratch space, zero before and after.
    """
    done = 0
    while done < len(tids):
        block = tids[done] >> OFFSET_BITS
        old = leaf_of(tree, block)
        words = 0 if operation == REPLACE else expand(tree, old, bitmap)
        end = done
        while end < len(tids) and tids[end] >> OFFSET_BITS == block:
            # The bits of one word gather in a register: through memory each would wait for the last.
            group, bits = tids[end] >> 6, 0
            while end < len(tids) and tids[end] >> 6 == group:
                bits |= 1 << (tids[end] & 63)
                end += 1
            index = group & OFFSET_MASK >> 6
            bitmap[index] = bitmap[index] & ~bits if operation == REMOVE else bitmap[index] | bits
            words = max(words, index + 1)
        bitmap[0] &= ~1  # Offset 0 names a block and no row: it lets REPLACE empty one.
        stored = _store_block(tree, block, old, bitmap, words)
        for index in range(words):
            bitmap[index] = 0
        if not stored:
            break
        done = end
    return done


@kernel
def count_ranks(tree: Bytes, path: Integers) -> None:
    """Walk a ranked tree in order, noting at each place how many members came before.

    `path` is scratch space for the node and the next place at each level.
    """
    if load_i64(tree, ROOT) == NOTHING:
        return
    lowest = load_i64(tree, ROOT_SHIFT) // CHUNK_BITS
    level, members = 0, 0
    path[0, 0], path[0, 1] = load_i64(tree, ROOT), 0
    while level >= 0:
        node, place = path[level, 0], path[level, 1]
        store_u64(tree, nodes.rank_at(node, place), members)
        if place == (CHUNKS if nodes.kind_of(node) == NODE_256 else nodes.child_count(tree, node)):
            level -= 1
            continue
        path[level, 1] += 1
        child = load_i64(tree, nodes.slot_at(node, place))
        if level == lowest:
            members += count_below(tree, child, OFFSET_MASK)
        elif child != NOTHING:
            level += 1
            path[level, 0], path[level, 1] = child, 0
