"""Turns segments into batches of decoded block references, and notes where WAL is missing or damaged."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.errors import Refused
from pagelab.forecast.wal.kernels import records
from pagelab.forecast.wal.segments import (
    LONG_HEADER_BYTES,
    SHORT_HEADER_BYTES,
    Segment,
    WalFormat,
    format_lsn,
    read_format,
)
from pagelab.progress import Step, report_progress
from pagelab.storage import Bytes, aligned
from pagelab.text.user_files import read_chunks

_XLP_FIRST_IS_CONTRECORD, _XLP_FIRST_IS_OVERWRITE_CONTRECORD = 0x1, 0x8
_PAGE_HEADER = np.dtype(
    [
        ("magic", "<u2"),
        ("flags", "<u2"),
        ("timeline", "<u4"),
        ("lsn", "<i8"),
        ("continued", "<u4"),
        ("_", "<u4"),
    ]
)
_BATCH_REFERENCES = 8192


@dataclass(frozen=True)
class Gap:
    """A stretch of WAL that is missing or damaged, between two stretches that were read."""

    start_lsn: str
    end_lsn: str


class Batch(NamedTuple):
    content: Bytes  # The references say where their images and data lie in this.
    references: NDArray[Any]
    follows_gap: bool  # Much WAL is missing before it, which may have held checkpoints.


class _Pages(NamedTuple):
    """Consecutive valid WAL pages."""

    position: int
    content: Bytes  # It has no page headers.
    record_starts: NDArray[np.int64]  # The positions where a reader can begin: each page's first record.
    overwrites: bool  # A crash cut off the record before these pages, and the server wrote on without it.
    segment_end: int


class WalStream:
    """Reads the records that start at `start_lsn` or later and end by `end_lsn`."""

    def __init__(self, wal_format: WalFormat, segments: list[Segment], start_lsn: int, end_lsn: int) -> None:
        self._format = wal_format
        self._segments = [
            each for each in segments if start_lsn - wal_format.segment_bytes < each.lsn < end_lsn
        ]
        self._start, self._end = wal_format.position_of(start_lsn), wal_format.position_of(end_lsn)
        self._references = np.zeros(_BATCH_REFERENCES, records.REFERENCE)
        self._totals = np.zeros(1, records.TOTALS)
        self._next: int | None = None  # The position of the record that should follow the last one read.
        self._follows_gap = False
        self.gaps: list[Gap] = []
        self.unreadable: list[Refused] = []
        self.timelines: set[int] = set()

    @property
    def totals(self) -> Any:
        return self._totals[0]

    def batches(self) -> Iterator[Batch]:
        """Yield batches, each of which is valid until the next is asked for."""
        unfinished: list[Bytes] = []  # The pieces of a record that goes on in later pages.
        position, missing_bytes, expected = 0, 0, None
        for pages in self._read_ahead():
            if pages.overwrites and pages.position == expected:
                self._next = pages.position
            if pages.position == expected and unfinished and not pages.overwrites:
                unfinished.append(pages.content)
                missing_bytes -= len(pages.content)
            elif len(pages.record_starts):
                position, missing_bytes = int(pages.record_starts[0]), 0
                unfinished = [pages.content[position - pages.position :]]
            else:
                unfinished = []
            expected = pages.position + len(pages.content)
            if not unfinished or missing_bytes > 0:
                continue
            content = np.concatenate(unfinished) if len(unfinished) > 1 else unfinished[0]
            at, outcome = yield from self._decode(content, position, pages)
            if outcome == records.PAST_END:
                return
            unfinished = [content[at:]] if outcome == records.NEEDS_MORE and at < len(content) else []
            missing_bytes = int(self.totals["missing_bytes"])
            position += at

    def _decode(
        self, content: Bytes, position: int, pages: _Pages
    ) -> Generator[Batch, None, tuple[int, int]]:
        """Yield the batches in `content`. Return how far it was decoded, and why no further."""
        at = 0
        while True:
            first, seen = at, int(self.totals["seen_records"])
            outcome, at, count = records.decode_records(
                content,
                at,
                position,
                self._start,
                self._end,
                self._format.major.has_wal_compression_methods,
                records.CRC_TABLES,
                self._references,
                self._totals,
            )
            if self.totals["seen_records"] > seen:
                self._note_progress(position + first, position + at)
            if count:
                yield Batch(content, self._references[:count], self._follows_gap)
                self._follows_gap = False
            if outcome == records.SWITCHED:
                self._next = pages.segment_end
            if outcome == records.INVALID and len(
                later := pages.record_starts[pages.record_starts > position + at]
            ):
                at = int(later[0]) - position
            elif outcome != records.BATCH_FULL:
                return at, outcome

    def _note_progress(self, start: int, end: int) -> None:
        if self._next is not None and max(self._next, self._start) < start:
            self.gaps.append(Gap(*(format_lsn(self._format.lsn_of(each)) for each in (self._next, start))))
            self._follows_gap |= start - self._next > self._format.segment_bytes // 2
        self._next = end

    def _read_ahead(self) -> Iterator[_Pages]:
        """Read and decompress on another thread, one piece ahead."""
        pieces = (
            (number, pages) for number, each in enumerate(self._segments) for pages in self._pages_of(each)
        )
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, pieces, None)
            while piece := coming.result():
                coming = pool.submit(next, pieces, None)
                report_progress(Step("Reading WAL", piece[0], len(self._segments)))
                yield piece[1]

    def _pages_of(self, segment: Segment) -> Iterator[_Pages]:
        lsn = segment.lsn
        for chunk in self._chunks_of(segment):
            if lsn == segment.lsn and (found := read_format(chunk[:LONG_HEADER_BYTES])):
                if np.frombuffer(chunk, _PAGE_HEADER, 1)[0]["lsn"] != lsn:
                    return  # It was recycled, and still has its old content.
                if found != self._format:
                    raise Refused(
                        f'the WAL segment "{segment.path}" is from another cluster than the ones before it',
                        hint="Move each cluster's segments into a directory of their own.",
                    )
                self.timelines.add(segment.timeline)
            yield from self._valid_pages(chunk, lsn)
            lsn += len(chunk)

    def _chunks_of(self, segment: Segment) -> Iterator[bytes]:
        try:
            yield from read_chunks(segment.path, "the WAL segment")
        except Refused as error:
            # A compressed partial segment has no end yet, and a running server removes old segments.
            if ".partial" not in segment.path.name and segment.path.exists():
                self.unreadable.append(error)

    def _valid_pages(self, chunk: bytes, lsn: int) -> Iterator[_Pages]:
        size = self._format.wal_block_size
        pages = np.frombuffer(chunk + bytes(-len(chunk) % size), np.uint8).reshape(-1, size)
        headers = pages[:, :SHORT_HEADER_BYTES].copy().view(_PAGE_HEADER)[:, 0]
        lsns = lsn + size * np.arange(len(pages))
        is_valid = (headers["magic"] == self._format.major.wal_page_magic) & (headers["lsn"] == lsns)
        overwrites = is_valid & (headers["flags"] & _XLP_FIRST_IS_OVERWRITE_CONTRECORD != 0)
        continued = np.where(headers["flags"] & _XLP_FIRST_IS_CONTRECORD, headers["continued"], 0)
        cuts = [
            0,
            *(np.flatnonzero((is_valid[1:] != is_valid[:-1]) | overwrites[1:]) + 1).tolist(),
            len(pages),
        ]
        segment_end = self._format.position_of(
            lsn - lsn % self._format.segment_bytes + self._format.segment_bytes
        )
        for first, end in pairwise(cuts):
            if not is_valid[first]:
                continue
            is_long = lsns[first] % self._format.segment_bytes == 0
            long_part = LONG_HEADER_BYTES - SHORT_HEADER_BYTES if is_long else 0
            position = self._format.position_of(int(lsns[first]))
            page_ends = position - long_part + (size - SHORT_HEADER_BYTES) * np.arange(1, end - first + 1)
            starts = np.append(position, page_ends[:-1]) + aligned(continued[first:end].astype(np.int64))  # type: ignore[arg-type]
            content = pages[first:end, SHORT_HEADER_BYTES:].flatten()[long_part:]
            yield _Pages(position, content, starts[starts < page_ends], bool(overwrites[first]), segment_end)
