"""Rewrites a table. Batches run in parallel: each waits only to learn the block where the previous ends."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pagelab.storage.files.forks import Extent
from pagelab.storage.format import faults
from pagelab.storage.format.faults import fault
from pagelab.storage.format.heap_tuple import HEAP_HASEXTERNAL
from pagelab.storage.format.items import LENGTH_BITS, LENGTH_MASK
from pagelab.storage.format.tuple_values import POINTER_BYTES, Column, layout_of
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.relations.lost_rows import LinePointers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.context import RewriteContext, Runner
from pagelab.storage.rewrite.heap.new_heap import NewHeap
from pagelab.storage.rewrite.heap.old_heap import LiveRows, read_live_rows, require_sound
from pagelab.storage.rewrite.heap.wide_rows import blank_rows, role_of, slim_rows
from pagelab.storage.rewrite.results import HeapFindings, HeapSize, RewrittenHeap, Unfit
from pagelab.storage.rewrite.tid_map import RowCounts, TidDigest, TidMap, digest_pages, record_starts
from pagelab.storage.rewrite.toast.chunk_records import HEADER_BYTES, assign_value_ids, record_pointers
from pagelab.storage.rewrite.toast.rewrite import Chunks
from pagelab.storage.sort import Records
from pagelab.storage.tidstore import TidStore

RowEdit = Callable[[Bytes, Integers], None]  # Changes fixed-width values of live rows in place.


class _Part(NamedTuple):
    page_rows: RowCounts
    starts: Integers
    gone: Integers
    rows: int
    digest: int
    findings: HeapFindings


@dataclass
class HeapRewrite:
    context: RewriteContext
    table: Relation
    columns: Sequence[Column]
    path: str
    toast: Chunks | None
    edit: RowEdit | None = None

    def run(self, runner: Runner) -> RewrittenHeap:
        heap = NewHeap(self.context, self.table, self.path)
        findings, tid_digest, gone = HeapFindings(), TidDigest(), None
        page_rows, starts = [], []
        line_pointers = LinePointers(self.context.source, self.table)
        for part in runner(self._jobs(heap, line_pointers)):
            page_rows.append(part.page_rows)
            starts.append(part.starts)
            tid_digest = tid_digest.plus(part.rows, part.digest)
            findings.add(part.findings)
            if len(part.gone):
                gone = TidStore() if gone is None else gone
                gone.add(part.gone)
        heap.finish()
        tree = _nothing_gone() if gone is None else gone.freeze()
        tid_map = TidMap.of(starts, page_rows, tree)
        size = HeapSize(sum(map(len, page_rows)), tid_digest.count_of_rows)
        return RewrittenHeap(size, findings, tid_map, tid_digest, line_pointers)

    @functools.cached_property
    def _layout(self) -> Integers:
        return layout_of(self.columns, lambda column: role_of(column, self.toast is not None))

    def _jobs(self, heap: NewHeap, line_pointers: LinePointers) -> Iterator[Callable[[], _Part]]:
        start: Future[int] = Future()
        start.set_result(0)
        for extent in self.context.batches_of(self.table):
            end: Future[int] = Future()
            yield functools.partial(self._rewrite_batch, heap, line_pointers, extent, start, end)
            start = end

    def _rewrite_batch(
        self, heap: NewHeap, line_pointers: LinePointers, extent: Extent, start: Future[int], end: Future[int]
    ) -> _Part:
        try:
            self.context.tick(0)
            live = read_live_rows(self.context, extent)
            line_pointers.add(live.batch)
            findings = self._prepare(live)
            page_rows = heap.plan(live.rows)
            first_block = start.result()
        except BaseException as error:
            end.set_exception(error)  # The next batch is waiting.
            raise
        end.set_result(first_block + len(page_rows))
        heap.write(live.data, live.rows, page_rows, first_block)
        starts = np.empty(extent.blocks, np.int64)
        record_starts(live.batch.counts, live.pointer_counts, page_rows, first_block, starts)
        self.context.tick(len(live.data))
        return _Part(
            page_rows,
            starts,
            live.gone.copy(),
            len(live.rows),
            digest_pages(page_rows, first_block),
            findings,
        )

    def _prepare(self, live: LiveRows) -> HeapFindings:
        """Edit the rows, make wide ones fit and record their TOAST pointers, before they are laid out."""
        findings, geometry = HeapFindings(), self.context.geometry
        if self.edit:
            self.edit(live.data, live.rows)
        if live.longest > geometry.max_row_bytes:
            self._slim(live, findings)
        if live.longest > geometry.toast_threshold_bytes and self.toast:
            lengths = live.rows & LENGTH_MASK
            long = lengths[lengths > geometry.toast_threshold_bytes]
            findings.inline_rows, findings.inline_bytes = len(long), int(long.sum())
        if live.infomasks & HEAP_HASEXTERNAL or findings.moved_values or self.context.seeks_lz4:
            findings.has_lz4 = self._record_pointers(live)
        return findings

    def _slim(self, live: LiveRows, findings: HeapFindings) -> None:
        most_bytes, lengths = self.context.geometry.max_row_bytes, live.rows & LENGTH_MASK
        long_bytes = int(lengths[lengths > most_bytes].sum())
        most_values = long_bytes // POINTER_BYTES
        records = np.empty(long_bytes + most_values * HEADER_BYTES, np.uint8)
        bounds, id_positions = np.empty((2, most_values + 1), np.int64)
        moved, damaged = slim_rows(
            live.data,
            live.rows,
            self._layout,
            most_bytes,
            self.toast.relation.oid if self.toast else 0,
            self.context.buffers.values,
            np.empty(most_bytes, np.uint8),
            records,
            bounds,
            id_positions,
        )
        if damaged >= 0:
            live.fail(damaged, fault(faults.BAD_VALUES, 0))
        if self.toast and moved:
            assign_value_ids(live.data, id_positions, records, bounds, self.toast.take_ids(moved))
            self.toast.add(Records(records, bounds[: moved + 1]))
        findings.moved_values = moved
        if len(unfit := np.flatnonzero(live.rows & LENGTH_MASK > most_bytes)):
            findings.unfit = Unfit(len(unfit), live.ctid_of(unfit[0]), int(live.rows[unfit[0]] & LENGTH_MASK))
            if self.table.is_system:
                findings.unfit_oids = live.batch.first_columns(live.rows[unfit] >> LENGTH_BITS).tolist()
            blank_rows(live.data, live.rows, most_bytes)

    def _record_pointers(self, live: LiveRows) -> bool:
        batch = live.batch
        records = np.empty(int((live.rows & LENGTH_MASK).sum()), np.uint8)
        count, has_lz4 = record_pointers(
            live.data,
            live.rows,
            batch.extent.first_block,
            self.context.source.geometry.block_shift,
            self._layout,
            self.toast.relation.oid if self.toast else -1,
            self.context.seeks_lz4,
            self.context.buffers.values,
            records,
            batch.faults,
        )
        require_sound(self.context.buffers.reader, batch)
        if self.toast and count:
            self.toast.add(Records(records, np.arange(count + 1) * HEADER_BYTES))
        return has_lz4


@functools.cache
def _nothing_gone() -> Bytes:
    return TidStore().freeze()
