"""Measure a side's standby in a round: its lag under the load, and then how fast it replays.

A standby that keeps up shows nothing of its speed. So after the load, replay is paused while every side runs
the same transactions, and each standby then replays that backlog while all other servers stand still.
"""

import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from pagelab.lab.load.client import OperationFailed
from pagelab.lab.load.record import LoadRecord, StandbyRecord
from pagelab.lab.load.standby import Lag, Standby
from pagelab.lab.rounds.loads.freezer import Freezer
from pagelab.lab.rounds.loads.pace import Pace
from pagelab.lab.rounds.loads.sliced_side import SlicedSide
from pagelab.lab.rounds.loads.wal_segments import WalSegments
from pagelab.lab.rounds.server_group import failures_of
from pagelab.lab.runs.facts import Survey
from pagelab.lab.runs.samples import Sample
from pagelab.lab.study.measures import LAG, REPLAY

_BACKLOGS = 3
_LONGEST_BACKLOG_SECONDS = 0.5  # This is the time that the load would take to write it.
_LONGEST_CATCH_UP_IN_ROUNDS = 0.25
_FALLS_BEHIND = (
    'The standby of "{}" was far behind when the load ended. Its lag may grow for as long as the load runs, '
    "so that figure reflects the length of a round. Give a rate that it can follow."
)
_SHORTEST_CLEAR_REPLAY_SECONDS = 0.005
_SHORT_REPLAY = (
    "A backlog was replayed in under 5 ms, so the time to wake the standby is a notable part of replay, and "
    "a change in it is understated. Give the load more clients or larger transactions."
)


class StandbyMeasurement:
    """The standby is stopped at all times, except within this class's own steps."""

    def __init__(self, sliced: SlicedSide, stack: ExitStack, scratch: Path, survey: Survey) -> None:
        if not survey.writes:
            raise OperationFailed("the load writes no WAL, so its standby would have nothing to replay")
        self.sliced, side = sliced, sliced.side
        self._standby = Standby(side, sliced.watch.connection, stack)
        self._standby.wait_for_replay(self._standby.flush_primary())
        self._wal = sliced.wal and WalSegments(self._standby.server, sliced.watch, scratch)
        if sliced.wal:
            sliced.wal.of_standby = self._wal
        stack.callback(self._take_back_wal)
        self._freezer = stack.enter_context(closing(Freezer(self._standby.server.pid)))
        self._freezer.stop()
        self._lags: list[tuple[float, Lag]] = []
        self._catch_up_seconds = self._replay_seconds = 0.0
        self._backlog_end = self._backlog_transactions = self._replayed_bytes = 0

    @contextmanager
    def following(self) -> Iterator[None]:
        """Let the standby follow the load that runs in the block, and then catch up."""
        self._freezer.resume()
        self.sliced.sample = self._sample
        yield
        started = time.monotonic()
        self._standby.wait_for_replay(self._standby.flush_primary())
        self._catch_up_seconds = time.monotonic() - started
        self._freezer.stop()

    def receive_backlog(self, count: int, seed: int) -> None:
        """Let each client run `count` transactions, which the standby receives and does not yet replay."""
        client = self.sliced.side.client
        self.sliced.freezer.resume()
        self._freezer.resume()
        self._standby.pause_replay()
        client.run_without_waiting(count, seed)
        self._backlog_end = self._standby.flush_primary()
        self._standby.wait_for_receipt(self._backlog_end)
        self._backlog_transactions += count * client.workload.clients
        self.sliced.freezer.stop()
        self._freezer.stop()

    def replay_backlog(self) -> None:
        self._freezer.resume()
        self._replayed_bytes += self._backlog_end - self._standby.replayed()
        started = time.perf_counter()
        self._standby.resume_replay()
        self._standby.wait_for_replay(self._backlog_end)
        self._replay_seconds += time.perf_counter() - started
        self._freezer.stop()

    def add_figures(self, samples: list[Sample], record: LoadRecord, start: float, end: float) -> None:
        """Add the standby's readings to the samples of a load that was measured from `start` to `end`."""
        lags = [lag for moment, lag in self._lags if start <= moment <= end] or [Lag(None, 0)]
        seconds = [lag.seconds for lag in lags if lag.seconds is not None] or [self._catch_up_seconds]
        means = {LAG: statistics.fmean(seconds), REPLAY: self._replay_seconds / self._backlog_transactions}
        for sample in samples:  # A load's readings are totals, which are later divided by its transactions.
            sample.readings.update({name: mean * sample.work for name, mean in means.items()})
        record.standby = StandbyRecord(
            longest_lag_seconds=max(seconds),
            lag_bytes=statistics.fmean(lag.wal_bytes for lag in lags),
            replayed_bytes=self._replayed_bytes,
            replay_seconds=self._replay_seconds,
        )
        if self._catch_up_seconds > _LONGEST_CATCH_UP_IN_ROUNDS * (end - start):
            record.warnings.append(_FALLS_BEHIND.format(self.sliced.side.placement.label))
        if self._replay_seconds < _BACKLOGS * _SHORTEST_CLEAR_REPLAY_SECONDS:
            record.warnings.append(_SHORT_REPLAY)

    def _sample(self) -> None:
        self._lags.append((time.monotonic(), self._standby.lag()))

    def _take_back_wal(self) -> None:
        self._standby.server.stop(immediate=True)
        if self._wal:
            self._wal.take_back()


def time_replays(
    standbys: Sequence[StandbyMeasurement], survey: Survey, pace: Pace, rng: random.Random
) -> None:
    latency_seconds = min(observation.latency_seconds for observation in survey.observations)
    count = math.ceil(min(pace.measured_seconds / _BACKLOGS, _LONGEST_BACKLOG_SECONDS) / latency_seconds)
    for each in standbys:
        each.sliced.freezer.stop()
    for _ in range(_BACKLOGS):
        seed = rng.getrandbits(31)
        for each in rng.sample(standbys, len(standbys)):
            with failures_of(each.sliced.side):
                each.receive_backlog(count, seed)
        for each in rng.sample(standbys, len(standbys)):
            with failures_of(each.sliced.side):
                each.replay_backlog()
