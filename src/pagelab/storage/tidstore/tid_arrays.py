"""Packs, unpacks and checks the arrays of TIDs that callers pass to a TidStore."""

import numpy as np
from numpy.typing import ArrayLike

from pagelab.errors import Refused
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Integers

MAX_BLOCK = (1 << 32) - 1
MAX_OFFSET = 8192  # As many line pointers as fill the largest page.


def pack_tids(blocks: ArrayLike, offsets: ArrayLike) -> Integers:
    """Pack block numbers and offsets as `block << 16 | offset`. They are broadcast as in NumPy."""
    high, low = _within(blocks, "block number", MAX_BLOCK), _within(offsets, "offset", OFFSET_MASK)
    try:
        return high << OFFSET_BITS | low
    except ValueError:
        raise Refused(
            "the block numbers and offsets do not pair up",
            detail=f"Their shapes are {high.shape} and {low.shape}.",
        ) from None


def unpack_tids(tids: ArrayLike) -> tuple[Integers, Integers]:
    """Split packed TIDs into block numbers and offsets."""
    packed = _integers(tids, "TID")
    return packed >> OFFSET_BITS, packed & OFFSET_MASK


def as_batch(tids: ArrayLike) -> Integers:
    """Return a flat, read-only array, so that each kernel is compiled for one type. int64 is not copied."""
    batch = _integers(tids, "TID")
    if batch.ndim > 1:
        raise Refused(
            f"TIDs must be a flat array, not one of shape {batch.shape}",
            hint="Make them with pack_tids(blocks, offsets).",
        )
    batch = np.require(batch, requirements=["C", "ALIGNED"]).reshape(-1)
    batch.flags.writeable = False
    return batch


def require_storable(tids: Integers) -> None:
    if (index := _first_unstorable(tids)) < len(tids):
        block, offset = unpack_tids(tids[index])
        raise Refused(
            f"({block},{offset}) is not a valid TID",
            detail=f"Blocks run from 0 to {MAX_BLOCK} and offsets from 1 to {MAX_OFFSET}.",
            hint="Make TIDs with pack_tids(blocks, offsets). Nothing was changed.",
        )


@kernel
def _first_unstorable(tids: Integers) -> int:
    for index, tid in enumerate(tids):
        if not (0 <= tid >> OFFSET_BITS <= MAX_BLOCK and 1 <= tid & OFFSET_MASK <= MAX_OFFSET):
            return index
    return len(tids)


def _integers(values: ArrayLike, what: str) -> Integers:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise Refused(
            f"each {what} must be a 64-bit integer", detail=f"The values are of type {array.dtype}."
        )
    if array.dtype == np.uint64:  # A plain cast would turn the largest values into the smallest.
        array = np.asarray(np.minimum(array, np.iinfo(np.int64).max))
    return array.astype(np.int64, copy=False)


def _within(values: ArrayLike, what: str, most: int) -> Integers:
    array = _integers(values, what)
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not 0 <= extreme <= most:
            raise Refused(f"{what} {extreme} is not between 0 and {most}")
    return array
