"""Gives a GIN index's TIDs their new values, and checks them against the table."""

import numpy as np

from pagelab.storage.format import gin
from pagelab.storage.format.faults import Damage
from pagelab.storage.format.gin import PACKED_OFFSET_BITS, PACKED_OFFSET_MASK
from pagelab.storage.format.tid import OFFSET_MASK
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_i64, load_u8, store_u8, store_u64
from pagelab.storage.relations.lost_rows import proves_loss
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.carried_index import block_and_offset, mismatch
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.gin.new_entries import Batch
from pagelab.storage.rewrite.gin.old_index import BATCH_KEYS, BATCH_TIDS, Entries
from pagelab.storage.rewrite.results import RewrittenHeap
from pagelab.storage.rewrite.tid_map import GONE, RowCounts, new_tid


class ListRenumbering:
    """A row has any number of entries, so a digest cannot show that none is missing. Each row gets a bit."""

    def __init__(self, context: RewriteContext, index: Relation, heap: RewrittenHeap) -> None:
        self._index, self._heap = index, heap
        self._most_old_offset = context.source.geometry.max_rows_per_page
        most_tids = BATCH_TIDS + context.source.geometry.block_size + context.geometry.block_size
        self._live, self._gone = np.empty((2, most_tids), np.int64)
        self._ends = np.empty(BATCH_KEYS, np.int64)
        self._most_offset = int(heap.tid_map.page_rows.max())
        self._marks = np.zeros(len(heap.tid_map.page_rows) * self._most_offset // 8 + 1, np.uint8)
        self.indexed_rows = 0
        self.possible_loss: Damage | None = None

    def apply(self, entries: Entries, held: Integers) -> Batch:
        """Return the entries with the new TIDs of live rows. The first key gets `held` before its own."""
        self._live[: len(held)] = held
        ends = self._ends[: len(entries.ends)]
        live, gone = _renumber_lists(
            entries.packed_tids, entries.ends, *self._heap.tid_map, self._live, len(held), ends, self._gone
        )
        if gone:
            self._require_line_pointers(self._gone[:gone])
        if self.indexed_rows < self._heap.size.rows:
            self.indexed_rows += _mark_rows(self._live[:live], self._most_offset, self._marks)
        return Batch(entries.data, entries.keys, ends, self._live[:live], entries.goes_on)

    def require_every_row(self) -> None:
        if (rows := self._heap.size.rows) != self.indexed_rows:
            raise mismatch(f"It has entries for {self.indexed_rows:,} live rows, and the table has {rows:,}.")

    def _require_line_pointers(self, tids: Integers) -> None:
        offsets = tids & OFFSET_MASK
        if offsets.min() == 0 or offsets.max() > self._most_old_offset:
            tid = int(tids[(offsets == 0) | (offsets > self._most_old_offset)][0])
            raise mismatch(f"It has an entry for row {block_and_offset(tid)}, which no page can have.")
        pointers = self._heap.line_pointers
        if proves_loss(damage := pointers.loss_shown_by(self._index, tids)):
            pointers.require_whole(damage)
        self.possible_loss = self.possible_loss or damage


@kernel
def _renumber_lists(
    old: Integers,
    old_ends: Integers,
    blocks: Integers,
    page_rows: RowCounts,
    gone_tree: Bytes,
    live: Integers,
    live_count: int,
    live_ends: Integers,
    gone: Integers,
) -> tuple[int, int]:
    """Append each key's new packed TIDs to `live`, and put the old TIDs of the other rows in `gone`.

    Return the lengths of both.
    """
    start = gone_count = 0
    for key in range(len(old_ends)):
        for index in range(start, old_ends[key]):
            tid = gin.unpack(load_i64(old, 8 * index))
            new = new_tid(tid, blocks, page_rows, gone_tree)
            store_u64(live, 8 * live_count, gin.pack(new))
            store_u64(gone, 8 * gone_count, tid)
            live_count += new != GONE
            gone_count += new == GONE
        start, live_ends[key] = old_ends[key], live_count
    return live_count, gone_count


@kernel
def _mark_rows(packed_tids: Integers, most_offset: int, marks: Bytes) -> int:
    """Set the bit of each row, and return how many were not set before."""
    count = 0
    for index in range(len(packed_tids)):
        packed = load_i64(packed_tids, 8 * index)
        bit = (packed >> PACKED_OFFSET_BITS) * most_offset + (packed & PACKED_OFFSET_MASK) - 1
        byte = load_u8(marks, bit >> 3)
        count += ~byte >> (bit & 7) & 1
        store_u8(marks, bit >> 3, byte | 1 << (bit & 7))
    return count
