"""Kernels pass tuples and values as *items*: a position in a buffer and a length, packed in one integer.

Items start on 8-byte boundaries, and the buffer reaches to the boundary after each.
"""

from pagelab.storage.kernels.jit import inline

LENGTH_BITS = 16
LENGTH_MASK = (1 << LENGTH_BITS) - 1


@inline
def item(position: int, length: int) -> int:
    return position << LENGTH_BITS | length


@inline
def item_position(packed: int) -> int:
    return packed >> LENGTH_BITS


@inline
def item_length(packed: int) -> int:
    return packed & LENGTH_MASK
