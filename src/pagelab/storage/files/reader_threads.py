"""Runs reading jobs on threads, each with its own buffers, and hands back the results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pagelab.errors import Refused
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import PageReader

# A job is small enough for Ctrl-C and the progress bar to respond, and large enough to hand over cheaply.
JOB_BYTES = 16 << 20

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_MOST_DEFAULT_THREADS = 8
_JOBS_AHEAD_PER_THREAD = 4


def thread_count(jobs: int | None) -> int:
    if jobs is not None and jobs < 1:
        raise Refused(f"cannot read with {jobs} jobs", hint="Ask for 1 or more.")
    return jobs or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_THREADS)


def run_jobs(
    directory: DataDirectory, work: Callable[[PageReader, _Job], _Result], jobs: Iterable[_Job], threads: int
) -> Iterator[_Result]:
    """Yield each job's result in order. Only a few jobs run ahead of the consumer, which bounds memory."""
    local = threading.local()

    def run(job: _Job) -> _Result:
        if not hasattr(local, "reader"):
            local.reader = PageReader(directory)
        return work(local.reader, job)

    if threads == 1:
        yield from map(run, jobs)
        return
    pool = ThreadPoolExecutor(threads, "pagelab-reader")
    ahead: deque[Future[_Result]] = deque()
    try:
        for job in jobs:
            ahead.append(pool.submit(run, job))
            if len(ahead) > _JOBS_AHEAD_PER_THREAD * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
