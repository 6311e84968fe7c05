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

_GUARD = 'while read -r line; do pids=$line; done; [ -z "$pids" ] || kill -CONT $pids'
_POLL_SECONDS = 0.0001
_LONGEST_WAIT_SECONDS = 60
_IN_DISK_WAIT, _AT_REST = "D", ("T", "t", "Z", "X", "")


class Freezer:
    def __init__(self, postmaster: int) -> None:
        self._postmaster = postmaster
        self._is_child: dict[tuple[str, int], bool] = {}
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
            states = {pid: state_of(pid) for pid in children}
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
        """Return the postmaster's children. Only the processes that are new since the last call are read."""
        known, self._is_child = self._is_child, {}
        with os.scandir("/proc") as entries:
            for entry in entries:
                if entry.name.isdigit():
                    key = entry.name, entry.inode()  # A process id that is used again has another inode.
                    self._is_child[key] = (
                        known[key] if key in known else _status(int(entry.name))[1] == self._postmaster
                    )
        return [int(name) for (name, _), is_child in self._is_child.items() if is_child]

    def _tell_guard(self, pids: list[int]) -> None:
        assert self._guard.stdin is not None
        with suppress(BrokenPipeError):  # If the guard was killed, the postmaster is still there.
            self._guard.stdin.write(f"{' '.join(map(str, pids))}\n".encode())
        self._guarded = pids


def is_waiting_for_disk(pid: int) -> bool:
    return state_of(pid) == _IN_DISK_WAIT


def state_of(pid: int) -> str:
    return _status(pid)[0]


def _status(pid: int) -> tuple[str, int]:
    """Return a process's state and its parent, or an empty state if it has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent, _ = file.read(512).rpartition(b")")[2].split(maxsplit=2)
    except (OSError, ValueError):
        return "", 0
    return state.decode(), int(parent)


def _send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
