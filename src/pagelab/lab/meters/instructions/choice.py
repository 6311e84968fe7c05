"""Choose how this machine counts instructions, and refuse what cannot be counted."""

import functools
import os
from collections.abc import Iterable
from typing import Literal

from pagelab.errors import Refused
from pagelab.lab.meters.instructions.callgrind import CallgrindCounter, find_valgrind
from pagelab.lab.meters.instructions.counter import InstructionCounter
from pagelab.lab.meters.instructions.hardware import HardwareCounter, can_count
from pagelab.lab.runs.samples import INSTRUCTIONS
from pagelab.lab.study.workload import Workload
from pagelab.server import Server

Method = Literal["hardware", "valgrind"]

METHOD_VARIABLE = "PAGELAB_INSTRUCTIONS"
INSTALL_HINT = "Install valgrind (on Debian and Ubuntu: sudo apt-get install valgrind)."

_has_hardware_counters = functools.cache(can_count)


def method_for(workload: Workload) -> Method:
    if (asked := os.environ.get(METHOD_VARIABLE, "")) not in ("", "valgrind"):
        raise Refused(f'{METHOD_VARIABLE} is "{asked}"', hint='Set it to "valgrind", or unset it.')
    if asked:
        reason = f"{METHOD_VARIABLE} asks for it."
    elif workload.kind == "replay":
        reason = "A replay is over before the processor's counters can be attached to it."
    elif _has_hardware_counters(HardwareCounter.event):
        return "hardware"
    else:
        reason = (
            "This machine has no hardware counters, or kernel.perf_event_paranoid keeps them from this user."
        )
    if not find_valgrind():
        raise Refused("counting instructions needs valgrind", detail=reason, hint=INSTALL_HINT)
    return "valgrind"


def check_countable(workloads: Iterable[Workload]) -> None:
    """Refuse before anything is built."""
    for workload in workloads:
        if INSTRUCTIONS in workload.measures:
            method_for(workload)


def new_counter(workload: Workload, server: Server, *, by_function: bool) -> InstructionCounter:
    if by_function or method_for(workload) == "valgrind":
        return CallgrindCounter(server, by_function=by_function)
    return HardwareCounter(server)
