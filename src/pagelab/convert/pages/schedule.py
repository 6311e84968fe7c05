"""Shares tables out among the threads.

A large table is split among all of them, and then its indexes take one each while the next table starts.
Small tables go whole, several to a job.
"""

import functools
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext

from pagelab.base.units import GB, KB, MB
from pagelab.convert.old_cluster.relations import OldCluster, TableGroup
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.convert.pages.worker_pool import WorkerPool
from pagelab.storage import read_ahead
from pagelab.storage.rewrite import HEAP_BATCH_BYTES, RowEdit, one_by_one

Task = tuple[TableGroup, RowEdit | None]

_SMALL_SORT_BYTES = 8 * MB  # Each thread may sort a small table in this much, beside the one large sort.
_TABLES_IN_HAND_BYTES = 16 * GB  # A table's TID map stays in memory until its last index is done.
_SMALL_TABLES_IN_A_JOB = 16
# The time for a tiny table is all Python's. Two threads would only pass the interpreter back and forth.
_TINY_BYTES = 256 * KB
_ONE_AT_A_TIME = threading.Lock()


def rewrite_all(workers: WorkerPool, rewriter: TableRewriter, tasks: list[Task], work_mem_bytes: int) -> None:
    bytes_of = rewriter.old.bytes_of

    def heap_bytes(group: TableGroup) -> int:
        return bytes_of(group.table) + (bytes_of(group.toast.table) if group.toast else 0)

    tasks = sorted(tasks, key=lambda task: heap_bytes(task[0]), reverse=True)
    small = [task for task in tasks if heap_bytes(task[0]) <= HEAP_BATCH_BYTES]
    indexing: deque[tuple[int, Future[None]]] = deque()
    for group, edit in tasks[: len(tasks) - len(small)]:
        room_bytes = _TABLES_IN_HAND_BYTES - heap_bytes(group)
        while indexing and (indexing[0][1].done() or sum(size for size, _ in indexing) > room_bytes):
            workers.result(indexing.popleft()[1])
        if heap := rewriter.rewrite_table(group, workers.in_order, work_mem_bytes, edit):
            for index in sorted(group.indexes, key=lambda one: bytes_of(one.relation), reverse=True):
                job = functools.partial(rewriter.rewrite_index, index, heap)
                indexing.append((heap_bytes(group), workers.submit(job)))
    rewrite = functools.partial(_rewrite_whole, rewriter, min(work_mem_bytes, _SMALL_SORT_BYTES))
    list(
        workers.in_order(
            functools.partial(rewrite, batch) for batch in _prefetched_batches(rewriter.old, small)
        )
    )
    for _, future in indexing:
        workers.result(future)


def _prefetched_batches(old: OldCluster, tasks: list[Task]) -> Iterator[list[Task]]:
    """Yield batches of small tables, and have the disk read each batch ahead so that it is never idle."""
    for start in range(0, len(tasks), _SMALL_TABLES_IN_A_JOB):
        batch = tasks[start : start + _SMALL_TABLES_IN_A_JOB]
        relations = (
            one for group, _ in batch for one in [group.table, *(index.relation for index in group.indexes)]
        )
        forks = (
            old.directory.forks.find(str(one.path))
            for one in relations
            if old.bytes_of(one) <= HEAP_BATCH_BYTES
        )
        read_ahead((extent for fork in forks for extent in fork.extents), old.directory.geometry.block_size)
        yield batch


def _rewrite_whole(rewriter: TableRewriter, work_mem_bytes: int, tasks: list[Task]) -> None:
    is_tiny = rewriter.old.total_bytes(tasks[0][0]) < _TINY_BYTES
    with _ONE_AT_A_TIME if is_tiny else nullcontext():
        for group, edit in tasks:
            if heap := rewriter.rewrite_table(group, one_by_one, work_mem_bytes, edit):
                for index in group.indexes:
                    rewriter.rewrite_index(index, heap)
