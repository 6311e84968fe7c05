"""Shares tables out among the threads.

A large table is split among all of them, and then its indexes take one each while the next table starts.
Medium tables go whole, several to a job. The smallest go through the kernels many at a time.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from pagelab.base.units import GB, MB
from pagelab.convert.old_cluster.relations import OldCluster, TableGroup
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.convert.pages.worker_pool import WorkerPool
from pagelab.storage import read_ahead
from pagelab.storage.rewrite import HEAP_BATCH_BYTES, SMALL_BYTES, RowEdit, one_by_one

Task = tuple[TableGroup, RowEdit | None]

_SMALL_SORT_BYTES = 8 * MB  # Each thread may sort a medium table in this much, beside the one large sort.
_TABLES_IN_HAND_BYTES = 16 * GB  # A table's TID map stays in memory until its last index is done.
_MEDIUM_TABLES_IN_A_JOB, _SMALL_TABLES_IN_A_JOB = 16, 128
# The general way spends a small table's time in Python. Two threads would only compete for the GIL.
_ONE_AT_A_TIME = threading.Lock()


def rewrite_all(workers: WorkerPool, rewriter: TableRewriter, tasks: list[Task], work_mem_bytes: int) -> None:
    bytes_of = rewriter.old.bytes_of

    def heap_bytes(group: TableGroup) -> int:
        return bytes_of(group.table) + (bytes_of(group.toast.table) if group.toast else 0)

    tasks = sorted(tasks, key=lambda task: heap_bytes(task[0]), reverse=True)
    whole = [task for task in tasks if heap_bytes(task[0]) <= HEAP_BATCH_BYTES]
    indexing: deque[tuple[int, Future[None]]] = deque()
    for group, edit in tasks[: len(tasks) - len(whole)]:
        room_bytes = _TABLES_IN_HAND_BYTES - heap_bytes(group)
        while indexing and (indexing[0][1].done() or sum(size for size, _ in indexing) > room_bytes):
            workers.result(indexing.popleft()[1])
        if heap := rewriter.rewrite_table(group, workers.in_order, work_mem_bytes, edit):
            for index in sorted(group.indexes, key=lambda one: bytes_of(one.relation), reverse=True):
                job = functools.partial(rewriter.rewrite_index, index, heap)
                indexing.append((heap_bytes(group), workers.submit(job)))
    list(workers.in_order(_jobs_for_whole_tables(rewriter, whole, min(work_mem_bytes, _SMALL_SORT_BYTES))))
    for _, future in indexing:
        workers.result(future)


def _jobs_for_whole_tables(
    rewriter: TableRewriter, tasks: list[Task], work_mem_bytes: int
) -> Iterator[Callable[[], None]]:
    small: list[TableGroup] = []
    medium: list[Task] = []
    for group, edit in tasks:
        if edit is None and rewriter.old.total_bytes(group) <= SMALL_BYTES:
            small.append(group)
        else:
            medium.append((group, edit))
    for start in range(0, len(medium), _MEDIUM_TABLES_IN_A_JOB):
        batch = medium[start : start + _MEDIUM_TABLES_IN_A_JOB]
        _read_ahead(rewriter.old, batch)
        yield functools.partial(_rewrite_whole, rewriter, work_mem_bytes, batch)
    for start in range(0, len(small), _SMALL_TABLES_IN_A_JOB):
        yield functools.partial(
            _rewrite_small, rewriter, work_mem_bytes, small[start : start + _SMALL_TABLES_IN_A_JOB]
        )


def _read_ahead(old: OldCluster, tasks: list[Task]) -> None:
    relations = (
        one for group, _ in tasks for one in [group.table, *(index.relation for index in group.indexes)]
    )
    forks = (
        old.directory.forks.find(str(one.path)) for one in relations if old.bytes_of(one) <= HEAP_BATCH_BYTES
    )
    read_ahead((extent for fork in forks for extent in fork.extents), old.directory.geometry.block_size)


def _rewrite_small(rewriter: TableRewriter, work_mem_bytes: int, groups: list[TableGroup]) -> None:
    if left := rewriter.rewrite_small_tables(groups):
        with _ONE_AT_A_TIME:
            _rewrite_whole(rewriter, work_mem_bytes, [(group, None) for group in left])


def _rewrite_whole(rewriter: TableRewriter, work_mem_bytes: int, tasks: list[Task]) -> None:
    for group, edit in tasks:
        if heap := rewriter.rewrite_table(group, one_by_one, work_mem_bytes, edit):
            for index in group.indexes:
                rewriter.rewrite_index(index, heap)
