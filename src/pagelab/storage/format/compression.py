"""Decompresses values in pglz and lz4. Damaged input never leads to an access out of bounds."""

from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, copy_bytes, load_i64, load_u8, load_u16, store_u8, store_u64

PGLZ, LZ4 = 0, 1
SIZE_BITS = 30  # A compressed value's header has the raw size in these bits, and the method above.

_PGLZ_SHORTEST_MATCH, _LZ4_SHORTEST_MATCH = 3, 4
_NIBBLE = 0x0F  # A length of this value is continued in the next byte.


@kernel
def expand(method: int, source: Bytes, target: Bytes) -> bool:
    """Decompress `source` into `target`, and tell whether it filled `target` exactly."""
    if method == PGLZ:
        return _expand_pglz(source, target)
    return method == LZ4 and _expand_lz4(source, target)


@inline
def _expand_pglz(source: Bytes, target: Bytes) -> bool:
    at = done = 0
    kinds = 1  # Each bit says whether an item is a match. The highest set bit marks the end of the bits.
    while at < len(source) and done < len(target):
        if kinds == 1:
            kinds, at = load_u8(source, at) | 0x100, at + 1
            continue
        first = load_u8(source, at)
        if kinds & 1:
            is_long = first & _NIBBLE == _NIBBLE
            tag_bytes = 3 if is_long else 2
            if at + tag_bytes > len(source):
                return False
            distance = first >> 4 << 8 | load_u8(source, at + 1)
            length = (first & _NIBBLE) + _PGLZ_SHORTEST_MATCH + (load_u8(source, at + 2) if is_long else 0)
            if not _repeat(target, done, distance, length):
                return False
            at, done = at + tag_bytes, done + length
        else:
            store_u8(target, done, first)
            at, done = at + 1, done + 1
        kinds >>= 1
    return at == len(source) and done == len(target)


@inline
def _expand_lz4(source: Bytes, target: Bytes) -> bool:
    at = done = 0
    while at < len(source):
        token = load_u8(source, at)
        literals, at = _lz4_length(source, at + 1, token >> 4)
        if at + literals > len(source) or done + literals > len(target):
            return False
        copy_bytes(target, done, source, at, literals)
        at, done = at + literals, done + literals
        if at + 2 > len(source):
            break
        distance = load_u16(source, at)
        length, at = _lz4_length(source, at + 2, token & _NIBBLE)
        if not _repeat(target, done, distance, length + _LZ4_SHORTEST_MATCH):
            return False
        done += length + _LZ4_SHORTEST_MATCH
    return at == len(source) and done == len(target)


@inline
def _lz4_length(source: Bytes, at: int, length: int) -> tuple[int, int]:
    goes_on = length == _NIBBLE
    while goes_on and at < len(source):
        length, goes_on, at = length + load_u8(source, at), load_u8(source, at) == 0xFF, at + 1
    return length, at


@inline
def _repeat(target: Bytes, at: int, distance: int, length: int) -> bool:
    """Copy a match from earlier output. It may overlap its own output, so no step exceeds the distance."""
    if not 0 < distance <= at or at + length > len(target):
        return False
    if distance >= 8 and at + length + 8 <= len(target):
        for position in range(at, at + length, 8):
            store_u64(target, position, load_i64(target, position - distance))
        return True
    for position in range(at, at + length):
        store_u8(target, position, load_u8(target, position - distance))
    return True
