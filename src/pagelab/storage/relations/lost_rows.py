"""Finds the rows that a table has lost, by checking its pages against everything that refers to them.

A file that was cut short, or a page that became zeros, looks sound by itself: VACUUM shortens files, and a
table grows by pages of zeros. Indexes and the visibility map prove a loss. Other signs only suggest one.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.forks import VISIBILITY_FORK
from pagelab.storage.files.page_reader import Batch, PageReader
from pagelab.storage.format.faults import NO_FAULT, Damage, DamagedBlock
from pagelab.storage.format.page import (
    LP_UNUSED,
    PD_FLAGS,
    PD_HAS_FREE_LINES,
    Faults,
    is_new,
    line_pointer,
    line_pointer_count,
    lp_flags,
)
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u16
from pagelab.storage.relations.index_entries import read_entries
from pagelab.storage.relations.relation import Relation
from pagelab.storage.tidstore import TidStore

# These values stand in for a page's number of line pointers.
ALL_ZEROS = -1
_UNREADABLE = 0x7FFF  # The page is reported as damaged already, so any TID may lead to it.


class RowsLost(DamagedBlock):
    """Rows are missing from `table`. Another relation, such as an index, may have revealed it."""

    def __init__(self, table: Relation, damage: Damage) -> None:
        super().__init__(damage)
        self.table = table
        self.message = f"rows are missing from {damage.place}"
        self.args = (self.message,)


class SuspectedLoss(Damage):
    """A GIN entry leads to no line pointer, but it may only be one that VACUUM missed.

    A VACUUM that makes several passes over the indexes empties the pending list only in the first. So it can
    free the line pointer of a row that was inserted and rolled back meanwhile, and leave its entries behind.
    A crash can also leave entries on pages that no link leads to.
    """


class LinePointers:
    """The line pointers that a table has. Any thread may add pages; ask only after all have been added."""

    def __init__(self, directory: DataDirectory, table: Relation) -> None:
        self.table = table
        self._directory = directory
        self._fork = directory.forks.find(str(table.path))
        self._counts = np.full(self._fork.blocks, _UNREADABLE, np.int16)
        self._unused: TidStore | None = None  # Most tables have no unused line pointer, and need no store.
        self._lock = threading.Lock()

    @property
    def blocks(self) -> int:
        return len(self._counts)

    @property
    def zero_blocks(self) -> Integers:
        return np.flatnonzero(self._counts == ALL_ZEROS)

    def add(self, batch: Batch) -> None:
        first_block = batch.extent.first_block
        unused = np.empty(batch.states.size, np.int64)
        count = _count_line_pointers(
            batch.pages, batch.faults, first_block, self._counts[first_block:], unused
        )
        if count:
            with self._lock:
                self._unused = TidStore() if self._unused is None else self._unused
                self._unused.add(unused[:count])

    def loss_shown_by(self, index: Relation, tids: Integers) -> Damage | None:
        """Describe one of these index entries that leads to no line pointer, if there is one."""
        position = _first_beyond(tids, self._counts)
        if position < 0 and self._unused is not None:
            position = next(iter(np.flatnonzero(self._unused.contains(tids)).tolist()), -1)
        if position < 0:
            return None
        if index.access_method != "gin":
            return self._loss_of_row(index, int(tids[position]))
        # VACUUM never zeroes a page, so entries that it missed cannot explain one amid pages that are in use.
        if len(proofs := tids[np.isin(tids >> OFFSET_BITS, self._inner_zero_blocks)]):
            return self._loss_of_row(index, int(proofs[0]))
        return SuspectedLoss(**vars(self._loss_of_row(index, int(tids[position]))))

    def loss_shown_by_whole(self, index: Relation, reader: PageReader) -> Damage | None:
        """Read all of the index, and describe an entry that leads to no line pointer."""
        found = None
        for entries in read_entries(self._directory, reader, index):
            if proves_loss(found := stronger_evidence(found, self.loss_shown_by(index, entries.tids))):
                break
        return found

    def loss_shown_by_visibility_map(self, reader: PageReader) -> Damage | None:
        """Describe the first all-visible block that is missing or all zeros. The server never leaves one."""
        blocks_per_page = self._directory.geometry.map_blocks_per_page
        fork = self._directory.forks.find(f"{self.table.path}{VISIBILITY_FORK}", required=False)
        for batch in (batch for extent in fork.extents for batch in reader.batches(extent)):
            batch.pages[batch.faults != NO_FAULT] = 0  # That is how the server reads a damaged map page.
            first_block = batch.extent.first_block * blocks_per_page
            block = first_marked_and_missing(batch.pages, first_block, self._counts)
            if block >= 0:
                return self._loss(block, f"The visibility map marks block {block} as all-visible")
        return None

    def require_whole(self, damage: Damage | None) -> None:
        if damage:
            raise RowsLost(self.table, damage)

    @functools.cached_property
    def _inner_zero_blocks(self) -> Integers:
        """Leave out the zero pages at the end, which the table may have regrown after a truncation."""
        blocks = self.zero_blocks
        return np.extract(blocks != np.arange(self.blocks - len(blocks), self.blocks), blocks)

    def _loss_of_row(self, index: Relation, tid: int) -> Damage:
        block, offset = divmod(tid, 1 << OFFSET_BITS)
        return self._loss(block, f'Index "{index.name}" has an entry for row ({block},{offset})')

    def _loss(self, block: int, evidence: str) -> Damage:
        if (extent := self._fork.extent_of(block)) is None:
            reason = f"{evidence}, but the table ends after {self.blocks:,} blocks: its file was truncated."
            return Damage(self._fork.last_file, block, reason)
        if self._counts[block] == ALL_ZEROS:
            return Damage(extent.file, block, f"{evidence}, but the page is all zeros.")
        return Damage(extent.file, block, f"{evidence}, but the page has no such row.")


def proves_loss(evidence: Damage | None) -> bool:
    return evidence is not None and not isinstance(evidence, SuspectedLoss)


def stronger_evidence(first: Damage | None, second: Damage | None) -> Damage | None:
    return second if first is None or (proves_loss(second) and not proves_loss(first)) else first


def weak_sign_of_loss(
    pointers: LinePointers, indexes: Iterable[Relation], count_unclaimed_values: Callable[[], int]
) -> str | None:
    """Describe what suggests that a table has lost rows, where no index can tell for certain.

    `count_unclaimed_values` counts the values in the table's TOAST table that no row points at.
    """
    table = pointers.table
    if any(index.has_every_row for index in indexes):
        return None
    # A crash empties an unlogged table and leaves its relpages as it was.
    if pointers.blocks < table.recorded_blocks and table.persistence != "unlogged":
        return (
            f'It has {pointers.blocks:,} blocks in "{table.path}", but pg_class.relpages records '
            f"{table.recorded_blocks:,}. The file may have been cut short, unless statistics were restored."
        )
    # VACUUM FULL and CLUSTER leave unclaimed values behind if a snapshot still needs deleted rows.
    was_rewritten = os.path.basename(str(table.path)) != str(table.oid)
    if (not was_rewritten or len(pointers.zero_blocks)) and (count := count_unclaimed_values()):
        return f"Its TOAST table holds values that no row points at: {count:,}. Their rows may be lost."
    return None


@kernel
def _count_line_pointers(
    pages: Bytes, page_faults: Faults, first_block: int, counts: NDArray[np.int16], unused: Integers
) -> int:
    """Fill `counts` for each page and `unused` with the TIDs of unused line pointers. Return their number."""
    total = 0
    for number in range(len(pages)):
        page = pages[number]
        if page_faults[number] != NO_FAULT:
            continue
        counts[number] = ALL_ZEROS if is_new(page) else line_pointer_count(page)
        if load_u16(page, PD_FLAGS) & PD_HAS_FREE_LINES:
            for offset in range(1, line_pointer_count(page) + 1):
                if lp_flags(line_pointer(page, offset)) == LP_UNUSED:
                    unused[total] = first_block + number << OFFSET_BITS | offset
                    total += 1
    return total


@kernel
def _first_beyond(tids: Integers, counts: NDArray[np.int16]) -> int:
    """Return the position of the first TID beyond the table's end or its page's line pointers, or -1."""
    for position in range(len(tids)):
        block = tids[position] >> OFFSET_BITS
        if not 0 <= block < len(counts) or tids[position] & OFFSET_MASK > counts[block]:
            return position
    return -1


@kernel
def first_marked_and_missing(map_pages: Bytes, first_block: int, counts: NDArray[np.int16]) -> int:
    """Return the first block that has a bit in the map but is beyond the table's end or all zeros, or -1."""
    block = first_block
    for number in range(len(map_pages)):
        for marks in map_pages[number, PAGE_HEADER_BYTES:]:
            for within in range(4 if marks else 0):
                is_missing = block + within >= len(counts) or counts[block + within] == ALL_ZEROS
                if is_missing and marks >> 2 * within & 3:
                    return block + within
            block += 4
    return -1
