"""A TID is a block number and an offset. Kernels hold it as one integer, `block << 16 | offset`."""

from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, load_u16, store_u16

OFFSET_BITS = 16
OFFSET_MASK = (1 << OFFSET_BITS) - 1
TID_BYTES = 6  # A TID takes this much on disk.


@inline
def load_tid(data: Bytes, at: int) -> int:
    """Read a TID. On disk, the high half of the block number comes first."""
    return (load_u16(data, at) << 16 | load_u16(data, at + 2)) << OFFSET_BITS | load_u16(data, at + 4)


@inline
def store_tid(data: Bytes, at: int, tid: int) -> None:
    store_u16(data, at, tid >> 16 + OFFSET_BITS)
    store_u16(data, at + 2, tid >> OFFSET_BITS)
    store_u16(data, at + 4, tid)


@inline
def tid_word(tid: int) -> int:
    """Return the six on-disk bytes as one word, since loading a word stored in pieces stalls the CPU."""
    return tid >> 16 + OFFSET_BITS | tid & 0xFFFF0000 | (tid & 0xFFFF) << 32
