"""Run one round: relink the servers, then for each workload start them, warm up and take turns."""

import math
import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from pagelab.lab.load.standby import copy_for_standby
from pagelab.lab.meters.selection import meters_for
from pagelab.lab.rounds.counting import count_round
from pagelab.lab.rounds.loads.ageing import AgedJob, age_data
from pagelab.lab.rounds.loads.load_round import LoadRound
from pagelab.lab.rounds.loads.log_round import LogRound, choose_round_seconds
from pagelab.lab.rounds.loads.pace import choose_slice_counts, pace_of
from pagelab.lab.rounds.loads.warm_caches import warm_caches
from pagelab.lab.rounds.machine import RunMarker
from pagelab.lab.rounds.server_group import Job, ServerGroup, WorkloadFailed
from pagelab.lab.rounds.turns import take_turns
from pagelab.lab.runs.facts import Survey
from pagelab.lab.runs.samples import Record, Round

_WANTED_ROUNDS = 12
_START_AND_STOP_SECONDS = 0.15  # This estimate sets the length of rounds, and not their number.
_SHORT_TURN_SECONDS = 0.1
_MAX_TURNS = 500
# How long one workload is timed in a round. When layouts differ they are most of the noise, and only more
# rounds help; when they do not, longer rounds waste less on starting servers.
_SLICE_SECONDS_ACROSS_LAYOUTS, _SLICE_SECONDS_IN_ONE_LAYOUT = 0.15, 0.35


OnProgress = Callable[[float, int], None]  # It gets the share of a round that is done, and the host count.


class TurnCounts(NamedTuple):
    """The number of turns in a round. In a turn, each side runs one operation, or one slice of a load."""

    warm_up_turns: int
    timed_turns: int

    def seconds(self, survey: Survey) -> float:
        return sum(self) * survey.turn_seconds + _START_AND_STOP_SECONDS


def choose_turn_counts(
    job: Job, survey: Survey, workload_count: int, budget_seconds: float, *, layouts_differ: bool
) -> TurnCounts:
    if job.workload.log:  # Its turns vary in size, so the length of a round is stored, in milliseconds.
        return TurnCounts(
            0, math.ceil(1000 * choose_round_seconds(budget_seconds / workload_count, len(job.settings)))
        )
    if job.workload.is_sliced:
        share = budget_seconds / workload_count
        return TurnCounts(*choose_slice_counts(job, survey, share, layouts_differ=layouts_differ))
    if not survey.is_repeatable:
        return TurnCounts(0, 1)
    warm_up_turns = 2 if survey.turn_seconds < _SHORT_TURN_SECONDS else 1
    share = budget_seconds / _WANTED_ROUNDS / workload_count - TurnCounts(warm_up_turns, 0).seconds(survey)
    seconds = min(share, _SLICE_SECONDS_ACROSS_LAYOUTS if layouts_differ else _SLICE_SECONDS_IN_ONE_LAYOUT)
    return TurnCounts(warm_up_turns, min(max(math.ceil(seconds / survey.turn_seconds), 1), _MAX_TURNS))


class Task(NamedTuple):
    """What every round does for one workload."""

    job: Job
    survey: Survey
    turns: TurnCounts


class FinishedRound(NamedTuple):
    number: int
    seconds: float
    samples: dict[str, Round]
    failures: dict[str, WorkloadFailed]
    other_runs: list[int]  # The process ids of other runs that were measuring on the same machine.
    host: str = ""  # It is empty for this machine.
    records: Mapping[str, list[Record]] = {}  # For each workload that keeps them, one for each variant.


class RoundRunner(Protocol):
    def run_round(self, numbers: list[int], tasks: dict[str, Task], on_progress: OnProgress) -> FinishedRound:
        """Run any one of the rounds in `numbers`, and return it."""


class LocalRoundRunner:
    def __init__(self, servers: ServerGroup, seed: int, marker: RunMarker) -> None:
        self._servers, self._seed, self._marker = servers, seed, marker
        self._aged: dict[str, AgedJob] = {}

    def run_round(self, numbers: list[int], tasks: dict[str, Task], on_progress: OnProgress) -> FinishedRound:
        number, started = numbers[0], time.monotonic()
        # Each round has its own seed, so it is the same whenever and wherever it runs.
        rng = random.Random(f"{self._seed} {number}")
        self._servers.relink(rng)
        samples, records, failures = {}, {}, {}
        for done, label in enumerate(rng.sample(list(tasks), len(tasks))):

            def show(share: float, done: int = done) -> None:
                on_progress((done + share) / len(tasks), 1)

            show(0)
            try:
                job, survey, _ = tasks[label]
                if job.workload.is_counted:
                    samples[label] = count_round(self._servers, job, survey, number, rng)
                elif job.workload.log:
                    samples[label], records[label] = self._measure_log(tasks[label], number, rng, show)
                elif job.workload.is_sliced:
                    samples[label], records[label] = self._measure_load(tasks[label], number, rng, show)
                else:
                    samples[label] = self._measure_operations(tasks[label], number, rng)
            except WorkloadFailed as failure:
                failures[label] = failure
        seconds = time.monotonic() - started
        return FinishedRound(number, seconds, samples, failures, self._marker.others(), records=records)

    def _measure_operations(self, task: Task, number: int, rng: random.Random) -> Round:
        job, survey, turns = task
        rotation = number if survey.can_rotate else 0
        with self._servers.running(job, rng, writes=survey.writes, rotation=rotation) as sides:
            if job.workload.memory and job.workload.kind != "replay":
                warm_caches(sides)
            meters = meters_for(job.workload)
            return take_turns(sides, meters, rng, turns.warm_up_turns, range(turns.timed_turns))

    def _measure_load(
        self, task: Task, number: int, rng: random.Random, show: Callable[[float], None]
    ) -> tuple[Round, list[Record]]:
        job, survey, turns = task
        pace, label = pace_of(job, survey, turns), job.workload.label
        if pace.ageing_seconds and label not in self._aged:
            self._aged[label] = age_data(self._servers, job, survey, pace.ageing_seconds)
        job, warnings = self._aged.get(label, AgedJob(job, []))
        rotation = number if survey.can_rotate else 0
        # Under --steady, autovacuum may change the data even if the load does not.
        writes = survey.writes or job.workload.steady
        with self._servers.running(
            job, rng, writes=writes, rotation=rotation, before_start=copy_for_standby
        ) as sides:
            load = LoadRound(sides, survey, pace, meters_for(job.workload), rng, show)
            return load.run(self._servers.scratch, warnings)

    def _measure_log(
        self, task: Task, number: int, rng: random.Random, show: Callable[[float], None]
    ) -> tuple[Round, list[Record]]:
        job, survey, turns = task
        # Any statement may call a function that writes.
        with self._servers.running(
            job, rng, writes=True, rotation=number if survey.can_rotate else 0
        ) as sides:
            replay = LogRound(sides, survey, turns.timed_turns / 1000, meters_for(job.workload), rng, show)
            return replay.run(self._servers.scratch)
