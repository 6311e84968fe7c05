"""Run one round of a concurrent load: warm the caches, start the clients, and let the sides take turns."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from pagelab.lab.load.client import OperationFailed
from pagelab.lab.load.pgbench_errors import all_failed
from pagelab.lab.load.running_load import TransactionLog
from pagelab.lab.load.side import Side
from pagelab.lab.meters.meter import Meter
from pagelab.lab.rounds.loads.cycles import Cycles, measured_cycles
from pagelab.lab.rounds.loads.own_clock import OwnClock
from pagelab.lab.rounds.loads.pace import Pace
from pagelab.lab.rounds.loads.sliced_side import SlicedSide
from pagelab.lab.rounds.loads.standby_measurement import StandbyMeasurement, time_replays
from pagelab.lab.rounds.loads.warm_caches import warm_caches
from pagelab.lab.rounds.server_group import failures_of
from pagelab.lab.runs.facts import Survey
from pagelab.lab.runs.samples import Record, Round, Sample
from pagelab.lab.study.steady_settings import stretch_of

_WARM_UP_FACTOR_WITHOUT_ALL_DATA = 4  # The load must first replace what the cache was filled with.
_COLD_CACHES = "A server lacks pg_prewarm, so all caches were warmed by the load alone. Install its contrib."
_NOT_SETTLED = "In some rounds the load was still speeding up when the longest warm-up ended."


class LoadRound:
    def __init__(
        self,
        sides: list[Side],
        survey: Survey,
        pace: Pace,
        meters: Sequence[Meter],
        rng: random.Random,
        on_progress: Callable[[float], None],
    ) -> None:
        """`on_progress` is called between turns, with an estimate of the share of the round that is done."""
        self._plain_sides, self._survey, self._pace = sides, survey, pace
        self._meters, self._rng, self._on_progress = meters, rng, on_progress
        self._workload = sides[0].client.workload
        self._seed = rng.getrandbits(31)
        self._sides: list[SlicedSide] = []
        self._cycles: dict[SlicedSide, Cycles] = {}
        self._standbys: dict[SlicedSide, StandbyMeasurement] = {}
        self._logs: dict[SlicedSide, TransactionLog] = {}

    def run(self, scratch: Path, warnings: list[str]) -> tuple[Round, list[Record]]:
        """Return each side's samples and its record, which also keeps `warnings`."""
        caches = warm_caches(self._rng.sample(self._plain_sides, len(self._plain_sides)))
        factor = 1 if caches == "all data" or self._pace.is_unbroken else _WARM_UP_FACTOR_WITHOUT_ALL_DATA
        self._warm_up_slices = round(self._pace.warm_up_seconds * factor / self._pace.slice_seconds)
        self._measured_slices = round(self._pace.measured_seconds / self._pace.slice_seconds)
        with ExitStack() as stack:
            for side in self._plain_sides:
                with failures_of(side):
                    self._sides.append(SlicedSide(side, stack, scratch, writes=self._survey.writes))
            for sliced in self._shuffled() if self._workload.standby else ():
                with failures_of(sliced.side):
                    self._standbys[sliced] = StandbyMeasurement(sliced, stack, scratch, self._survey)
            before = self._read_bytes()
            self._run_loads()
            read_bytes = [now - was for now, was in zip(self._read_bytes(), before, strict=True)]
            if self._standbys:
                time_replays(list(self._standbys.values()), self._survey, self._pace, self._rng)
        for sliced in self._sides:
            sliced.take_back_wal()
        warnings = [*warnings, _COLD_CACHES] if caches == "cold" else warnings
        samples, records = zip(*self._results(read_bytes, warnings), strict=True)
        return list(samples), list(records)

    def _read_bytes(self) -> list[float]:
        counts = []
        for sliced in self._sides:
            with failures_of(sliced.side):
                counts.append(sliced.watch.read_bytes())
        return counts

    def _run_loads(self) -> None:
        with ExitStack() as stack:
            for meter in self._meters:
                stack.enter_context(meter.attached([side.client for side in self._plain_sides]))
            for sliced in self._sides:
                stack.callback(sliced.freezer.resume)
                sliced.freezer.stop()
            if self._pace.is_unbroken:
                self._one_after_the_other(stack)
            else:
                self._in_turns(stack)

    def _in_turns(self, stack: ExitStack) -> None:
        for sliced in self._shuffled():
            with failures_of(sliced.side):
                self._begin_cycles(sliced, stack)
                sliced.freezer.stop()
        for sliced in self._shuffled():
            with failures_of(sliced.side):
                self._start_load(sliced, self._pace.slice_seconds)
                sliced.stop()
        while not all(map(self._is_done, self._sides)):
            for sliced in self._shuffled():
                with failures_of(sliced.side):
                    sliced.take_turn(self._pace.slice_seconds, self._meters)
            self._show_progress()
        for sliced in self._sides:
            with failures_of(sliced.side):
                self._logs[sliced] = sliced.finish()

    def _one_after_the_other(self, stack: ExitStack) -> None:
        for sliced in self._shuffled():
            with failures_of(sliced.side):
                self._begin_cycles(sliced, stack)
                with self._standbys[sliced].following() if self._standbys else nullcontext():
                    self._start_load(sliced, self._pace.warm_up_seconds + self._pace.measured_seconds)
                    while not self._is_done(sliced):
                        sliced.keep_running(self._pace.slice_seconds, self._meters)
                        self._show_progress()
                    self._logs[sliced] = sliced.finish()
                sliced.freezer.stop()

    def _shuffled(self) -> list[SlicedSide]:
        return self._rng.sample(self._sides, len(self._sides))

    def _begin_cycles(self, sliced: SlicedSide, stack: ExitStack) -> None:
        sliced.freezer.resume()
        if self._workload.steady:
            self._cycles[sliced] = Cycles(
                sliced, self._pace, stretch_of(self._workload, len(self._sides)), stack
            )

    def _start_load(self, sliced: SlicedSide, seconds_until_a_stop: float) -> None:
        seen = self._survey.observations[self._sides.index(sliced)]
        rate = self._workload.clients / seen.latency_seconds
        transactions = min(self._workload.rate or rate, rate) * seconds_until_a_stop
        sliced.start_load(self._seed, transactions * seen.counters["wal_bytes"])

    def _is_done(self, sliced: SlicedSide) -> bool:
        if self._workload.steady:
            return self._cycles[sliced].is_done
        return len(sliced.slices) > self._warm_up_slices + self._measured_slices

    def _show_progress(self) -> None:
        if self._workload.steady:
            self._on_progress(sum(cycles.share_done for cycles in self._cycles.values()) / len(self._sides))

    def _results(self, read_bytes: list[float], warnings: list[str]) -> list[tuple[list[Sample], Record]]:
        spans = measured_cycles([self._cycles[sliced] for sliced in self._sides]) if self._cycles else []
        results = []
        for position, sliced in enumerate(self._sides):
            log = self._logs[sliced]
            clock = OwnClock(sliced.slices, log)
            first, end = 1 + self._warm_up_slices, len(sliced.slices)
            if spans:
                start, finish = spans[position]
                first, end = start.slices, finish.slices
            samples, record = clock.measure(first, end, at_fixed_rate=bool(self._workload.rate))
            with failures_of(sliced.side):
                if not record.latency_counts:
                    raise all_failed(sliced.side.server.log()) if record.failed else _none_ended()
            record.read_bytes = read_bytes[position] / len(log.ends)
            record.warnings = list(warnings)
            if spans:
                cycles = self._cycles[sliced]
                shared = start.totals.keys() & finish.totals.keys()
                record.totals = {name: finish.totals[name] - start.totals[name] for name in sorted(shared)}
                record.timeline = clock.timeline(first, end, cycles.checkpoints.spans)
                record.checkpoint_kind = self._pace.checkpoint_kind
                record.warnings += [] if cycles.has_settled else [_NOT_SETTLED]
            if self._standbys:
                measured = sliced.slices[first].start, sliced.slices[end - 1].end
                self._standbys[sliced].add_figures(samples, record, *measured)
            results.append((samples, record.model_dump(mode="json")))
        return results


def _none_ended() -> OperationFailed:
    return OperationFailed("no transaction ended in a whole round, though they did in the untimed first run")
