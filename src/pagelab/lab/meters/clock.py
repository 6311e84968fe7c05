"""The meter for elapsed time."""

import time

from pagelab.lab.load.client import Client, Operation
from pagelab.lab.meters.meter import Meter
from pagelab.lab.runs.samples import TIME


class Clock(Meter):
    name = TIME

    def start(self, client: Client) -> None:
        self._started = time.perf_counter()

    def read(self, client: Client, operation: Operation) -> float:
        seconds = time.perf_counter() - self._started
        return operation.reported_span.seconds if operation.reported_span else seconds
