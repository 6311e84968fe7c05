"""A node maps one byte of the block number, its chunk, to a slot of 8 bytes.

    4, 16, 32   count | sorted chunks                          | slots in chunk order | ranks
    64          count | children before each word | 256 bits   | slots in chunk order | ranks
    256         count                                          | a slot per chunk     | ranks

A node is named by its position plus its kind, so a lookup knows the layout before it touches the node.
A child's `place` is the index of its slot and of its rank. Only a ranked tree has the ranks.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Buffer, Bytes
from pagelab.storage.tidstore.arena import FIRST_NODE_CLASS, IS_RANKED, NOTHING, WORD, allocate, release

CHUNK_BITS = 8
CHUNKS = 1 << CHUNK_BITS

NODE_4, NODE_16, NODE_32, NODE_64, NODE_256 = range(5)
CAPACITY = np.array([4, 16, 32, 64, 256])
_KIND_MASK = 7

_COUNT = 0
_CHUNKS = 4
_BEFORE_WORD = 4
_PRESENT = 8
_SLOTS = np.array([8, 24, 40, 40, 8])

_LANES = 32  # Even the smallest node reaches this far beyond _CHUNKS, so one search serves three kinds.


def _emit_lanes_below(builder: Any, data: Any, at: Any, value: Any) -> Any:
    vector = ir.VectorType(raw.I8, _LANES)
    lanes = builder.load(raw.pointer(builder, data, at, vector), align=1)
    first = builder.insert_element(vector(None), builder.trunc(value, raw.I8), raw.I32(0))
    repeated = builder.shuffle_vector(first, first, ir.VectorType(raw.I32, _LANES)(None))
    return builder.zext(builder.bitcast(builder.icmp_unsigned("<", lanes, repeated), raw.I32), raw.I64)


@raw.instruction(types.int64, _emit_lanes_below)
def lanes_below(data: Buffer, at: int, value: int) -> int:
    """Return a bit for each of 32 bytes, set if the byte is less than `value`, by one vector comparison."""
    return sum(1 << lane for lane, byte in enumerate(raw.span(data, at, _LANES)) if byte < value)


@inline
def chunk_of(block: int, shift: int) -> int:
    return block >> shift & CHUNKS - 1


@inline
def kind_of(node: int) -> int:
    return node & _KIND_MASK


@inline
def start_of(node: int) -> int:
    return node & ~_KIND_MASK


@inline
def child_count(tree: Bytes, node: int) -> int:
    return raw.load_u16(tree, start_of(node) + _COUNT)


@inline
def slot_at(node: int, place: int) -> int:
    return start_of(node) + int(_SLOTS[kind_of(node)]) + WORD * place


@inline
def rank_at(node: int, place: int) -> int:
    """Return where the count of members before this place is kept. One follows the last place too."""
    return slot_at(node, int(CAPACITY[kind_of(node)]) + place)


@inline
def first_read_at(node: int, chunk: int) -> int:
    """Return where `locate` will read first. The kind is unpredictable, so a product replaces a branch."""
    return start_of(node) + WORD * (chunk + 1) * (kind_of(node) == NODE_256)


@inline
def locate(tree: Bytes, node: int, chunk: int) -> tuple[int, bool]:
    """Return the place that the chunk has or would get, and whether it is present."""
    kind, at = kind_of(node), start_of(node)
    if kind == NODE_256:
        return chunk, raw.load_i64(tree, slot_at(node, chunk)) != NOTHING
    if kind == NODE_64:
        word, bit = raw.load_i64(tree, at + _PRESENT + WORD * (chunk >> 6)), 1 << (chunk & 63)
        return raw.load_u8(tree, at + _BEFORE_WORD + (chunk >> 6)) + raw.popcount(
            word & bit - 1
        ), word & bit != 0
    count = child_count(tree, node)
    place = raw.popcount(lanes_below(tree, at + _CHUNKS, chunk) & (1 << count) - 1)
    return place, (place < count) & (raw.load_u8(tree, at + _CHUNKS + place) == chunk)


@inline
def child_of(tree: Bytes, node: int, chunk: int) -> int:
    """Return the slot's content, or NOTHING. A hit is unpredictable, so a product replaces a branch."""
    place, found = locate(tree, node, chunk)
    return raw.load_i64(tree, slot_at(node, place) * found)


@inline
def next_chunk(tree: Bytes, node: int, chunk: int) -> int:
    """Return the smallest key byte from `chunk` on that has a child in this node, or CHUNKS if none has."""
    kind, at = kind_of(node), start_of(node)
    while chunk < CHUNKS:
        if kind == NODE_256:
            if raw.load_i64(tree, slot_at(node, chunk)) != NOTHING:
                break
            chunk += 1
        elif kind == NODE_64:
            rest = raw.load_i64(tree, at + _PRESENT + WORD * (chunk >> 6)) >> (chunk & 63)
            if rest:
                return chunk + raw.trailing_zeros(rest)
            chunk = (chunk | 63) + 1
        else:
            place, _ = locate(tree, node, chunk)
            return raw.load_u8(tree, at + _CHUNKS + place) if place < child_count(tree, node) else CHUNKS
    return chunk


@inline
def new_node(tree: Bytes, kind: int) -> int:
    """Allocate an empty node, or return NOTHING if there is no room."""
    capacity = int(CAPACITY[kind])
    body_bytes = int(_SLOTS[kind]) + WORD * capacity
    rank_bytes = WORD * (capacity + 1) if raw.load_i64(tree, IS_RANKED) else 0
    at = allocate(tree, FIRST_NODE_CLASS + kind, body_bytes + rank_bytes)
    if at == NOTHING:
        return NOTHING
    raw.fill_bytes(tree, at, body_bytes, 0)
    return at | kind


@inline
def release_node(tree: Bytes, node: int) -> None:
    release(tree, FIRST_NODE_CLASS + kind_of(node), start_of(node))


@inline
def _flip_presence(tree: Bytes, at: int, chunk: int, change: int) -> None:
    word_at = at + _PRESENT + WORD * (chunk >> 6)
    raw.store_u64(tree, word_at, raw.load_i64(tree, word_at) ^ 1 << (chunk & 63))
    for later in range(at + _BEFORE_WORD + (chunk >> 6) + 1, at + _PRESENT):
        raw.store_u8(tree, later, raw.load_u8(tree, later) + change)


@inline
def insert_child(tree: Bytes, node: int, place: int, chunk: int, child: int) -> None:
    """Insert a child at the `place` that `locate` gave. The node must have room."""
    kind, at, count = kind_of(node), start_of(node), child_count(tree, node)
    if kind != NODE_256 and place < count:
        raw.copy_bytes(tree, slot_at(node, place + 1), tree, slot_at(node, place), WORD * (count - place))
        if kind != NODE_64:
            raw.copy_bytes(tree, at + _CHUNKS + place + 1, tree, at + _CHUNKS + place, count - place)
    if kind == NODE_64:
        _flip_presence(tree, at, chunk, 1)
    elif kind != NODE_256:
        raw.store_u8(tree, at + _CHUNKS + place, chunk)
    raw.store_u64(tree, slot_at(node, place), child)
    raw.store_u16(tree, at + _COUNT, count + 1)


@inline
def remove_child(tree: Bytes, node: int, place: int, chunk: int) -> None:
    kind, at, count = kind_of(node), start_of(node), child_count(tree, node) - 1
    raw.store_u16(tree, at + _COUNT, count)
    if kind == NODE_256:
        raw.store_u64(tree, slot_at(node, place), NOTHING)
        return
    raw.copy_bytes(tree, slot_at(node, place), tree, slot_at(node, place + 1), WORD * (count - place))
    if kind == NODE_64:
        _flip_presence(tree, at, chunk, -1)
    else:
        raw.copy_bytes(tree, at + _CHUNKS + place, tree, at + _CHUNKS + place + 1, count - place)
