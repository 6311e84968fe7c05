"""Crash recovery. The data is a crashed cluster, and the operation is to start it."""

import re
import time
from collections.abc import Collection

from pagelab.lab.load.answers import Answers
from pagelab.lab.load.session import Session
from pagelab.lab.load.side import Observation, OperationFailed, Sample, Side, Timed
from pagelab.lab.load.tables import TableWatch
from pagelab.lab.meters.counters import lsn_bytes

_CLOCK_SECONDS = 0.001  # The resolution of the server's log.


class ReplaySide(Side):
    def launch(self) -> None:
        """The server starts on the clock."""

    def get_ready(self) -> None:
        self.server.cores = {self.placement.core}

    def operate(self, seed: int) -> Sample:
        seconds, _ = self._replay()
        self.server.stop(immediate=True)
        return Sample(seconds)

    def observe(self) -> Observation:
        started = time.perf_counter()
        _, wal_bytes = self._replay()
        seconds = time.perf_counter() - started
        return Observation(seconds, True, is_repeatable=False, counters={"wal_bytes": wal_bytes})

    def answer(self, tables: Collection[str]) -> Answers:
        """Recovery keeps no statistics of what it wrote, so every table is digested."""
        self._replay()
        session = Session(self)
        with session.connection:
            watch = TableWatch(session.connection)
            return session.answers(self.workload.check) | watch.answers(watch.names)

    def _replay(self) -> tuple[float, int]:
        """From the log, which leaves out the start-up before replay and the checkpoint after it."""
        self.server.start(self.placement.timeout_seconds)
        marks = re.findall(r"(?m)^([\d.]+) LOG:  redo (?:starts|done) at (\S+)", self.server.log())
        if len(marks) != 2:
            raise OperationFailed("the server replayed no WAL; the workload's statements must write")
        (began, first), (ended, last) = marks
        self.last_timed = Timed(self.server.pid, float(began), float(ended) + _CLOCK_SECONDS)
        return max(float(ended) - float(began), _CLOCK_SECONDS), lsn_bytes(last) - lsn_bytes(first)
