"""The meter for the peak private memory of a server's backends and parallel workers, taken together.

Private memory is anonymous resident memory, so shared buffers and the binary do not count. Linux keeps a peak
only for all resident memory. That peak, less the most that the process was seen to share, catches even the
briefest allocation. A thread also samples the processes during the operation, since a parallel worker is gone
before it ends.
"""

import os
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pagelab.base.units import KB
from pagelab.lab.load.client import Client, Operation
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.process_table import ProcessTable, read_proc
from pagelab.lab.runs.samples import MEMORY

_SAMPLING_SECONDS = 0.005
_REST_PER_SAMPLING_TIME = 20  # With many backends, samples are spaced so as to take 5% of a core at most.
_BACKEND_TITLE = re.compile(rb"\[local\]|parallel worker")
_RESIDENT = re.compile(rb"VmHWM:\s+(\d+).*?VmRSS:\s+(\d+).*?RssAnon:\s+(\d+)", re.DOTALL)
_RESET_PEAK = b"5"


@dataclass
class _Usage:
    """The most that one process was seen to have during an operation."""

    private_kb: int = 0
    shared_kb: int = 0

    def peak_kb(self, pid: int) -> int:
        """Look at the process again, and return its peak so far. That of a process that is gone is zero."""
        if not (found := _RESIDENT.search(read_proc(f"{pid}/status"))):
            return 0
        resident_peak, resident, private = map(int, found.groups())
        self.private_kb = max(self.private_kb, private)
        self.shared_kb = max(self.shared_kb, resident - private)
        return max(self.private_kb, resident_peak - self.shared_kb)


class MemoryMeter(Meter):
    name = MEMORY

    def __init__(self, ignored_pids: Collection[int] = ()) -> None:
        """`ignored_pids` are the backends of other meters."""
        self._ignored_pids = ignored_pids
        self._processes = ProcessTable()
        self._is_backend: dict[int, bool] = {}
        self._lock = threading.Lock()
        self._postmaster: int | None = None  # It is set while an operation runs.
        self._usages: dict[int, _Usage] = {}
        self._peak_kb = 0

    @contextmanager
    def attached(self, clients: Sequence[Client]) -> Iterator[None]:
        ended = threading.Event()
        sampler = threading.Thread(target=self._keep_sampling, args=[ended], daemon=True)
        sampler.start()
        try:
            yield
        finally:
            ended.set()
            sampler.join()

    def start(self, client: Client) -> None:
        with self._lock:
            self._postmaster, self._usages, self._peak_kb = client.server.pid, {}, 0
            for pid in self._backends():
                with (
                    suppress(FileNotFoundError, ProcessLookupError),
                    open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file,
                ):
                    file.write(_RESET_PEAK)
            self._sample()

    def read(self, client: Client, operation: Operation) -> float:
        with self._lock:
            self._sample()
            self._postmaster = None
            return self._peak_kb * KB

    def _keep_sampling(self, ended: threading.Event) -> None:
        # This thread inherits the core of the timed backend, and should keep off it.
        with suppress(OSError):
            os.sched_setaffinity(0, set(range(os.cpu_count() or 1)) - os.sched_getaffinity(0))
        rest_seconds = _SAMPLING_SECONDS
        while not ended.wait(rest_seconds):
            began = time.thread_time()
            with self._lock:
                self._sample()
            rest_seconds = max(_SAMPLING_SECONDS, _REST_PER_SAMPLING_TIME * (time.thread_time() - began))

    def _sample(self) -> None:
        total_kb = sum(self._usages.setdefault(pid, _Usage()).peak_kb(pid) for pid in self._backends())
        self._peak_kb = max(self._peak_kb, total_kb)

    def _backends(self) -> Iterator[int]:
        for pid in self._processes.children_of(self._postmaster) if self._postmaster else ():
            # A new process has the postmaster's command line until it gives itself a title.
            if pid not in self._is_backend and (title := read_proc(f"{pid}/cmdline")).startswith(
                b"postgres:"
            ):
                self._is_backend[pid] = bool(_BACKEND_TITLE.search(title))
            if self._is_backend.get(pid) and pid not in self._ignored_pids:
                yield pid
