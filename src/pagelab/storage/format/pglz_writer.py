"""Writes streams in pglz: compresses short values, and joins streams without decompressing them.

A stream is a series of items, each a literal byte or a match of two or three bytes. Before every eight items
stands a control byte, whose bits say which are matches. A match copies from a distance back in the output, so
it stays right when other output is put in front.

A stream that is being written is described by a `Tail`. Its buffer needs `most_stream_bytes`.
"""

from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import (
    Buffer,
    Bytes,
    choose,
    fill_bytes,
    load_i64,
    load_u8,
    load_u16,
    load_u32,
    store_u8,
    store_u16,
    store_u32,
    trailing_zeros,
)

Tail = tuple[int, int, int]  # The stream's length, its number of items, and where its last control byte is.
EMPTY = (0, 0, 0)

LONGEST_INPUT_BYTES = 4096  # Every distance within such an input fits the 12 bits of a match.
_SHORTEST_MATCH, _LONG_MATCH, _LONGEST_MATCH = 3, 18, 273  # A long match takes a third byte.
_LONG_MARK = 0x0F
_ITEMS_PER_CONTROL = 8

_HASH_BITS, _HASH_FACTOR = 12, 0x9E3779B1
_CHAINS = 2 << _HASH_BITS  # The scratch space holds a head for each hash, then a link for each position.
SCRATCH_BYTES = _CHAINS + 2 * LONGEST_INPUT_BYTES
_MOST_TRIES = 4
_NO_POSITION = 0xFFFF


def most_stream_bytes(raw_bytes: int) -> int:
    return raw_bytes + raw_bytes // _ITEMS_PER_CONTROL + 8


@inline
def _control_bytes(items: int) -> int:
    return (items + _ITEMS_PER_CONTROL - 1) // _ITEMS_PER_CONTROL


@inline
def _append_item(stream: Bytes, tail: Tail, is_match: int, content: int, size: int) -> Tail:
    """Append the first `size` bytes of the little-endian `content`. A few more may be overwritten."""
    length, items, control = tail
    if items & _ITEMS_PER_CONTROL - 1 == 0:
        store_u8(stream, length, 0)
        length, control = length + 1, length
    store_u8(stream, control, load_u8(stream, control) | is_match << (items & _ITEMS_PER_CONTROL - 1))
    store_u32(stream, length, content)
    return length + size, items + 1, control


@inline
def _append_match(stream: Bytes, tail: Tail, distance: int, length: int) -> Tail:
    content = distance >> 8 << 4 | (distance & 0xFF) << 8 | min(length, _LONG_MATCH) - _SHORTEST_MATCH
    return _append_item(stream, tail, 1, content | length - _LONG_MATCH << 16, 2 + (length >= _LONG_MATCH))


@inline
def append_literals(stream: Bytes, tail: Tail, source: Bytes) -> Tail:
    for at in range(len(source)):
        tail = _append_item(stream, tail, 0, load_u8(source, at), 1)
    return tail


@inline
def append_zeros(stream: Bytes, tail: Tail, count: int) -> Tail:
    left = count
    while left:
        if left == count or left < _SHORTEST_MATCH:
            tail, left = _append_item(stream, tail, 0, 0, 1), left - 1
        else:
            length = min(left, _LONGEST_MATCH)
            tail, left = _append_match(stream, tail, 1, length), left - length
    return tail


@inline
def _item_bytes(source: Bytes, at: int, is_match: int) -> int:
    return 1 + is_match + (is_match & (load_u8(source, at) & _LONG_MARK == _LONG_MARK))


@inline
def count_items(source: Bytes) -> int:
    """Count the items of a stream that is known to be sound."""
    at = items = kinds = 0
    while at < len(source):
        if items & _ITEMS_PER_CONTROL - 1 == 0:
            kinds, at = load_u8(source, at), at + 1
        at, items, kinds = at + _item_bytes(source, at, kinds & 1), items + 1, kinds >> 1
    return items


@inline
def append_stream(stream: Bytes, tail: Tail, source: Bytes, items: int) -> Tail:
    """Append a sound stream that has this many items."""
    at = kinds = 0
    for number in range(items):
        if number & _ITEMS_PER_CONTROL - 1 == 0:
            kinds, at = load_u8(source, at), at + 1
        size = _item_bytes(source, at, kinds & 1)
        content = load_u8(source, at) | load_u8(source, at + size // 2) << 8
        content |= load_u8(source, at + size - 1) << 16
        tail, at, kinds = _append_item(stream, tail, kinds & 1, content, size), at + size, kinds >> 1
    return tail


@inline
def tail_after(tail: Tail, length: int, items: int) -> Tail:
    """Return the length and items that `append_stream` would give, without the stream's bytes."""
    saved = _control_bytes(tail[1]) + _control_bytes(items) - _control_bytes(tail[1] + items)
    return tail[0] + length - saved, tail[1] + items, tail[2]


@kernel
def compress(source: Bytes, stream: Bytes, scratch: Buffer) -> Tail:
    """Compress up to LONGEST_INPUT_BYTES. Each position takes the longest of its few nearest matches."""
    fill_bytes(scratch, 0, _CHAINS, 0xFF)
    tail, at, hashed_end = EMPTY, 0, len(source) - 3  # A hash loads four bytes.
    while at < hashed_end:
        candidate, most = _remember(source, at, scratch), min(len(source) - at, _LONGEST_MATCH)
        length = distance = 0
        for _ in range(_MOST_TRIES):
            if candidate == _NO_POSITION:
                break
            found = _common_bytes(source, candidate, at, most)
            length, distance = max(length, found), choose(found > length, at - candidate, distance)
            candidate = load_u16(scratch, _CHAINS + 2 * candidate)
        if length < _SHORTEST_MATCH:
            tail, at = _append_item(stream, tail, 0, load_u8(source, at), 1), at + 1
            continue
        for covered in range(at + 1, min(at + min(length, _LONG_MATCH), hashed_end)):
            _remember(source, covered, scratch)
        tail, at = _append_match(stream, tail, distance, length), at + length
    return append_literals(stream, tail, source[at:])


@inline
def _remember(source: Bytes, at: int, scratch: Buffer) -> int:
    """Put a position at the head of the chain for its first three bytes, and return the former head."""
    head = 2 * (((load_u32(source, at) & 0xFFFFFF) * _HASH_FACTOR & 0xFFFFFFFF) >> 32 - _HASH_BITS)
    earlier = load_u16(scratch, head)
    store_u16(scratch, _CHAINS + 2 * at, earlier)
    store_u16(scratch, head, at)
    return earlier


@inline
def _common_bytes(source: Bytes, earlier: int, at: int, most: int) -> int:
    length = 0
    while length + 8 <= most:
        difference = load_i64(source, earlier + length) ^ load_i64(source, at + length)
        if difference:
            return length + (trailing_zeros(difference) >> 3)
        length += 8
    while length < most and load_u8(source, earlier + length) == load_u8(source, at + length):
        length += 1
    return length
