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
from pagelab.convert.old_cluster.schema import OldCluster, TableWithIndexes
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.convert.pages.worker_pool import WorkerPool
from pagelab.storage import read_ahead
from pagelab.storage.rewrite import HEAP_BATCH_BYTES, RowEdit, one_by_one

Task = tuple[TableWithIndexes, RowEdit | None]

_SMALL_SORT_BYTES = 8 * MB  # Each thread may have one of these beside the one large sort.
_TABLES_IN_HAND_BYTES = 16 * GB  # A table's address map lives until its last index is done.
_SMALL_TABLES_IN_A_JOB = 16
# The time for a tiny table is all Python's. Two threads would only pass the interpreter back and forth.
_TINY_BYTES = 256 * KB
_ONE_AT_A_TIME = threading.Lock()


def rewrite_all(workers: WorkerPool, rewriter: TableRewriter, tasks: list[Task], work_mem_bytes: int) -> None:
    bytes_of = rewriter.old.bytes_of

    def heap_bytes(family: TableWithIndexes) -> int:
        return bytes_of(family.table) + (bytes_of(family.toast.table) if family.toast else 0)

    tasks = sorted(tasks, key=lambda task: heap_bytes(task[0]), reverse=True)
    small = [task for task in tasks if heap_bytes(task[0]) <= HEAP_BATCH_BYTES]
    indexing: deque[tuple[int, Future[None]]] = deque()
    for family, edit in tasks[: len(tasks) - len(small)]:
        room_bytes = _TABLES_IN_HAND_BYTES - heap_bytes(family)
        while indexing and (indexing[0][1].done() or sum(size for size, _ in indexing) > room_bytes):
            workers.result(indexing.popleft()[1])
        if heap := rewriter.rewrite_table(family, workers.in_order, work_mem_bytes, edit):
            for index in sorted(family.indexes, key=lambda one: bytes_of(one.relation), reverse=True):
                job = functools.partial(rewriter.rewrite_index, index, heap)
                indexing.append((heap_bytes(family), workers.submit(job)))
    rewrite = functools.partial(_rewrite_whole, rewriter, min(work_mem_bytes, _SMALL_SORT_BYTES))
    list(
        workers.in_order(functools.partial(rewrite, group) for group in _fetched_groups(rewriter.old, small))
    )
    for _, future in indexing:
        workers.result(future)


def _fetched_groups(old: OldCluster, tasks: list[Task]) -> Iterator[list[Task]]:
    """Threads that waited for one small file after another would leave the disk nearly idle."""
    for start in range(0, len(tasks), _SMALL_TABLES_IN_A_JOB):
        group = tasks[start : start + _SMALL_TABLES_IN_A_JOB]
        relations = (
            one
            for family, _ in group
            for one in [family.table, *(index.relation for index in family.indexes)]
        )
        forks = (
            old.directory.forks.find(str(one.path))
            for one in relations
            if old.bytes_of(one) <= HEAP_BATCH_BYTES
        )
        read_ahead((extent for fork in forks for extent in fork.extents), old.directory.geometry.block_size)
        yield group


def _rewrite_whole(rewriter: TableRewriter, work_mem_bytes: int, tasks: list[Task]) -> None:
    is_tiny = rewriter.old.total_bytes(tasks[0][0]) < _TINY_BYTES
    with _ONE_AT_A_TIME if is_tiny else nullcontext():
        for family, edit in tasks:
            if heap := rewriter.rewrite_table(family, one_by_one, work_mem_bytes, edit):
                for index in family.indexes:
                    rewriter.rewrite_index(index, heap)
