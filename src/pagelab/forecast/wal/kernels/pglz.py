"""Finds how short pglz would make a page image. There is no library for that format."""

from pagelab.forecast.wal.kernels.records import Rows
from pagelab.forecast.wal.kernels.tables import NONE, scrambled
from pagelab.storage import Bytes, kernel, load_u8, load_u32

HASH_SLOTS = 4096

_FARTHEST, _SHORTEST, _LONGEST_IN_TWO_BYTES, _LONGEST = 4095, 3, 17, 273
_MOST_TRIES = 24


@kernel
def pglz_bytes(image: Bytes, newest: Rows, older: Rows) -> int:
    """Take the longest recent match at each step. `newest` and `older` are room for chains of positions."""
    for slot in range(HASH_SLOTS):
        newest[slot] = NONE
    at = bits = 0
    while at < len(image):
        best, tries = 1, 0
        earlier = newest[scrambled(load_u32(image, at)) % HASH_SLOTS] if at + 4 <= len(image) else NONE
        while earlier != NONE and at - earlier <= _FARTHEST and tries < _MOST_TRIES:
            length, most = 0, min(_LONGEST, len(image) - at)
            while length < most and load_u8(image, earlier + length) == load_u8(image, at + length):
                length += 1
            best, earlier, tries = max(best, length), older[earlier], tries + 1
        best = best if best >= _SHORTEST else 1
        bits += 1 + (8 if best == 1 else 16 if best <= _LONGEST_IN_TWO_BYTES else 24)
        for passed in range(at, min(at + best, len(image) - 3)):
            slot = scrambled(load_u32(image, passed)) % HASH_SLOTS
            older[passed], newest[slot] = newest[slot], passed
        at += best
    return bits // 8 + 1
