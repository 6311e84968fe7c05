"""Stop and resume the processes of a server, so that it works only on its own clock.

No process may stay stopped, however pagelab ends. Two things see to that. A small shell process outlives
pagelab, and resumes the processes when its pipe closes. And the postmaster, which does no work of its own, is
never stopped: it gets SIGQUIT when pagelab dies, and kills any child that does not exit.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress

from pagelab.base.processes import start_process
from pagelab.lab.meters.process_table import ProcessTable, process_stat

_GUARD = 'while read -r line; do pids=$line; done; [ -z "$pids" ] || kill -CONT $pids'
_POLL_SECONDS = 0.0001
_LONGEST_WAIT_SECONDS = 60
_IN_DISK_WAIT, _AT_REST = "D", ("T", "t", "Z", "X", "")


class Freezer:
    def __init__(self, postmaster: int) -> None:
        self._postmaster = postmaster
        self._processes = ProcessTable()
        self._guarded: list[int] = []
        self._stopped: list[int] = []
        self._guard = start_process(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            death_signal=signal.SIGCONT,  # This signal does not end it.
        )

    def stop(self) -> float:
        """Return when the server stands still, with the seconds that its last reads and writes took."""
        children = self.children()
        if children != self._guarded:
            self._tell_guard(children)
        self._stopped = children
        _send(children, signal.SIGSTOP)
        started = last_disk_wait = time.monotonic()
        while children and time.monotonic() < started + _LONGEST_WAIT_SECONDS:
            time.sleep(_POLL_SECONDS)
            states = {pid: process_stat(pid).state for pid in children}
            if _IN_DISK_WAIT in states.values():
                last_disk_wait = time.monotonic()
            children = [pid for pid, state in states.items() if state not in _AT_REST]
        return last_disk_wait - started

    def resume(self) -> None:
        _send(self._stopped, signal.SIGCONT)
        self._stopped = []

    def close(self) -> None:
        self.resume()
        self._tell_guard([])
        self._guard.communicate()

    def children(self) -> list[int]:
        return self._processes.children_of(self._postmaster)

    def _tell_guard(self, pids: list[int]) -> None:
        assert self._guard.stdin is not None
        with suppress(BrokenPipeError):  # If the guard was killed, the postmaster is still there.
            self._guard.stdin.write(f"{' '.join(map(str, pids))}\n".encode())
        self._guarded = pids


def is_waiting_for_disk(pid: int) -> bool:
    return process_stat(pid).state == _IN_DISK_WAIT


def _send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
