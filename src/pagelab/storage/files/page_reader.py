"""Reads and checks pages in batches, into buffers that are reused."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.forks import Extent, split
from pagelab.storage.files.read_only import open_read_only
from pagelab.storage.format import faults
from pagelab.storage.format.faults import Damage, DamagedBlock, fault_kind, fault_reason, fault_subject
from pagelab.storage.format.heap_tuple import T_HOFF
from pagelab.storage.format.page import Faults, check_pages, lp_len, lp_off
from pagelab.storage.kernels.raw import Bytes
from pagelab.storage.visibility.heap_scan import COUNT_COLUMNS, Counts, scan_pages
from pagelab.storage.visibility.transaction_status import INVALID_XID
from pagelab.storage.visibility.tuple_state import LIVE

# Smaller batches would fit a core's own cache, but then threads spend their time waiting for the GIL.
BATCH_BYTES = 2 << 20
_ADVICE_BYTES = 1 << 20  # Linux shortens longer read-ahead requests.
_TORN_READ_TRIES = 3


class HeapRules(NamedTuple):
    """What the heap scan must know of a relation: the size of its special area, and its xmin horizon."""

    special_bytes: int = 0
    horizon: int = INVALID_XID


class Batch(NamedTuple):
    """Views of a reader's buffers, with one row for each page. They are valid until it reads again.

    `states` and `counts` are filled only for a heap.
    """

    extent: Extent
    pages: Bytes
    faults: Faults
    states: Bytes
    counts: Counts

    @property
    def is_sound(self) -> bool:
        return not np.count_nonzero(self.faults)

    def live_spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return where each live row starts and ends, in bytes from the start of the batch."""
        indexes, offsets = (self.states == LIVE).nonzero()
        pointers: Any = self.pages[:, PAGE_HEADER_BYTES:].view(np.uint32)[indexes, offsets - 1]
        starts = indexes * self.pages.shape[1] + lp_off(pointers)
        return starts, starts + lp_len(pointers)

    def first_columns(self, starts: NDArray[np.int64], skipped: int = 0) -> NDArray[np.int64]:
        """Return the OID or integer that each row begins with, or the one after `skipped` others."""
        content = self.pages.reshape(-1)
        words = (starts + content[starts + T_HOFF]) // 4 + skipped
        return content.view(np.uint32).take(words, mode="clip").astype(np.int64)


class PageReader:
    """Reads pages for one thread, and owns that thread's buffers."""

    def __init__(
        self, directory: DataDirectory, *, ignore_checksums: bool = False, batch_bytes: int = BATCH_BYTES
    ) -> None:
        self._directory = directory
        self._has_checksums = directory.control.checksum_version != 0 and not ignore_checksums
        self._geometry = geometry = directory.geometry
        self._capacity = capacity = batch_bytes >> geometry.block_shift
        self._pages = np.empty((capacity, geometry.block_size), np.uint8)
        self._faults = np.empty(capacity, np.int64)
        self._states = np.empty((capacity, geometry.max_rows_per_page + 1), np.uint8)
        self._counts = np.empty((capacity, COUNT_COLUMNS), np.int64)

    def batches(self, extent: Extent, heap: HeapRules | None = None) -> Iterator[Batch]:
        """Yield the extent's pages. A damaged page raises no error, and is noted in its batch's `faults`."""
        descriptor = open_read_only(extent.file)
        if descriptor is None:
            if self._directory.is_running:
                return
            raise DamagedBlock(Damage(extent.file, extent.first_block, "The file is missing."))
        try:
            for part in split([extent], self._capacity):
                # A page that a running server is writing can be read torn.
                for _ in range(_TORN_READ_TRIES if self._directory.is_running else 1):
                    batch = self._read(descriptor, part)
                    self._examine(batch, heap)
                    if not self._directory.is_running or batch.is_sound:
                        break
                yield batch
        finally:
            os.close(descriptor)

    def sound_batches(self, extent: Extent, heap: HeapRules | None = None) -> Iterator[Batch]:
        """Yield the extent's pages, and raise DamagedBlock at the first damaged one."""
        for batch in self.batches(extent, heap):
            for damage in self.damage(batch):
                raise DamagedBlock(damage)
            yield batch

    def damage(self, batch: Batch) -> Iterator[Damage]:
        for index in batch.faults.nonzero()[0].tolist():
            code = int(batch.faults[index])
            subject: object = fault_subject(code)
            if fault_kind(code) == faults.LOG_SEGMENT_MISSING:
                subject = self._directory.log_cache.path(fault_subject(code))
            yield Damage(batch.extent.file, batch.extent.first_block + index, fault_reason(code, subject))

    def _read(self, descriptor: int, extent: Extent) -> Batch:
        count = read_blocks(descriptor, extent, self._pages, may_shrink=self._directory.is_running)
        return Batch(
            extent, self._pages[:count], self._faults[:count], self._states[:count], self._counts[:count]
        )

    def _examine(self, batch: Batch, heap: HeapRules | None) -> None:
        directory, geometry = self._directory, self._geometry
        check_pages(batch.pages, batch.extent.first_block, geometry, self._has_checksums, batch.faults)
        if heap is None:
            return
        is_retry = False
        while not is_retry or self._load_wanted_segments(batch.faults):
            scan_pages(
                batch.pages,
                heap.special_bytes,
                heap.horizon,
                directory.history,
                directory.log_cache.logs,
                geometry,
                batch.states,
                batch.counts,
                batch.faults,
                is_retry,
            )
            is_retry = True

    def _load_wanted_segments(self, codes: Faults) -> bool:
        if not np.count_nonzero(codes):
            return False
        wanted = {
            fault_subject(code)
            for code in codes[codes.nonzero()].tolist()
            if fault_kind(code) == faults.LOG_SEGMENT_WANTED
        }
        for key in wanted:
            self._directory.log_cache.load(key)
        return bool(wanted)


def read_blocks(descriptor: int, extent: Extent, pages: Bytes, *, may_shrink: bool = False) -> int:
    """Read an extent into the first rows of `pages`, and return the number of blocks read."""
    space, block_size = pages[: extent.blocks].data.cast("B"), pages.shape[1]
    filled, start = 0, extent.first_in_file * block_size
    try:
        while filled < len(space) and (got := os.preadv(descriptor, [space[filled:]], start + filled)):
            filled += got
        reason = "" if may_shrink else "The file shrank while it was being read."
    except OSError as error:
        reason = f"Reading failed: {error.strerror}."
    count: int = filled // block_size
    if count < extent.blocks and reason:
        raise DamagedBlock(Damage(extent.file, extent.first_block + count, reason))
    return count


def read_ahead(extents: Iterable[Extent], block_size: int) -> None:
    """Ask the operating system to start reading these extents, without waiting for them."""
    for file, in_file in itertools.groupby(extents, lambda extent: extent.file):
        if (descriptor := open_read_only(file)) is None:
            continue
        try:
            for part in split(in_file, _ADVICE_BYTES // block_size):
                start, length = part.first_in_file * block_size, part.blocks * block_size
                os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)
