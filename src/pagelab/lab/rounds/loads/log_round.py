"""Run one round of a statement log. In each turn, every side replays the same batch of transactions.

A log's work changes as it goes, so the sides keep step by work, and not by time as under pgbench. Every round
starts with the log's first transaction, on the data as it was then. Under --steady the stretch is cut into
checkpoint cycles, and the first of them is the warm-up.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from pagelab.lab.load.client import OperationFailed
from pagelab.lab.load.record import ReplayRecord
from pagelab.lab.load.running_load import TransactionLog
from pagelab.lab.load.side import Side
from pagelab.lab.meters.meter import Meter
from pagelab.lab.rounds.loads.checkpoints import Checkpoints
from pagelab.lab.rounds.loads.own_clock import OwnClock
from pagelab.lab.rounds.loads.sliced_side import SlicedSide
from pagelab.lab.rounds.loads.warm_caches import warm_caches
from pagelab.lab.rounds.server_group import failures_of
from pagelab.lab.runs.facts import Survey
from pagelab.lab.runs.samples import Record, Round, Sample
from pagelab.lab.statement_log.client import LogClient, condition_of
from pagelab.lab.statement_log.player import Outcome
from pagelab.lab.statement_log.script import Batch, Reader
from pagelab.lab.study.steady_settings import spacing_factor

_WANTED_ROUNDS, _MOST_SECONDS_A_SIDE, _SECONDS_A_SIDE_WITHOUT_A_BUDGET = 12, 300, 2
_TURN_SECONDS, _MOST_IN_A_TURN = 0.03, 5000
_LEAST_MEASURED_CYCLES, _LONGEST_CYCLE_IN_THE_LOG_SECONDS = 2, 300
_LEAST_TRANSACTIONS_FOR_CYCLES = 30
_SHAPES_KEPT = 30


def choose_round_seconds(budget_seconds: float, sides: int) -> float:
    """`budget_seconds` is this workload's share, or infinite if --rounds was given."""
    if math.isinf(budget_seconds):
        return sides * _SECONDS_A_SIDE_WITHOUT_A_BUDGET
    return min(budget_seconds / _WANTED_ROUNDS, sides * _MOST_SECONDS_A_SIDE)


class _LogSide:
    def __init__(self, side: Side, stack: ExitStack, scratch: Path, *, writes: bool) -> None:
        assert isinstance(side.client, LogClient)
        self.side, self.client, self.player = side, side.client, side.client.player
        self.sliced = SlicedSide(side, stack, scratch, writes=writes)
        self.read_bytes = self.sliced.watch.read_bytes()  # It waits for all other sessions to end.
        self.checkpoints = Checkpoints(side, stack)
        self.spacing = spacing_factor(side.placement.settings)
        self.is_checkpoint_due = False
        self._first_slice = 0
        self._totals: dict[str, float] = {}

    def take_turn(self, batch: Batch, meters: Sequence[Meter]) -> None:
        self.sliced.freezer.resume()
        self.player.prepare(batch)
        self.sliced.do_in_a_turn(partial(self._play, batch), meters)

    def begin_measuring(self) -> None:
        self._first_slice = len(self.sliced.slices)
        self.player.outcome = Outcome(errors=self.player.outcome.errors)  # The warm-up's errors count too.
        self.sliced.freezer.resume()
        self._totals = self._read_totals()
        self.sliced.freezer.stop()

    def finish(self, shapes: Sequence[str], log_seconds: float) -> tuple[list[Sample], Record]:
        sliced, outcome, steady = self.sliced, self.player.outcome, self.client.workload.steady
        self.client.check(outcome, len(self.player.transactions))
        sliced.freezer.resume()
        totals = self._read_totals()
        ends, latencies = np.array(self.player.transactions).T
        clock = OwnClock(
            sliced.slices, TransactionLog(np.zeros_like(ends), ends, latencies, np.zeros_like(ends))
        )
        samples, record = clock.measure(self._first_slice, len(sliced.slices), has_whole_transactions=True)
        self.player.close()
        self.checkpoints.close()
        record.read_bytes = (sliced.watch.read_bytes() - self.read_bytes) / len(ends)
        if steady:
            record.totals = {
                name: totals[name] - self._totals[name] for name in totals.keys() & self._totals.keys()
            }
            record.timeline = clock.timeline(self._first_slice, len(sliced.slices), self.checkpoints.spans)
        script = self.client.script
        record.replay = ReplayRecord(
            replayable=script.tally.replayable,
            held_by_backup=script.tally.held_by_backup,
            failed_in_log=script.tally.failed_in_log,
            left_out=script.tally.left_out,
            gap_seconds=script.gap_seconds if script.tally.writes else 0,
            lacks_roles=self.client.lacks_roles,
            has_unchecked_keys=self.client.has_unchecked_keys,
            share_of_log=len(ends) / script.transaction_count,
            log_seconds=log_seconds,
            rows=outcome.rows,
            share_of_empty_writes=outcome.empty_writes / outcome.statements,
            seconds=sum(outcome.seconds.values()),
            shapes={shape: (outcome.calls[shape], outcome.seconds[shape]) for shape in shapes},
            errors=[
                (condition_of(code), shape, count)
                for (code, shape), count in outcome.errors.most_common(_SHAPES_KEPT)
            ],
        )
        return samples, record.model_dump(mode="json")

    def _play(self, batch: Batch) -> None:
        if self.is_checkpoint_due:
            self.is_checkpoint_due = False
            self.checkpoints.wait()
            self.checkpoints.request()
        self.player.play(batch)

    def _read_totals(self) -> dict[str, float]:
        self.checkpoints.read_log()
        return self.sliced.watch.totals(self.sliced.freezer.children()) | {
            "checkpoints": len(self.checkpoints.spans)
        }


class LogRound:
    def __init__(
        self,
        sides: list[Side],
        survey: Survey,
        seconds: float,
        meters: Sequence[Meter],
        rng: random.Random,
        on_progress: Callable[[float], None],
    ) -> None:
        """The round replays for about `seconds` in all, or to the end of the log."""
        self._plain_sides, self._survey, self._seconds = sides, survey, seconds
        self._meters, self._rng, self._on_progress = meters, rng, on_progress
        assert sides[0].placement.script
        self._script = sides[0].placement.script
        self._sides: list[_LogSide] = []
        self._replayed, self._log_time, self._turn_size = 0, self._script.start_seconds, 1

    def run(self, scratch: Path) -> tuple[Round, list[Record]]:
        warm_caches(self._rng.sample(self._plain_sides, len(self._plain_sides)))
        with ExitStack() as stack:
            for side in self._plain_sides:
                with failures_of(side):
                    self._sides.append(_LogSide(side, stack, scratch, writes=self._survey.writes))
            with ExitStack() as turns:
                for meter in self._meters:
                    turns.enter_context(meter.attached([side.client for side in self._plain_sides]))
                for each in self._sides:
                    turns.callback(each.sliced.freezer.resume)
                    each.sliced.freezer.stop()
                self._replay(turns.enter_context(closing(self._script.reader())))
            results = self._results()
        for each in self._sides:
            each.sliced.take_back_wal()
        samples, records = zip(*results, strict=True)
        return list(samples), list(records)

    def _replay(self, reader: Reader) -> None:
        self._started, total = time.monotonic(), self._script.transaction_count
        if not self._plain_sides[0].client.workload.steady:
            self._play(reader, self._seconds, total, math.inf)
            return
        if total < _LEAST_TRANSACTIONS_FOR_CYCLES:
            with failures_of(self._plain_sides[0]):
                raise OperationFailed(f"a log of {total} transactions is too short for --steady")
        group = max(_LEAST_MEASURED_CYCLES, *(side.spacing for side in self._sides))
        cycle = (
            self._seconds / (1 + group),
            math.ceil(total / (1 + group)),
            _LONGEST_CYCLE_IN_THE_LOG_SECONDS,
        )
        self._play(reader, *cycle)
        self._on_each(_LogSide.begin_measuring)
        cycles = 0
        while self._replayed < total and (cycles % group or not cycles or self._share_done() < 1):
            for side in self._sides:
                side.is_checkpoint_due = self._survey.writes and cycles % side.spacing == 0
            self._play(reader, *cycle)
            cycles += 1
        self._on_each(lambda side: side.sliced.do_in_a_turn(side.checkpoints.wait, self._meters))

    def _play(self, reader: Reader, seconds: float, transactions: int, log_seconds: float) -> None:
        """Take turns until one of the three limits is reached, or the log ends."""
        deadline, log_deadline = time.monotonic() + seconds, self._log_time + log_seconds
        end = min(self._replayed + transactions, self._script.transaction_count)
        while self._replayed < end:
            batch = reader.take(min(self._turn_size, end - self._replayed))
            self._on_each(partial(_LogSide.take_turn, batch=batch, meters=self._meters))
            self._replayed, self._log_time = self._replayed + len(batch.transactions), batch.end_seconds
            longest = max(side.sliced.slices[-1].end - side.sliced.slices[-1].start for side in self._sides)
            fitting = math.ceil(len(batch.transactions) * _TURN_SECONDS / longest)
            # A batch ends with its slowest session alone at work, so each session should have several in it.
            least = min(4 * self._script.sessions_at_once, math.ceil(fitting * 10))
            self._turn_size = min(max(fitting, least), 4 * self._turn_size, _MOST_IN_A_TURN)
            self._on_progress(min(self._share_done(), 1))
            if time.monotonic() > deadline or self._log_time > log_deadline:
                return

    def _share_done(self) -> float:
        return (time.monotonic() - self._started) / self._seconds

    def _on_each(self, step: Callable[[_LogSide], None]) -> None:
        for side in self._rng.sample(self._sides, len(self._sides)):
            with failures_of(side.side):
                step(side)

    def _results(self) -> list[tuple[list[Sample], Record]]:
        seconds = [side.player.outcome.seconds for side in self._sides]
        heaviest = sorted(seconds[0], key=lambda shape: -max(each.get(shape, 0) for each in seconds))
        results = []
        for side in self._sides:
            with failures_of(side.side):
                results.append(
                    side.finish(heaviest[:_SHAPES_KEPT], self._log_time - self._script.start_seconds)
                )
        return results
