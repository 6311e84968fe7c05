"""Count instructions with the processor's own counters, through the perf_event_open system call."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
from collections import Counter
from contextlib import ExitStack, closing
from typing import NamedTuple

from pagelab.base.accounts import server_account
from pagelab.base.processes import start_process
from pagelab.lab.load.client import OperationFailed
from pagelab.lab.load.session import Session
from pagelab.lab.meters.instructions.counter import ANY_FUNCTION, Counts, InstructionCounter
from pagelab.server import Server


class Event(NamedTuple):
    type: int
    config: int


RETIRED_INSTRUCTIONS = Event(type=0, config=1)

_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319, "s390x": 331}
# This is the first version of struct perf_event_attr: type, size, config, read_format and the flags.
_ATTRIBUTES = struct.Struct("=IIQ16xQQ16x")
_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1, 5, 6  # These are positions in a bit field.
_WITH_TIME_ENABLED_AND_RUNNING = 3
_READING = struct.Struct("=QQQ")
_ANY_CORE, _NO_GROUP, _CLOSE_ON_EXEC, _THIS_THREAD = -1, -1, 8, 0


class OpenEvent:
    """The count of one process, and of the children that it starts from now on."""

    def __init__(self, event: Event, pid: int) -> None:
        if platform.machine() not in _SYSTEM_CALLS:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        bits = (_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR)
        flags = sum(1 << (63 - bit if platform.machine() == "s390x" else bit) for bit in bits)
        attributes = _ATTRIBUTES.pack(
            event.type, _ATTRIBUTES.size, event.config, _WITH_TIME_ENABLED_AND_RUNNING, flags
        )
        self._descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(
            ctypes.c_long(_SYSTEM_CALLS[platform.machine()]),
            ctypes.create_string_buffer(attributes),
            *map(ctypes.c_long, (pid, _ANY_CORE, _NO_GROUP, _CLOSE_ON_EXEC)),
        )
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def total(self) -> int | None:
        """Return the count, or None if the kernel did not count for all the time that the process ran."""
        count, enabled, running = _READING.unpack(os.read(self._descriptor, _READING.size))
        return count if running == enabled else None

    def close(self) -> None:
        os.close(self._descriptor)


class HardwareCounter(InstructionCounter):
    affordable_instructions = 1_000_000_000
    event = RETIRED_INSTRUCTIONS

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._events: list[OpenEvent] = []
        self._last = 0

    def read(self, session: Session | None = None) -> Counts:
        if not self._events:
            # The background processes are running by now, so they do not inherit the postmaster's counter.
            for pid in [self.server.pid, *([session.connection.info.backend_pid] if session else [])]:
                try:
                    self._events.append(OpenEvent(self.event, pid))
                except OSError as error:
                    raise OperationFailed(
                        f"cannot count the server's instructions: {error.strerror}"
                    ) from None
        totals = [event.total() for event in self._events]
        if None in totals:
            raise OperationFailed(
                "another program took the processor's counters. End it, or set PAGELAB_INSTRUCTIONS=valgrind"
            )
        last, self._last = self._last, sum(filter(None, totals))
        return Counter({ANY_FUNCTION: self._last - last})

    def close(self) -> None:
        while self._events:
            self._events.pop().close()


def can_count(event: Event) -> bool:
    """Return whether the event counts on every core, and may be opened on a process of the server's user."""
    cores = os.sched_getaffinity(0)
    try:
        with ExitStack() as stack:
            stack.callback(os.sched_setaffinity, 0, cores)
            # Some virtual machines count nothing, and some processors only on one kind of their cores.
            for core in cores:
                os.sched_setaffinity(0, {core})
                with closing(OpenEvent(event, _THIS_THREAD)) as own:
                    if not own.total():
                        return False
        with start_process(["cat"], stdin=subprocess.PIPE, cwd="/", account=server_account()) as other:
            OpenEvent(event, other.pid).close()
    except OSError:
        return False
    return True
