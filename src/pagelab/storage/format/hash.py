"""The layout of hash indexes, in version 4.

Block 0 is the metapage. The buckets' primary pages are allocated in batches, called splitpoint phases. After
each batch come the *spare* pages that were added until the next one: overflow pages, and the bitmap pages
that record which of those are in use. An entry holds a TID and a 32-bit hash code, and never the key.
"""

import struct
from typing import NamedTuple

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import choose, leading_zeros

SPECIAL_BYTES = 16
# These are offsets in the special area.
HASHO_PREVBLKNO, HASHO_NEXTBLKNO, HASHO_BUCKET, HASHO_FLAG, HASHO_PAGE_ID = 0, 4, 8, 12, 14
LH_OVERFLOW_PAGE, LH_BUCKET_PAGE, LH_BITMAP_PAGE, LH_META_PAGE = 1, 2, 4, 8
LH_PAGE_TYPE, LH_BUCKET_BEING_POPULATED = 0x0F, 0x10
PAGE_ID = 0xFF80
NO_BLOCK = NO_BUCKET = 0xFFFFFFFF

ENTRY_BYTES, HASH_CODE = 16, 8  # The code follows the header of an index tuple, and padding follows the code.
INDEX_MOVED_BY_SPLIT_MASK = 0x2000

MAGIC, VERSION = 0x6440640, 4
MOST_PHASES = 98
META = struct.Struct(f"<2Id4H7I{MOST_PHASES}I")  # The block numbers of the bitmap pages follow it.

DEFAULT_FILLFACTOR = 75
_LEAST_FFACTOR = 10
_MOST_BITMAPS = 1024
_DOUBLINGS_IN_ONE_PHASE, _PHASE_BITS = 10, 2  # From 512 buckets on, each doubling takes four phases.


class Meta(NamedTuple):
    """The fields of the metapage that come before its arrays, under PostgreSQL's names."""

    magic: int
    version: int
    ntuples: float
    ffactor: int
    bsize: int
    bmsize: int
    bmshift: int
    maxbucket: int
    highmask: int
    lowmask: int
    ovflpoint: int
    firstfree: int
    nmaps: int
    procid: int


@inline
def bucket_of(code: int, max_bucket: int, high_mask: int) -> int:
    return choose(code & high_mask > max_bucket, code & high_mask >> 1, code & high_mask)


@inline
def mask_covering(bucket: int) -> int:
    """Return the shortest mask of low bits that keeps all of a bucket's number. It has at least one bit."""
    return (1 << 64 - leading_zeros(bucket | 1)) - 1


@inline
def split_from(bucket: int) -> int:
    """Return the bucket whose split created this one."""
    return bucket & mask_covering(bucket) >> 1


@inline
def phase_of(bucket: int) -> int:
    """Return the splitpoint phase that allocates a bucket's primary page."""
    doubling = 64 - leading_zeros(bucket)
    if doubling < _DOUBLINGS_IN_ONE_PHASE:
        return doubling
    within = split_from(bucket) >> doubling - 1 - _PHASE_BITS
    return _DOUBLINGS_IN_ONE_PHASE + (doubling - _DOUBLINGS_IN_ONE_PHASE << _PHASE_BITS) + within


def buckets_through(phase: int) -> int:
    """Return the number of buckets that this phase and all before it allocate."""
    if phase < _DOUBLINGS_IN_ONE_PHASE:
        return 1 << phase
    doublings, within = divmod(phase - _DOUBLINGS_IN_ONE_PHASE, 1 << _PHASE_BITS)
    before = 1 << _DOUBLINGS_IN_ONE_PHASE + doublings - 1
    return before + (before >> _PHASE_BITS) * (within + 1)


@inline
def usable_bytes(block_size: int) -> int:
    return block_size - PAGE_HEADER_BYTES - SPECIAL_BYTES


@inline
def entries_per_page(block_size: int) -> int:
    return usable_bytes(block_size) // (ENTRY_BYTES + LINE_POINTER_BYTES)


def entries_per_bucket(block_size: int, fillfactor: int) -> int:
    """Return `ffactor`: the average number of entries in a bucket above which the server splits one."""
    return max(block_size * fillfactor // 100 // (ENTRY_BYTES + LINE_POINTER_BYTES), _LEAST_FFACTOR)


@inline
def bitmap_bytes(block_size: int) -> int:
    """Return the size of a bitmap, which is the largest power of two that fits a page."""
    return block_size // 2


def most_bitmaps(block_size: int) -> int:
    return min(block_size // 8, _MOST_BITMAPS)
