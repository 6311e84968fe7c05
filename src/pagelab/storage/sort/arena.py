"""Holds records in memory. They lie back to back from the arena's bottom, and entries grow from its top.

An entry is a word of the key and a `place`: the record's position and length. Positions rise in order
of arrival, so the place is also the tie-breaker that makes the sort stable.
"""

from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.sort.keys import MAX_RECORD_BYTES, KeyLayout, key_word

ENTRY_BYTES = 16
WORD, PLACE = range(2)  # The columns of an array of entries.

_LENGTH_BITS = MAX_RECORD_BYTES.bit_length()
MAX_ARENA_BYTES = 1 << 63 - _LENGTH_BITS

# In a run a record follows its length: one byte, or this mark and three more.
_LONG_FRAME = 0xFF
MAX_FRAME_HEADER_BYTES = 4

_PREFETCH_RECORDS = 16
_CACHE_LINE_BYTES = 64


@inline
def position_of(place: int) -> int:
    return place >> _LENGTH_BITS


@inline
def length_of(place: int) -> int:
    return place & MAX_RECORD_BYTES


@inline
def read_frame(data: Bytes, at: int) -> tuple[int, int]:
    """Return the position and length of the record whose frame starts here."""
    length = raw.load_u8(data, at)
    if length != _LONG_FRAME:
        return at + 1, length
    return at + MAX_FRAME_HEADER_BYTES, raw.load_u32(data, at) >> 8


@inline
def write_frame(target: Bytes, at: int, source: Bytes, source_at: int, length: int) -> int:
    """Write a record with its length, and return the end. There must be room for the longest header."""
    is_long = length >= _LONG_FRAME
    raw.store_u32(target, at, length << 8 | _LONG_FRAME if is_long else length)
    at += MAX_FRAME_HEADER_BYTES if is_long else 1
    raw.copy_bytes(target, at, source, source_at, length)
    return at + length


@kernel
def append(
    arena: Bytes, bottom: int, top: int, data: Bytes, bounds: Integers, key: KeyLayout
) -> tuple[int, int, int]:
    """Take as many records as fit between `bottom` and `top`.

    Return their number, their bytes and the length of the longest.
    """
    count, longest, first = 0, 0, bounds[0]
    while count < len(bounds) - 1 and bounds[count + 1] - first + ENTRY_BYTES * (count + 1) <= top - bottom:
        count += 1
    raw.copy_bytes(arena, bottom, data, first, bounds[count] - first)
    for index in range(count):
        at, length = bottom + bounds[index] - first, bounds[index + 1] - bounds[index]
        top -= ENTRY_BYTES
        raw.store_u64(arena, top + 8 * WORD, key_word(key, arena, at, length, 0))
        raw.store_u64(arena, top + 8 * PLACE, at << _LENGTH_BITS | length)
        longest = max(longest, length)
    return count, bounds[count] - first, longest


@inline
def _fetch_ahead(arena: Bytes, entries: Integers, index: int) -> None:
    """Prefetch the records that come next, since sorted entries point all over the arena."""
    place = entries[min(index + _PREFETCH_RECORDS, len(entries) - 1), PLACE]
    at, length = position_of(place), length_of(place)
    raw.prefetch(arena, at)
    raw.prefetch(arena, at + min(length, _CACHE_LINE_BYTES))
    raw.prefetch(arena, at + min(length, 2 * _CACHE_LINE_BYTES))
    raw.prefetch(arena, at + min(length, 3 * _CACHE_LINE_BYTES))


@kernel
def gather_frames(arena: Bytes, entries: Integers, target: Bytes) -> tuple[int, int]:
    """Frame the records of the first entries, as many as fit. Return their number and the bytes written."""
    count, used = 0, 0
    while count < len(entries):
        place = entries[count, PLACE]
        if used + MAX_FRAME_HEADER_BYTES + length_of(place) > len(target):
            break
        _fetch_ahead(arena, entries, count)
        used = write_frame(target, used, arena, position_of(place), length_of(place))
        count += 1
    return count, used


@kernel
def gather_records(arena: Bytes, entries: Integers, data: Bytes, bounds: Integers) -> int:
    """Fill a batch with the records of the first entries, and count them."""
    count, used = 0, 0
    while count < min(len(entries), len(bounds) - 1):
        place = entries[count, PLACE]
        if used + length_of(place) > len(data):
            break
        _fetch_ahead(arena, entries, count)
        raw.copy_bytes(data, used, arena, position_of(place), length_of(place))
        used += length_of(place)
        count += 1
        bounds[count] = used
    return count
