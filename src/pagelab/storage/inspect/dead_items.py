"""Lists the TIDs that VACUUM would collect from a table, to remove them from its indexes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pagelab.errors import Refused
from pagelab.progress import Progress, Step, report_progress
from pagelab.storage.catalog.cluster import Cluster
from pagelab.storage.files.forks import Extent, split
from pagelab.storage.files.page_reader import PageReader
from pagelab.storage.files.reader_threads import JOB_BYTES, run_jobs, thread_count
from pagelab.storage.inspect.vacuum_horizon import heap_rules
from pagelab.storage.relations.relation import Relation
from pagelab.storage.visibility.heap_scan import COUNT_COLUMNS, DEAD_ITEM, DEAD_ITEMS, DEAD_ROWS, LIVE_ROWS


@dataclass(frozen=True)
class DeadItems:
    """The dead items in a range of blocks. `blocks[i]` has `offsets[starts[i]:starts[i + 1]]`, ascending."""

    blocks: NDArray[np.uint32]  # The blocks that have dead items, ascending.
    starts: NDArray[np.int64]
    offsets: NDArray[np.uint16]
    scanned_blocks: int
    live_rows: int
    dead_rows: int  # As in `inspect`, this includes heap-only rows and those that VACUUM must keep.


def scan_dead_items(
    cluster: Cluster, table: Relation, *, jobs: int | None = None, progress: Progress | None = None
) -> Iterator[DeadItems]:
    """Yield a table's dead items in block order. The first damaged page raises `Corrupt`."""
    if table.path is None or not table.is_heap or table.kind == "sequence":
        raise Refused(
            f"{table.kind} {table.qualified_name} is not a heap table",
            hint="Name a table, a materialized view or a TOAST table.",
        )
    directory = cluster._directory
    rules = heap_rules(directory, table)
    fork = directory.forks.find(table.path)

    def scan(reader: PageReader, extent: Extent) -> DeadItems:
        counts = np.zeros((extent.blocks, COUNT_COLUMNS), np.int64)
        offsets = [np.empty(0, np.uint16)]
        for batch in reader.sound_batches(extent, rules):
            first = batch.extent.first_block - extent.first_block
            counts[first : first + len(batch.counts)] = batch.counts
            marked = np.flatnonzero(batch.states >= DEAD_ITEM)
            offsets.append((marked % batch.states.shape[1]).astype(np.uint16))
        pages = np.flatnonzero(counts[:, DEAD_ITEMS])
        return DeadItems(
            blocks=(pages + extent.first_block).astype(np.uint32),
            starts=np.concatenate([[0], counts[pages, DEAD_ITEMS].cumsum()]),
            offsets=np.concatenate(offsets),
            scanned_blocks=extent.blocks,
            live_rows=int(counts[:, LIVE_ROWS].sum()),
            dead_rows=int(counts[:, DEAD_ROWS].sum()),
        )

    done = 0
    with directory.reading():
        parts = split(fork.whole(), JOB_BYTES >> cluster.geometry.block_shift)
        for items in run_jobs(directory, scan, parts, thread_count(jobs)):
            done += items.scanned_blocks
            (progress or report_progress)(Step(f"Reading {table.qualified_name}", done, fork.blocks))
            yield items
