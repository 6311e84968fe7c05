"""Find a server's processes in /proc, cheaply enough to do so around every operation."""

import os
import time
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LONGEST_FILE_BYTES = 8192
# Positions in /proc/PID/stat, counted from the field after the command's name.
_STATE, _PARENT, _USER_TICKS_OF_CHILDREN, _SYSTEM_TICKS_OF_CHILDREN = 0, 1, 13, 14
_SCHEDULER_CLOCK = 2


class ProcessStat(NamedTuple):
    state: str
    parent: int
    reaped_seconds: float  # The CPU time of the children that have exited.


class ProcessTable:
    """The machine's processes. They are listed again only when one has been started."""

    def __init__(self) -> None:
        self._newest_pid = b""
        self._parents: dict[tuple[int, int], int] = {}  # A process id that is used again has another inode.

    def children_of(self, parent: int) -> list[int]:
        """Return the children of a process. Some of them may have exited already."""
        if (newest_pid := read_proc("loadavg").split()[-1]) != self._newest_pid:
            self._newest_pid, known = newest_pid, self._parents
            with os.scandir("/proc") as entries:
                keys = [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]
            self._parents = {key: known[key] if key in known else process_stat(key[0]).parent for key in keys}
        return [pid for (pid, _), its_parent in self._parents.items() if its_parent == parent]


def process_stat(pid: int) -> ProcessStat:
    """Return an empty state and zeros for a process that is gone."""
    if not (fields := read_proc(f"{pid}/stat").rpartition(b")")[2].split()):
        return ProcessStat("", 0, 0)
    ticks = int(fields[_USER_TICKS_OF_CHILDREN]) + int(fields[_SYSTEM_TICKS_OF_CHILDREN])
    return ProcessStat(fields[_STATE].decode(), int(fields[_PARENT]), ticks / _TICKS_PER_SECOND)


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all of a process's threads, or zero if it is gone."""
    clock = ~pid << 3 | _SCHEDULER_CLOCK  # This is what clock_getcpuclockid() returns, which Python lacks.
    try:
        return time.clock_gettime(clock)
    except OSError:
        return 0.0


def read_proc(name: str) -> bytes:
    """Return a small file under /proc, or nothing if its process is gone or hidden from this user."""
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.read(_LONGEST_FILE_BYTES)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
