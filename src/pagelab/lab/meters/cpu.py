"""The meter for the CPU time of all of a server's processes, in user and kernel mode.

A living process has a clock that counts nanoseconds. When it exits, its time passes to the postmaster's total
for its children, which is shown in ticks of 10 ms. One reading can then be off by a tick in either direction,
and even be negative, so only the sum of many readings is judged.
"""

from pagelab.lab.load.client import Client, Operation
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.process_table import ProcessTable, cpu_seconds, process_stat
from pagelab.lab.runs.samples import CPU

_MOST_ATTEMPTS = 5


class CpuMeter(Meter):
    name = CPU

    def __init__(self) -> None:
        self._processes = ProcessTable()

    def start(self, client: Client) -> None:
        self._before = 0.0 if client.starts_server else self._seconds_so_far(client.server.pid)

    def read(self, client: Client, operation: Operation) -> float:
        return self._seconds_so_far(client.server.pid) - self._before

    def _seconds_so_far(self, postmaster: int) -> float:
        """A process that exits meanwhile would count twice or not at all, so the reading is then repeated."""
        reaped = process_stat(postmaster).reaped_seconds
        for _ in range(_MOST_ATTEMPTS):
            living = sum(map(cpu_seconds, [postmaster, *self._processes.children_of(postmaster)]))
            reaped_before, reaped = reaped, process_stat(postmaster).reaped_seconds
            if reaped == reaped_before:
                break
        return living + reaped
