"""From a row's old address to its new one, in a few bytes for each block and none for each row.

Rows keep their order. So it is enough to know where each old block's first live row went, how many line
pointers before a given one are gone, and how many rows each new page has.
"""

from typing import NamedTuple

import numpy as np

from pagelab.storage.heap import LIVE_ROWS, Counts
from pagelab.storage.jit import inline, kernel
from pagelab.storage.raw import Bytes, prefetch
from pagelab.storage.rewrite.heap_pages import RowCounts
from pagelab.storage.rewrite.items import Integers
from pagelab.storage.tidstore.addresses import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.tidstore.leaves import count_below, has_offset
from pagelab.storage.tidstore.lookup import leaf_of

GONE = -1
KILLED = 1 << 48  # Added to an old address whose index entry is marked as dead.

_COUNT_SHIFT = 48  # A start has the old block's number of line pointers above the new address.
_TID_MASK = (1 << _COUNT_SHIFT) - 1
_LOOK_AHEAD = 16
_WORD_MASK = (1 << 64) - 1


class TidMap(NamedTuple):
    starts: Integers  # For each old block: the new block of its first live row, and the rows before it there.
    page_rows: RowCounts  # For each new block.
    gone: Bytes  # A frozen TidStore of the line pointers that lead to no live row.


class Census(NamedTuple):
    """Of a set of new addresses. An index that has each row once has the same census as its table."""

    count_of_rows: int = 0
    digest: int = 0

    def plus(self, count: int, digest: int) -> "Census":
        return Census(self.count_of_rows + count, self.digest + digest & _WORD_MASK)


@inline
def _digest_of(tid: int) -> int:
    return tid * tid  # A plain sum would let a missing row and a doubled one cancel more often.


@kernel
def digest_pages(page_rows: RowCounts, first_block: int) -> int:
    digest = 0
    for index in range(len(page_rows)):
        for offset in range(1, np.int64(page_rows[index]) + 1):
            digest += _digest_of(first_block + index << OFFSET_BITS | offset)
    return digest


@kernel
def record_starts(
    counts: Counts, pointer_counts: Integers, page_rows: RowCounts, first_block: int, starts: Integers
) -> None:
    """For a batch of old pages, whose rows went to the new pages from `first_block` on."""
    page = before = 0
    for index in range(len(counts)):
        while page < len(page_rows) and before >= page_rows[page]:
            page, before = page + 1, before - page_rows[page]
        starts[index] = pointer_counts[index] << _COUNT_SHIFT | first_block + page << OFFSET_BITS | before
        before += counts[index, LIVE_ROWS]


@kernel
def renumber(tids: Integers, starts: Integers, page_rows: RowCounts, gone: Bytes) -> tuple[int, int, int]:
    """Replace each old address by the new one or GONE.

    Returns how many are left, their digest, and a killed address that is live, or 0.
    """
    count = digest = wrongly_killed = 0
    for index in range(len(tids)):
        prefetch(starts, 8 * ((tids[min(index + _LOOK_AHEAD, len(tids) - 1)] & _TID_MASK) >> OFFSET_BITS))
        old = tids[index]
        new = tids[index] = _new_address(old & _TID_MASK, starts, page_rows, gone)
        if new != GONE:
            count, digest = count + 1, digest + _digest_of(new)
            if old & KILLED:
                wrongly_killed = old & _TID_MASK
    return count, digest, wrongly_killed


@inline
def _new_address(tid: int, starts: Integers, page_rows: RowCounts, gone: Bytes) -> int:
    block, offset = tid >> OFFSET_BITS, tid & OFFSET_MASK
    if block >= len(starts) or not 0 < offset <= starts[block] >> _COUNT_SHIFT:
        return GONE
    leaf = leaf_of(gone, block)
    if has_offset(gone, leaf, offset):
        return GONE
    start: int = starts[block] & _TID_MASK
    page, offset = start >> OFFSET_BITS, (start & OFFSET_MASK) + offset - count_below(gone, leaf, offset)
    while offset > page_rows[page]:
        page, offset = page + 1, offset - page_rows[page]
    return page << OFFSET_BITS | offset
