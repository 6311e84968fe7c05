"""Holds what all rewriting of one cluster shares: the source, the destination and each thread's buffers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from pagelab.geometry import Geometry
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.forks import Extent, split
from pagelab.storage.files.page_reader import PageReader, read_ahead
from pagelab.storage.format.tid import TID_BYTES
from pagelab.storage.format.tuple_values import MOST_COLUMNS
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.destination import Destination
from pagelab.storage.rewrite.small.workspace import Workspace

# Each batch of a heap starts a new page, which wastes half a page: 0.4% at the largest size.
HEAP_BATCH_BYTES = 4 << 20
# Buffers of these sizes stay in a core's own cache from one step to the next.
TREE_BATCH_BYTES = 512 << 10
WRITE_BYTES = 1 << 20

_Result = TypeVar("_Result")


class Runner(Protocol):
    """Starts jobs in order, perhaps on other threads, and gives their results in order."""

    def __call__(self, jobs: Iterable[Callable[[], _Result]], /) -> Iterator[_Result]: ...


def one_by_one(jobs: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
    return (job() for job in jobs)


class Buffers:
    def __init__(self, source: DataDirectory, new: Geometry) -> None:
        old = source.geometry
        heap_pages = HEAP_BATCH_BYTES // old.block_size
        self.reader = PageReader(source, batch_bytes=HEAP_BATCH_BYTES)
        self.rows, self.gone = np.empty((2, heap_pages * old.max_rows_per_page), np.int64)
        self.pointer_counts = np.empty(heap_pages, np.int64)
        self.values = np.empty(MOST_COLUMNS, np.int64)
        self.new_pages = np.empty((WRITE_BYTES // new.block_size, new.block_size), np.uint8)
        self.tree_pages = np.empty((TREE_BATCH_BYTES // old.block_size, old.block_size), np.uint8)
        self.small = Workspace.allocate(old, new)
        self.keys, self.tids = np.empty((2, TREE_BATCH_BYTES // TID_BYTES), np.int64)


@dataclass(frozen=True)
class RewriteContext:
    source: DataDirectory
    geometry: Geometry  # The geometry of the new block size.
    destination: Destination
    tick: Callable[[float], None]  # Receives the number of old bytes just done. It may raise to cancel.
    seeks_lz4: bool = False
    index_sort_bytes: int = 0  # Each thread may sort the entries of an index in this much memory.
    _per_thread: threading.local = field(default_factory=threading.local)

    @property
    def buffers(self) -> Buffers:
        if not hasattr(self._per_thread, "buffers"):
            self._per_thread.buffers = Buffers(self.source, self.geometry)
        buffers: Buffers = self._per_thread.buffers
        return buffers

    def batches_of(self, relation: Relation) -> Iterator[Extent]:
        """Yield a relation's batches. Read-ahead starts on each as it is yielded, before a thread is free."""
        extents = self.source.forks.find(str(relation.path)).whole()
        block_size = self.source.geometry.block_size
        for batch in split(extents, HEAP_BATCH_BYTES // block_size):
            if batch.first_block:
                read_ahead([batch], block_size)
            yield batch
