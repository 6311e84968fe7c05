"""Rows and index entries pass between kernels as *items*: a position in a buffer and a length, packed.

Items start on 8-byte boundaries, and the buffer reaches to the boundary after each.
"""

import numpy as np
from numpy.typing import NDArray

from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, load_u16, store_u16
from pagelab.storage.tidstore.addresses import OFFSET_BITS

Integers = NDArray[np.int64]

LENGTH_BITS = 16
LENGTH_MASK = (1 << LENGTH_BITS) - 1
TID_BYTES = 6


@inline
def item(position: int, length: int) -> int:
    return position << LENGTH_BITS | length


@inline
def item_position(packed: int) -> int:
    return packed >> LENGTH_BITS


@inline
def item_length(packed: int) -> int:
    return packed & LENGTH_MASK


@inline
def load_tid(data: Bytes, at: int) -> int:
    """On disk, the high half of the block number comes first."""
    return (load_u16(data, at) << 16 | load_u16(data, at + 2)) << OFFSET_BITS | load_u16(data, at + 4)


@inline
def store_tid(data: Bytes, at: int, tid: int) -> None:
    store_u16(data, at, tid >> 16 + OFFSET_BITS)
    store_u16(data, at + 2, tid >> OFFSET_BITS)
    store_u16(data, at + 4, tid)


@inline
def tid_word(tid: int) -> int:
    """As on disk, in the low six bytes. The processor stalls on loading a word that was stored in pieces."""
    return tid >> 16 + OFFSET_BITS | tid & 0xFFFF0000 | (tid & 0xFFFF) << 32
