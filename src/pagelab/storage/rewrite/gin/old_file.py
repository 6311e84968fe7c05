"""Lets kernels read single pages of an old GIN index.

An index can have a posting tree for every few pages, and each is found only from the page that points to it.
Returning to Python for each would cost more than the work on its TIDs. So Python only opens the files.
"""

from typing import NamedTuple

from pagelab.geometry import Geometry
from pagelab.storage.format import faults, gin
from pagelab.storage.format.faults import NO_FAULT, fault
from pagelab.storage.format.page import page_fault, page_special
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.kernels.system_calls import read_at, will_need

# The fields of a file's state. BLOCK is the block that was last asked for, and so the place of a fault.
BLOCKS, SEGMENT_BLOCKS, HAS_CHECKSUMS, BLOCK, PAGES_READ, ADVICE_START, ADVICE_END = range(7)
STATE_LENGTH = 7

SEGMENT_WANTED = 1  # The kernel asks Python to open the segment that holds BLOCK, and to call again.
OPEN_SEGMENTS = 32  # A segment's slot is its number modulo this.
NO_SEGMENT = -1

_ADVICE_BYTES = 1 << 20  # Linux shortens longer read-ahead requests.


class OldFile(NamedTuple):
    state: Integers
    geometry: Geometry
    segments: Integers  # For each slot, the number of the segment that is open in it.
    descriptors: Integers
    visited: Bytes  # One bit for each block. Only one link may lead to each.


@kernel
def read_page(file: OldFile, block: int, page: Bytes) -> int:
    """Read and check a page that a link leads to. Return NO_FAULT, a fault or SEGMENT_WANTED."""
    state = file.state
    state[BLOCK] = block
    if not gin.META_BLOCK < block < state[BLOCKS]:
        return fault(faults.LINK_OUT_OF_INDEX, 0)
    descriptor, position = _place_of(file, block)
    if descriptor == NO_SEGMENT:
        return SEGMENT_WANTED
    if file.visited[block >> 3] >> (block & 7) & 1:
        return fault(faults.SECOND_LINK, 0)
    file.visited[block >> 3] |= 1 << (block & 7)
    state[PAGES_READ] += 1
    if read_at(descriptor, page, len(page), position) != len(page):
        return fault(faults.UNREADABLE_PAGE, 0)
    result = page_fault(page, block, file.geometry, state[HAS_CHECKSUMS] != 0)
    if result == NO_FAULT and page_special(page) != len(page) - gin.SPECIAL_BYTES:
        return fault(faults.BAD_GIN_PAGE, 0)
    return result


@inline
def expect_page(file: OldFile, block: int) -> None:
    """Note that a block will be read soon. Consecutive blocks are gathered until `start_read_ahead`."""
    state = file.state
    if (
        block != state[ADVICE_END]
        or block - state[ADVICE_START] >= _ADVICE_BYTES >> file.geometry.block_shift
    ):
        start_read_ahead(file)
        state[ADVICE_START] = block
    state[ADVICE_END] = block + 1


@kernel
def start_read_ahead(file: OldFile) -> None:
    state = file.state
    if state[ADVICE_END] > state[ADVICE_START]:
        descriptor, position = _place_of(file, state[ADVICE_START])
        if descriptor != NO_SEGMENT:
            will_need(
                descriptor, position, state[ADVICE_END] - state[ADVICE_START] << file.geometry.block_shift
            )
    state[ADVICE_START] = state[ADVICE_END]


@inline
def _place_of(file: OldFile, block: int) -> tuple[int, int]:
    """Return the descriptor of the block's file, or NO_SEGMENT, and the block's position in that file."""
    segment, within = divmod(block, file.state[SEGMENT_BLOCKS])
    slot = segment % OPEN_SEGMENTS
    descriptor = file.descriptors[slot] if file.segments[slot] == segment else NO_SEGMENT
    return descriptor, within << file.geometry.block_shift
