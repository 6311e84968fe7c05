"""Writes new pages into segment files with their checksums, or discards them when only sizes are wanted."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from pagelab.base.ownership import Ownership
from pagelab.base.units import format_size
from pagelab.errors import Refused
from pagelab.geometry import Geometry
from pagelab.pgdata.control import ClusterFormat
from pagelab.storage.files import forks
from pagelab.storage.files.small_files import FIRST_PAGE, PAGE_COUNT, packed_paths, write_files
from pagelab.storage.format.checksum import PD_CHECKSUM, page_checksum
from pagelab.storage.kernels.jit import kernel, variable
from pagelab.storage.kernels.raw import Bytes, Integers, store_u16

_START_WRITEBACK = 2
_EARLY_WRITEBACK_BYTES = 128 << 10  # Less than this is left to the final sync, which batches it better.
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class TooLarge(Refused):
    """A relation or a large object needs more blocks or chunks than the new block size can number."""


def require_addressable(blocks: int, geometry: Geometry) -> None:
    if blocks > forks.MOST_BLOCKS:
        raise TooLarge(
            "it needs more blocks than a relation can have",
            detail=f"At this block size the limit is {format_size(forks.MOST_BLOCKS * geometry.block_size)}.",
            hint="Partition the table, or choose a larger block size.",
        )


class Destination:
    """A destination that discards all pages. A `path` names the first segment of a fork."""

    keeps_pages = False

    def write(self, path: str, first_block: int, pages: Bytes) -> None:
        """Write pages from any thread, in any order. An empty array only creates the file."""

    def write_whole(self, paths: list[str], spans: Integers, pages: Bytes) -> None:
        """Write many small forks. Each row of `spans` has a fork's first page in `pages`, and its length."""

    def remove(self, path: str) -> None:
        """Remove all segments of a fork."""

    def write_scattered(self, path: str, blocks: Integers, pages: Bytes) -> None:
        for start, end in runs_of(blocks) if self.keeps_pages else ():
            self.write(path, int(blocks[start]), pages[start:end])


class Files(Destination):
    keeps_pages = True

    def __init__(self, cluster_format: ClusterFormat, has_checksums: bool, ownership: Ownership) -> None:
        self._geometry = Geometry.of(cluster_format.block_size)
        self._segment_blocks = cluster_format.segment_bytes // cluster_format.block_size
        self._has_checksums = has_checksums
        self._ownership = ownership
        # Starting a write to disk waits while the disk is busy, and the threads that make pages must not.
        self._flusher = ThreadPoolExecutor(1, "pagelab-flush")

    def close(self) -> None:
        """Stop the background writeback. The caller's sync must flush the rest."""
        self._flusher.shutdown(cancel_futures=True)

    def write(self, path: str, first_block: int, pages: Bytes) -> None:
        if self._has_checksums and len(pages):
            _set_checksums(pages, first_block, self._geometry)
        while True:
            segment, within = divmod(first_block, self._segment_blocks)
            part, pages = pages[: self._segment_blocks - within], pages[self._segment_blocks - within :]
            self._write_file(
                f"{path}.{segment}" if segment else path, within << self._geometry.block_shift, part
            )
            first_block += len(part)
            if not len(pages):
                return

    def write_whole(self, paths: list[str], spans: Integers, pages: Bytes) -> None:
        written, ownership = 0, self._ownership
        if paths and spans[:, PAGE_COUNT].max() <= self._segment_blocks:
            if self._has_checksums:
                _set_checksums_in_spans(pages, spans, self._geometry)
            written = write_files(packed_paths(paths), spans, pages, ownership, ownership.file_mode)
        for path, (first, count) in zip(paths[written:], spans[written:].tolist(), strict=True):
            self.write(path, 0, pages[first : first + count])

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)
            for segment in range(1, 1 << 32):
                os.unlink(f"{path}.{segment}")

    def _write_file(self, file: str, position: int, pages: Bytes) -> None:
        # Opened for each write, since a table can have more segments than a process may have open files.
        descriptor = self._ownership.open_for_writing(file)
        try:
            content, done = pages.reshape(-1).data, 0
            while done < len(content):
                done += os.pwrite(descriptor, content[done:], position + done)
            if done >= _EARLY_WRITEBACK_BYTES:
                self._flusher.submit(_start_writeback, file, position, done)
        except OSError as error:
            raise OSError(error.errno, error.strerror, file) from None
        finally:
            os.close(descriptor)


def _start_writeback(file: str, position: int, length: int) -> None:
    with open(file, "rb", buffering=0) as opened:
        _sync_file_range(opened.fileno(), position, length, _START_WRITEBACK)


def runs_of(blocks: Integers) -> list[tuple[int, int]]:
    """Return the start and end index of each run of consecutive block numbers."""
    if len(blocks) <= 1:
        return [(0, 1)] * len(blocks)
    breaks = (np.flatnonzero(blocks[1:] != blocks[:-1] + 1) + 1).tolist()
    return list(zip([0, *breaks], [*breaks, len(blocks)], strict=True))


@kernel
def _set_checksums(pages: Bytes, first_block: int, geometry: Geometry) -> None:
    for index in range(len(pages)):
        store_u16(pages[index], PD_CHECKSUM, page_checksum(pages[index], first_block + index, geometry))


@kernel
def _set_checksums_in_spans(pages: Bytes, spans: Integers, geometry: Geometry) -> None:
    for file in range(len(spans)):
        first = spans[file, FIRST_PAGE]
        _set_checksums(pages[first : first + spans[file, PAGE_COUNT]], variable(0), geometry)
