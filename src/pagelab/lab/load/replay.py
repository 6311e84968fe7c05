"""The client for WAL replay. Its data is a crashed cluster, and its operation is to start the server."""

import re
import time
from collections.abc import Collection

from pagelab.lab.load.answers import Answers
from pagelab.lab.load.client import Client, Operation, OperationFailed, Placement, Span
from pagelab.lab.load.session import Session
from pagelab.lab.load.tables import TableWatch
from pagelab.lab.meters.counters import lsn_bytes
from pagelab.lab.runs.facts import Observation
from pagelab.lab.study.workload import Workload
from pagelab.server import Server

_LOG_RESOLUTION_SECONDS = 0.001


class ReplayClient(Client):
    starts_server = True

    def __init__(self, workload: Workload, placement: Placement, server: Server) -> None:
        super().__init__(workload, placement, server)
        self.server_cores = {placement.core}

    def run(self, seed: int) -> Operation:
        span, _ = self._replay()
        return Operation(reported_span=span)

    def clean_up(self) -> None:
        self.server.stop(immediate=True)

    def observe(self) -> Observation:
        started = time.perf_counter()
        _, wal_bytes = self._replay()
        seconds = time.perf_counter() - started
        return Observation(
            seconds=seconds, writes=True, is_repeatable=False, counters={"wal_bytes": wal_bytes}
        )

    def answer(self, tables: Collection[str], seed: float) -> Answers:
        """Replay the WAL and hash every table, since recovery does not record which ones it changed."""
        self._replay()
        session = Session(self)
        with session.connection:
            watch = TableWatch(session.connection)
            return session.answers(self.workload.check) | watch.answers(watch.names)

    def _replay(self) -> tuple[Span, int]:
        """Return the time and the WAL bytes of the replay alone, as the server's log gives them."""
        self.server.start(self.placement.timeout_seconds)
        marks = re.findall(r"(?m)^([\d.]+) LOG:  redo (?:starts|done) at (\S+)", self.server.log())
        if len(marks) != 2:
            raise OperationFailed("the server replayed no WAL; the workload's statements must write")
        (began, first), (ended, last) = marks
        span = Span(float(began), max(float(ended) - float(began), _LOG_RESOLUTION_SECONDS))
        return span, lsn_bytes(last) - lsn_bytes(first)
