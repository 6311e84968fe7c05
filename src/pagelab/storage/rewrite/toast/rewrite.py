"""Rewrites a TOAST table or pg_largeobject: its chunks are sorted, cut anew, and indexed on the way."""

import functools
import threading
from collections.abc import Iterator

import numpy as np

from pagelab.errors import Corrupt
from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage.files.forks import Extent
from pagelab.storage.format import faults, pglz_writer
from pagelab.storage.format.btree import T_INFO
from pagelab.storage.format.faults import RESTORE_HINT, fault
from pagelab.storage.format.items import LENGTH_BITS, LENGTH_MASK
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.relations.lost_rows import LinePointers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree.new_tree import TreeBuilder
from pagelab.storage.rewrite.context import HEAP_BATCH_BYTES, RewriteContext, Runner
from pagelab.storage.rewrite.destination import TooLarge
from pagelab.storage.rewrite.heap.new_heap import NewHeap
from pagelab.storage.rewrite.heap.new_pages import list_tids
from pagelab.storage.rewrite.heap.old_heap import read_live_rows
from pagelab.storage.rewrite.results import HeapSize
from pagelab.storage.rewrite.toast import chunk_cutter as cutter
from pagelab.storage.rewrite.toast import large_objects
from pagelab.storage.rewrite.toast.chunk_records import CHUNK_KEY_BYTES, HEADER_BYTES, KEY, record_chunks
from pagelab.storage.rewrite.toast.value_ids import ValueIds
from pagelab.storage.sort import ExternalSort, Records

_ENTRY_BYTES = 16  # An index entry has a header, the value's id and the chunk's number.
_PIECES_BYTES = 512 << 10


class Chunks:
    """Rewrites one relation of chunks. It takes records from any thread, then writes them once."""

    def __init__(
        self, context: RewriteContext, relation: Relation, work_mem_bytes: int, temporary: str | None
    ) -> None:
        self.relation = relation
        self.value_ids = ValueIds(context.source, relation)
        self.line_pointers = LinePointers(context.source, relation)
        self.has_unclaimed_chunks = False
        self._context = context
        self._make_sort = functools.partial(
            ExternalSort, KEY, work_mem_bytes, directory=temporary, progress=lambda _: context.tick(0)
        )
        self._sort: ExternalSort | None = None  # Most TOAST tables are empty, and need none.
        self._lock = threading.Lock()
        self._read_bytes = 0
        self._is_toast = relation.kind == "toast table"
        old, new = context.source.control, context.geometry
        self._old_bytes = old.toast_chunk_bytes if self._is_toast else old.large_object_chunk_bytes
        self._new_bytes = new.toast_chunk_bytes if self._is_toast else new.large_object_chunk_bytes

    def close(self) -> None:
        if self._sort:
            self._sort.close()

    def take_ids(self, count: int) -> Integers:
        with self._lock:
            return self.value_ids.take(count)

    def add(self, records: Records) -> None:
        with self._lock:
            self._sort = self._sort or self._make_sort()
            self._sort.add(records)

    def read(self, runner: Runner, only_values: Integers | None = None) -> None:
        """Add the old chunks to the sort. This counts as half of the progress, and writing as the rest."""
        extents = self._context.batches_of(self.relation)
        self._read_bytes = sum(
            runner(functools.partial(self._record_batch, extent, only_values) for extent in extents)
        )

    def write(self, path: str, indexes: list[TreeBuilder]) -> HeapSize:
        """Write the relation and its indexes. Call it after `read`, and after rewriting the owning table."""
        heap, size = NewHeap(self._context, self.relation, path), HeapSize(0, 0)
        for data, rows in self._new_rows(self._read_bytes / 2):
            page_rows = heap.plan(rows)
            heap.write(data, rows, page_rows, size.blocks)
            tids = np.empty(len(rows), np.int64)
            list_tids(page_rows, size.blocks, tids)
            for index in indexes:
                index.add(*_index_entries(data, rows), tids)
            size = HeapSize(size.blocks + len(page_rows), size.rows + len(rows))
        heap.finish()
        return size

    def _record_batch(self, extent: Extent, only_values: Integers | None) -> int:
        live = read_live_rows(self._context, extent)
        self.line_pointers.add(live.batch)
        if only_values is not None:
            values = live.batch.first_columns(live.rows >> LENGTH_BITS)
            live = live._replace(rows=live.rows[np.isin(values, only_values)])
        records = np.empty(int((live.rows & LENGTH_MASK).sum()), np.uint8)
        bounds = np.empty(len(live.rows) + 1, np.int64)
        keeps_payload = self._context.destination.keeps_pages or not self._is_toast
        damaged = record_chunks(live.data, live.rows, self._old_bytes, keeps_payload, records, bounds)
        if damaged >= 0:
            live.fail(damaged, fault(faults.BAD_CHUNK, 0))
        if self._is_toast:
            self.add(Records(records, bounds))
        else:
            self._add_pieces(records, bounds)
        self._context.tick(len(live.data) / 2)
        return len(live.data)

    def _add_pieces(self, chunks: Bytes, chunk_bounds: Integers) -> None:
        """Add chunks of large objects to the sort, as pieces that each lie within one new chunk."""
        workspace = (
            np.empty(self._old_bytes, np.uint8),
            np.empty(pglz_writer.most_stream_bytes(self._old_bytes), np.uint8),
            np.empty(pglz_writer.SCRATCH_BYTES, np.uint8),
        )
        pieces = np.empty(_PIECES_BYTES, np.uint8)
        bounds = np.empty(_PIECES_BYTES // HEADER_BYTES + 1, np.int64)
        keeps_payload = self._context.destination.keeps_pages
        while len(chunk_bounds) > 1:
            outcome, taken, count = large_objects.make_pieces(
                chunks, chunk_bounds, self._new_bytes, keeps_payload, workspace, pieces, bounds
            )
            chunk_bounds = chunk_bounds[taken:]
            if outcome not in (cutter.DONE, cutter.FULL):
                raise self._large_object_failure(outcome, cutter.header_of(chunks, int(chunk_bounds[0]))[0])
            self.add(Records(pieces, bounds[: count + 1]))
            self._context.tick(0)

    def _new_rows(self, progress_bytes: float) -> Iterator[tuple[Bytes, Integers]]:
        if self._sort is None:
            return
        state = np.zeros(large_objects.STATE_LENGTH, np.int64)
        state[[cutter.VALUE, cutter.CHUNK_VALUE]] = cutter.NOTHING
        data, chunk = np.empty(HEAP_BATCH_BYTES, np.uint8), np.empty(self._new_bytes, np.uint8)
        rows = np.empty(len(data) // cutter.SHORTEST_ROW_BYTES, np.int64)
        stream = np.empty(pglz_writer.most_stream_bytes(self._new_bytes), np.uint8)
        piece_bytes, total = min(self._old_bytes, self._new_bytes), self._sort.summary.records
        for batch in self._sort.batches():
            bounds = batch.bounds
            while len(bounds) > 1:
                if self._is_toast:
                    outcome, taken = cutter.cut_toast(batch.data, bounds, state, chunk, data, rows)
                else:
                    outcome, taken = large_objects.join_pieces(
                        batch.data, bounds, state, chunk, data, rows, stream, piece_bytes
                    )
                if outcome == cutter.FULL:
                    yield data, rows[: state[cutter.ROWS]]
                    state[[cutter.ROWS, cutter.USED]] = 0
                elif outcome == cutter.INCOMPLETE:
                    raise _incomplete(state)
                elif outcome != cutter.DONE:
                    raise self._large_object_failure(outcome, int(state[cutter.VALUE]))
                bounds = bounds[taken:]
            self._context.tick(progress_bytes * len(batch) / total)
        if state[cutter.RECEIVED] != state[cutter.EXPECTED]:
            raise _incomplete(state)
        self.has_unclaimed_chunks = bool(state[cutter.UNCLAIMED])
        if self._is_toast:
            cutter.end_chunk(state, chunk, data, rows)
        else:
            large_objects.end_chunk(state, chunk, data, rows, stream)
        yield data, rows[: state[cutter.ROWS]]

    def _large_object_failure(self, outcome: int, value: int) -> Corrupt | TooLarge:
        if outcome == cutter.TOO_LONG:
            end = large_objects.LAST_CHUNK_NUMBER * self._new_bytes
            return TooLarge(
                f"large object {value} is too long",
                detail=f"At this block size it can have {end:,} bytes at most.",
                hint="Truncate or unlink it, or choose a larger block size.",
            )
        detail = "A chunk is duplicated, or cannot be decompressed."
        return Corrupt(f"large object {value} is damaged", detail=detail, hint=RESTORE_HINT)


def _incomplete(state: Integers) -> Corrupt:
    return Corrupt(
        f"TOAST value {state[cutter.VALUE]} is incomplete",
        detail=f"A row in block {state[cutter.POINTER_BLOCK]} points at {state[cutter.EXPECTED]:,} "
        f"bytes; the chunks that follow in order have {state[cutter.RECEIVED]:,}.",
        hint="The server cannot read that value either. Restore it, or delete or update the row.",
    )


def _index_entries(data: Bytes, rows: Integers) -> tuple[Bytes, Integers]:
    entries = np.empty((len(rows), 2), np.int64)
    entries[:, 0] = _ENTRY_BYTES << 8 * T_INFO
    entries[:, 1] = data.view(np.int64)[((rows >> LENGTH_BITS) + ROW_HEADER_BYTES) // CHUNK_KEY_BYTES]
    keys = np.arange(len(rows)) * _ENTRY_BYTES << LENGTH_BITS | _ENTRY_BYTES
    return entries.reshape(-1).view(np.uint8), keys
