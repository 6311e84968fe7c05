"""Numbers the pages of a new GIN index, and gathers them for large writes.

A page gets its block when its left sibling is closed, and whole posting trees may follow before it is full.
So pages go into a window of consecutive blocks, which is written in one piece. The few pages that were still
open at that time are written over their places later.
"""

from typing import NamedTuple

import numpy as np

from pagelab.storage.format import gin
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, store_u16, store_u32
from pagelab.storage.rewrite.context import WRITE_BYTES

FIRST_BLOCK, NEXT_BLOCK, LATE_PAGES = range(3)  # These are the fields of the state.

# No more pages than this are open at once, or are numbered between two calls of `is_full`.
_SPARE_PAGES = 4 * gin.MOST_LEVELS


class NewFile(NamedTuple):
    state: Integers
    window: Bytes  # The pages from FIRST_BLOCK to NEXT_BLOCK.
    late_pages: Bytes  # The pages whose blocks lie before the window.
    late_blocks: Integers

    @classmethod
    def of(cls, block_size: int) -> "NewFile":
        pages = np.empty((WRITE_BYTES // block_size + 2 * _SPARE_PAGES, block_size), np.uint8)
        state = np.array([gin.META_BLOCK, gin.ROOT_BLOCK + 1, 0])
        return cls(state, pages[:-_SPARE_PAGES], pages[-_SPARE_PAGES:], np.empty(_SPARE_PAGES, np.int64))


@inline
def is_full(file: NewFile) -> bool:
    return bool(file.state[NEXT_BLOCK] - file.state[FIRST_BLOCK] >= len(file.window) - _SPARE_PAGES)


@inline
def new_block(file: NewFile) -> int:
    file.state[NEXT_BLOCK] += 1
    return int(file.state[NEXT_BLOCK] - 1)


@inline
def put_page(file: NewFile, block: int, page: Bytes, right_link: int, item_count: int, flags: int) -> None:
    """Fill in the special area of a finished page, and copy the page to where it will be written from."""
    state, special = file.state, len(page) - gin.SPECIAL_BYTES
    store_u32(page, special + gin.RIGHTLINK, right_link)
    store_u16(page, special + gin.MAXOFF, item_count)
    store_u16(page, special + gin.FLAGS, flags)
    if block >= state[FIRST_BLOCK]:
        copy_bytes(file.window[block - state[FIRST_BLOCK]], 0, page, 0, len(page))
    else:
        copy_bytes(file.late_pages[state[LATE_PAGES]], 0, page, 0, len(page))
        file.late_blocks[state[LATE_PAGES]] = block
        state[LATE_PAGES] += 1
