"""Decide how long a load's slices, warm-up and cycles are, from the budget and the untimed first run."""

import math
from typing import Literal, NamedTuple

from pagelab.lab.rounds.server_group import Job
from pagelab.lab.runs.facts import Survey
from pagelab.lab.study.steady_settings import default_checkpoint_timeout, has_default_spacing, spacing_factor

# A read, a write or a sleep that is under way when a side is stopped ends off its clock. A slice of many
# latencies keeps that gain small, while a short slice keeps the machine's drift out of the comparison.
_LATENCIES_IN_A_SLICE, _LATENCIES_IN_A_LONG_TURN = 25, 10
_SHORTEST_SLICE_SECONDS, _SHORTEST_STEADY_SLICE_SECONDS, _LONGEST_SLICE_SECONDS = 0.015, 0.04, 1.0
_UNBROKEN_STEP_SECONDS = 0.1

_WANTED_ROUNDS = 12
_WARM_UP_SECONDS = 0.1
_LEAST_SECONDS, _MOST_SECONDS_ACROSS_LAYOUTS, _MOST_SECONDS_IN_ONE_LAYOUT = 0.1, 0.5, 0.75
_LEAST_UNBROKEN_SECONDS, _MOST_UNBROKEN_SECONDS, _LEAST_ARRIVALS = 0.5, 2.0, 20

_LEAST_ROUNDS_WITH_TIMED_CHECKPOINTS = 5
_MEASURED_SHORT_CYCLES = 2
_SHORTEST_CYCLE_SECONDS, _LONGEST_SHORT_CYCLE_SECONDS, _LONGEST_READING_CYCLE_SECONDS = 0.3, 5.0, 2.0


class Pace(NamedTuple):
    """All times are on a side's own clock."""

    slice_seconds: float
    is_unbroken: bool  # Each side runs its whole round at once, and its clients are never stopped.
    warm_up_seconds: float
    measured_seconds: float  # Under --steady this is a minimum, which is made up to whole cycles.
    cycle_seconds: float = 0  # It is 0 if the server's own checkpoints end the cycles.
    checkpoint_kind: Literal["", "spread", "immediate"] = ""
    ageing_seconds: float = 0  # The time limit for ageing the data of all sides.


def choose_slice_counts(
    job: Job, survey: Survey, budget_seconds: float, *, layouts_differ: bool
) -> tuple[int, int]:
    """Return the slices of the warm-up and of the measurement, which a run stores in order to resume.

    `budget_seconds` is this workload's share. Under --steady the first count is the length of a cycle, or 0
    if the server decides that.
    """
    workload, latency = job.workload, _latency_seconds(survey)
    share = budget_seconds / _WANTED_ROUNDS / len(job.settings)
    if workload.steady:
        first, measured = _steady_seconds(job, survey, share, budget_seconds)
    elif _is_unbroken(job, survey):
        first = max(2 * _WARM_UP_SECONDS, 2 * latency)
        for_arrivals = _LEAST_ARRIVALS / workload.rate if workload.rate else 0
        least = max(_LEAST_UNBROKEN_SECONDS, _LATENCIES_IN_A_LONG_TURN * latency, for_arrivals)
        measured = max(min(share, _MOST_UNBROKEN_SECONDS), least)
    else:
        most = _MOST_SECONDS_ACROSS_LAYOUTS if layouts_differ else _MOST_SECONDS_IN_ONE_LAYOUT
        first, measured = _WARM_UP_SECONDS, max(min(share, most), _LEAST_SECONDS)
    step = _slice_seconds(job, survey)
    return math.ceil(first / step), math.ceil(measured / step)


def pace_of(job: Job, survey: Survey, slice_counts: tuple[int, int]) -> Pace:
    step = _slice_seconds(job, survey)
    first, measured = (count * step for count in slice_counts)
    pace = Pace(step, _is_unbroken(job, survey), first, measured)
    if not job.workload.steady:
        return pace
    if not survey.writes:
        return pace._replace(cycle_seconds=first)
    sides = len(job.settings)
    if first:
        ageing = sides * (first + measured)
        return pace._replace(cycle_seconds=first, checkpoint_kind="immediate", ageing_seconds=ageing)
    ageing = (
        _timed_round_seconds(job) if has_default_spacing(job.workload, job.settings) else 4 * sides * measured
    )
    return pace._replace(checkpoint_kind="spread", ageing_seconds=ageing)


def _steady_seconds(job: Job, survey: Survey, share: float, budget_seconds: float) -> tuple[float, float]:
    longest = _LONGEST_SHORT_CYCLE_SECONDS if survey.writes else _LONGEST_READING_CYCLE_SECONDS
    shortest = max(_SHORTEST_CYCLE_SECONDS, _LATENCIES_IN_A_LONG_TURN * _latency_seconds(survey))
    if job.workload.rate:
        shortest = max(shortest, _LEAST_ARRIVALS / job.workload.rate)
    cycle = max(min(share / (1 + _MEASURED_SHORT_CYCLES), longest), shortest)
    measured = (_MEASURED_SHORT_CYCLES - 0.5) * cycle
    if survey.writes and not has_default_spacing(job.workload, job.settings):
        return 0, measured
    if survey.writes and budget_seconds >= _LEAST_ROUNDS_WITH_TIMED_CHECKPOINTS * _timed_round_seconds(job):
        return 0, shortest
    return cycle, measured


def _timed_round_seconds(job: Job) -> float:
    """Return the length of a round of two timed checkpoint cycles, one to warm up and one to measure."""
    sides = len(job.settings)
    longest = default_checkpoint_timeout(job.workload, sides) * max(map(spacing_factor, job.settings))
    return 2 * longest * (sides if job.workload.follows_the_wall_clock else 1)


def _is_unbroken(job: Job, survey: Survey) -> bool:
    """Stops would distort a fixed rate or a standby's lag, and slow transactions need long turns."""
    is_slow = _LATENCIES_IN_A_SLICE * _latency_seconds(survey) > _LONGEST_SLICE_SECONDS
    return job.workload.follows_the_wall_clock or (is_slow and not job.workload.steady)


def _slice_seconds(job: Job, survey: Survey) -> float:
    if _is_unbroken(job, survey):
        return _UNBROKEN_STEP_SECONDS
    shortest = _SHORTEST_STEADY_SLICE_SECONDS if job.workload.steady else _SHORTEST_SLICE_SECONDS
    latency = _latency_seconds(survey)
    longest = max(_LONGEST_SLICE_SECONDS, _LATENCIES_IN_A_LONG_TURN * latency)
    return min(max(_LATENCIES_IN_A_SLICE * latency, shortest), longest)


def _latency_seconds(survey: Survey) -> float:
    return max(observation.latency_seconds for observation in survey.observations)
