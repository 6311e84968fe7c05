"""Manages the one array that holds a whole tree: a header, then pieces allocated from the bottom up.

Pieces refer to each other by position in the array, so it means the same at any address and in any
process. A freed piece waits on a list for the next request of its size class.
"""

from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, fill_bytes, load_i64, store_u64
from pagelab.storage.tidstore.tid_arrays import MAX_OFFSET

WORD = 8
NOTHING = 0  # The word at 0 is always 0, so reading from NOTHING gives NOTHING and needs no branch.

# A bitmap's size class is its length in words. The node classes follow.
MAX_BITMAP_WORDS = MAX_OFFSET // 64 + 1
FIRST_NODE_CLASS = MAX_BITMAP_WORDS + 1
_SIZE_CLASSES = FIRST_NODE_CLASS + 5

# The header's fields, a word each.
IS_RANKED = 8
ROOT = 16
ROOT_SHIFT = 24  # How far to shift a block number for the byte that the root decides on.
MEMBERS = 32
TOP = 40  # Nothing from here on is in use.
FREE_LISTS = 48
HEADER_BYTES = FREE_LISTS + WORD * _SIZE_CLASSES


@kernel
def reset(tree: Bytes) -> None:
    fill_bytes(tree, ROOT, HEADER_BYTES - ROOT, 0)
    store_u64(tree, TOP, HEADER_BYTES)


@inline
def allocate(tree: Bytes, size_class: int, size_bytes: int) -> int:
    """Return the position of a new piece, or NOTHING if the array has no room."""
    free_list = FREE_LISTS + WORD * size_class
    at = load_i64(tree, free_list)
    if at != NOTHING:
        store_u64(tree, free_list, load_i64(tree, at))
        return at
    at = load_i64(tree, TOP)
    if at + size_bytes > len(tree):
        return NOTHING
    store_u64(tree, TOP, at + size_bytes)
    return at


@inline
def release(tree: Bytes, size_class: int, at: int) -> None:
    free_list = FREE_LISTS + WORD * size_class
    store_u64(tree, at, load_i64(tree, free_list))
    store_u64(tree, free_list, at)
