"""Maps a row's old TID to its new one, in a few bytes for each block and none for each row.

Rows keep their order. So it is enough to know where each old block's first live row went, how many line
pointers before a given one are gone, and how many rows each new page has.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, choose, load_i64, load_u16, popcount, prefetch
from pagelab.storage.tidstore.leaves import count_below, has_offset
from pagelab.storage.tidstore.lookup import leaf_of
from pagelab.storage.visibility.heap_scan import LIVE_ROWS, Counts

RowCounts = NDArray[np.uint16]  # The number of rows on each new page.

GONE = -1  # This stands in for the new TID of a row that is not live.
KILLED = 1 << 48  # This bit is added to an old TID whose index entry is marked as dead.

_COUNT_SHIFT = 48  # A block's start holds its first new TID, and above that its count of line pointers.
_TID_MASK = (1 << _COUNT_SHIFT) - 1
_START, _LEAF = range(2)
_BLOCK_BYTES = 16
_MASK_OFFSETS = 64  # With fewer line pointers, a block has a plain mask in place of its leaf.
_USUAL_STEPS = 2  # A row is usually at most this many new pages after the first row of its old block.
_PADDING = np.zeros(1, np.uint16)  # The start of a block without live rows may lie just past the end.
_LOOK_AHEAD = 16
_WORD_MASK = (1 << 64) - 1


class TidMap(NamedTuple):
    blocks: Integers  # For each old block: its start, and in the same cache line its leaf of `gone`.
    page_rows: RowCounts  # This is the number of rows on each new page.
    gone: Bytes  # A frozen TidStore of the line pointers that lead to no live row.

    @classmethod
    def of(cls, starts: list[Integers], page_rows: list[RowCounts], gone: Bytes) -> "TidMap":
        blocks, first_block = np.empty((sum(map(len, starts)), 2), np.int64), 0
        for part in starts:
            _add_blocks(blocks, first_block, part, gone)
            first_block += len(part)
        return cls(blocks, np.concatenate([*page_rows, _PADDING]), gone)


class TidDigest(NamedTuple):
    """Summarizes a set of new TIDs. An index that has each row once has the same digest as its table."""

    count_of_rows: int = 0
    digest: int = 0

    def plus(self, count: int, digest: int) -> "TidDigest":
        return TidDigest(self.count_of_rows + count, self.digest + digest & _WORD_MASK)


@inline
def digest_of(tid: int) -> int:
    return tid * tid  # A plain sum would let a missing row and a doubled one cancel more often.


@kernel
def digest_pages(page_rows: RowCounts, first_block: int) -> int:
    digest = 0
    for index in range(len(page_rows)):
        for offset in range(1, np.int64(page_rows[index]) + 1):
            digest += digest_of(first_block + index << OFFSET_BITS | offset)
    return digest


@kernel
def record_starts(
    counts: Counts, pointer_counts: Integers, page_rows: RowCounts, first_block: int, starts: Integers
) -> None:
    """Record the new TID at which each old page's rows start.

    They went to the pages from `first_block` on.
    """
    page = before = 0
    for index in range(len(counts)):
        while page < len(page_rows) and before >= page_rows[page]:
            page, before = page + 1, before - page_rows[page]
        starts[index] = pointer_counts[index] << _COUNT_SHIFT | first_block + page << OFFSET_BITS | before
        before += counts[index, LIVE_ROWS]


@kernel
def _add_blocks(blocks: Integers, first_block: int, starts: Integers, gone: Bytes) -> None:
    for block in range(first_block, first_block + len(starts)):
        start, leaf = starts[block - first_block], leaf_of(gone, block)
        if start >> _COUNT_SHIFT < _MASK_OFFSETS:
            mask = 0
            for offset in range(1, (start >> _COUNT_SHIFT) + 1):
                mask |= has_offset(gone, leaf, offset) << offset
            leaf = mask
        blocks[block, _START], blocks[block, _LEAF] = start, leaf


@kernel
def renumber(tids: Integers, blocks: Integers, page_rows: RowCounts, gone: Bytes) -> tuple[int, int, int]:
    """Replace each old TID by the new one or GONE.

    Return how many are left, their digest, and a KILLED TID whose row is live, or 0. An index visits blocks
    at random, and whether a row is dead is unpredictable, so this loop prefetches and avoids branches.
    """
    count = digest = wrongly_killed = 0
    for index in range(len(tids)):
        if index + 2 * _LOOK_AHEAD < len(tids):
            _fetch_ahead(tids, index, blocks, page_rows)
        old = tids[index]
        new = tids[index] = new_tid(old & _TID_MASK, blocks, page_rows, gone)
        count, digest = count + (new != GONE), digest + choose(new != GONE, digest_of(new), 0)
        if (old >= KILLED) & (new != GONE):
            wrongly_killed = old & _TID_MASK
    return count, digest, wrongly_killed


@inline
def _fetch_ahead(tids: Integers, index: int, blocks: Integers, page_rows: RowCounts) -> None:
    """Prefetch in two steps, since an old block's start says which new pages will be needed."""
    prefetch(blocks, _BLOCK_BYTES * _block_of(load_i64(tids, 8 * (index + 2 * _LOOK_AHEAD))))
    nearer = _block_of(load_i64(tids, 8 * (index + _LOOK_AHEAD)))
    if nearer < len(blocks):
        prefetch(page_rows, 2 * _block_of(load_i64(blocks, _BLOCK_BYTES * nearer)))


@inline
def _block_of(word: int) -> int:
    return (word & _TID_MASK) >> OFFSET_BITS


@inline
def new_tid(tid: int, blocks: Integers, page_rows: RowCounts, gone: Bytes) -> int:
    block, offset = tid >> OFFSET_BITS, tid & OFFSET_MASK
    if block >= len(blocks):
        return GONE
    start, leaf = load_i64(blocks, _BLOCK_BYTES * block), load_i64(blocks, _BLOCK_BYTES * block + 8 * _LEAF)
    if not 0 < offset <= start >> _COUNT_SHIFT:
        return GONE
    if start >> _COUNT_SHIFT < _MASK_OFFSETS:
        is_gone, gone_before = leaf >> offset & 1 != 0, popcount(leaf << _MASK_OFFSETS - offset)
    else:
        is_gone, gone_before = has_offset(gone, leaf, offset), count_below(gone, leaf, offset)
    page = _block_of(start)
    offset = choose(is_gone, 0, (start & OFFSET_MASK) + offset - gone_before)
    for _ in range(_USUAL_STEPS):
        rows = load_u16(page_rows, 2 * page)
        page, offset = page + (offset > rows), choose(offset > rows, offset - rows, offset)
    while offset > load_u16(page_rows, 2 * page):
        page, offset = page + 1, offset - load_u16(page_rows, 2 * page)
    return choose(is_gone, GONE, page << OFFSET_BITS | offset)
