"""Reads and checks one batch of an old heap, and lists its live rows."""

from typing import NamedTuple, NoReturn

import numpy as np

from pagelab.storage.files.forks import Extent
from pagelab.storage.files.page_reader import Batch, HeapRules, PageReader
from pagelab.storage.format.faults import Damage, DamagedBlock, fault_reason
from pagelab.storage.format.items import item_position
from pagelab.storage.format.page import line_pointer, line_pointer_count, lp_off
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.heap.live_rows import list_live_rows

_PLAIN_HEAP = HeapRules()


class LiveRows(NamedTuple):
    """The live rows of a batch, in the thread's buffers. They are valid until it reads again."""

    batch: Batch
    data: Bytes
    rows: Integers
    gone: Integers
    pointer_counts: Integers
    longest: int
    infomasks: int

    def ctid_of(self, index: int) -> tuple[int, int]:
        page_index, start = divmod(item_position(int(self.rows[index])), self.batch.pages.shape[1])
        page = self.batch.pages[page_index]
        offsets = range(1, line_pointer_count(page) + 1)
        offset = next(offset for offset in offsets if lp_off(line_pointer(page, offset)) == start)
        return self.batch.extent.first_block + page_index, offset

    def fail(self, index: int, code: int) -> NoReturn:
        raise DamagedBlock(Damage(self.batch.extent.file, self.ctid_of(index)[0], fault_reason(code, 0)))


def read_live_rows(context: RewriteContext, extent: Extent, rules: HeapRules = _PLAIN_HEAP) -> LiveRows:
    source, buffers = context.source, context.buffers
    [batch] = buffers.reader.sound_batches(extent, rules)
    rows, gone, longest, infomasks = list_live_rows(
        batch.pages,
        extent.first_block,
        batch.states,
        batch.counts,
        source.history,
        source.log_cache.logs,
        source.geometry,
        buffers.rows,
        buffers.gone,
        buffers.pointer_counts,
        batch.faults,
    )
    require_sound(buffers.reader, batch)
    data = batch.pages.reshape(-1)
    return LiveRows(
        batch, data, buffers.rows[:rows], buffers.gone[:gone], buffers.pointer_counts, longest, infomasks
    )


def require_sound(reader: PageReader, batch: Batch) -> None:
    if np.count_nonzero(batch.faults):
        raise DamagedBlock(next(reader.damage(batch)))
