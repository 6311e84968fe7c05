"""The threads that rewrite pages. Only the caller's thread reports progress, and only it hears Ctrl-C."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Self, TypeVar

from pagelab.base.units import format_size
from pagelab.progress import Step, report_progress

_Result = TypeVar("_Result")

_JOBS_AHEAD_PER_THREAD = 4
_REPORT_SECONDS = 0.1
_WATCH_SECONDS = 1
_SECONDS_BEFORE_ESTIMATE = 2


class WorkerPool:
    """Runs jobs and reports their progress. It calls `watch` every second, which may raise to stop it."""

    def __init__(self, threads: int, label: str, total_bytes: int, watch: Callable[[], None]) -> None:
        self._pool = ThreadPoolExecutor(threads, "pagelab-convert")
        self._ahead = _JOBS_AHEAD_PER_THREAD * threads
        self._label, self._total_bytes, self._watch = label, total_bytes, watch
        self._owner = threading.current_thread()
        self._lock = threading.Lock()
        self._done_bytes = 0.0
        self._is_cancelled = False
        self._started = self._watched = time.monotonic()
        self._reported = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Cancel the jobs and wait for the threads, so that nothing is written afterwards."""
        self._is_cancelled = True
        self._pool.shutdown(cancel_futures=True)

    def tick(self, done_bytes: float) -> None:
        if self._is_cancelled:
            raise CancelledError
        with self._lock:
            self._done_bytes += done_bytes
        if threading.current_thread() is self._owner:
            self._report()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        return self._pool.submit(job)

    def result(self, future: Future[_Result]) -> _Result:
        self._report()
        while not future.done() and not wait([future], _REPORT_SECONDS).done:
            self._report()
        return future.result()

    def in_order(self, jobs: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        ahead: deque[Future[_Result]] = deque()
        for job in jobs:
            ahead.append(self.submit(job))
            if len(ahead) > self._ahead:
                yield self.result(ahead.popleft())
        while ahead:
            yield self.result(ahead.popleft())

    def _report(self) -> None:
        now, done, total = time.monotonic(), self._done_bytes, self._total_bytes
        if now - self._watched > _WATCH_SECONDS:
            self._watched = now
            self._watch()
        if now - self._reported > _REPORT_SECONDS:
            self._reported, spent = now, now - self._started
            left = spent * max(total - done, 0) / done if done and spent > _SECONDS_BEFORE_ESTIMATE else None
            report_progress(
                Step(f"{self._label}: {format_size(done)} of {format_size(total)}", done, total, left)
            )
