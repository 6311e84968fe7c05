"""Find the steps and the drift in one workload's levels, without git or servers.

The levels are fitted with segments, so that the commits on either side of a step pool their rounds. A jump
between two segments is a step if it is certain and beyond the margin. Between the steps, every rise or fall
of the fit that is certain and beyond the margin is drift.

Certain means beyond a threshold that is Bonferroni-corrected for every commit of every series. Choosing the
segments from the same data makes that approximate, so the tests check the false alarms by simulation.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pagelab.lab.analysis.statistics import FALSE_ALARM_RATE
from pagelab.lab.commits.history.noise import Level, noise_of
from pagelab.lab.commits.history.segments import Fit, Points, Segment

_LEAST_ERROR_IN_MARGINS = 0.01  # Exact figures have no error, and a weight needs one.
_FLAT_SHARE_OF_THE_MARGIN = 0.1  # Drift begins and ends where the fit is this near to its extremes.


class Shift(NamedTuple):
    """A change between the commits at two positions, in percent."""

    old: int
    new: int
    change: float
    low: float
    high: float


class Jump(NamedTuple):
    shift: Shift  # It is between the two neighbouring levels where it most likely happened.
    first: int  # Any commit from this position to the last may be its cause.
    last: int


class Shifts(NamedTuple):
    steps: list[Jump]
    drifts: list[Shift]
    fitted: list[float]  # In percent, for the reference and then for each level.


def find_shifts(
    levels: Sequence[Level],
    margin_percent: float,
    *,
    series_count: int = 1,
    least_error: float = 0,
    may_scatter: bool = True,
) -> Shifts:
    if not levels:
        return Shifts([], [], [0.0])
    margin = math.log1p(margin_percent / 100)
    least_error = max(least_error, _LEAST_ERROR_IN_MARGINS * margin)
    noise = noise_of(levels, least_error=least_error, may_scatter=may_scatter)
    threshold = float(stdtrit(noise.freedom, 1 - FALSE_ALARM_RATE / 2 / len(levels) / series_count))
    positions = [0, *(each.position for each in levels)]
    values = np.array([0, *(each.value for each in levels)], float)
    fit = Fit(Points(np.array(positions, float), values, noise.errors), threshold, margin)
    owners = [segment for segment in fit.segments for _ in range(segment.start, segment.end)]
    fitted = [owner.at(position) for owner, position in zip(owners, positions, strict=True)]

    def certain_shift(old: int, new: int, at: tuple[float, float]) -> Shift | None:
        change, error = _difference(owners[old], owners[new], *at)
        if abs(change) <= threshold * error or abs(_percent(change)) <= margin_percent:
            return None
        percents = (_percent(change + sign * threshold * error) for sign in (0, -1, 1))
        return Shift(positions[old], positions[new], *percents)

    steps, cuts = [], [0]
    for before, after in itertools.pairwise(fit.segments):
        middle = (positions[after.start - 1] + positions[after.start]) / 2
        if shift := certain_shift(after.start - 1, after.start, (middle, middle)):
            first, last = fit.possible_starts(before, after)
            steps.append(Jump(shift, positions[first - 1] + 1, positions[last]))
            cuts.append(after.start)
    drifts = [
        shift
        for start, end in itertools.pairwise([*cuts, len(positions)])
        for old, new in _swings(fitted, start, end, margin)
        if (shift := certain_shift(old, new, (positions[old], positions[new])))
    ]
    return Shifts(steps, drifts, list(map(_percent, fitted)))


def _difference(old: Segment, new: Segment, old_at: float, new_at: float) -> tuple[float, float]:
    """Return the difference between two fitted values, and its standard error."""
    if old is new:
        variance = old.slope_variance * (new_at - old_at) ** 2
    else:
        variance = old.variance_at(old_at) + new.variance_at(new_at)
    return new.at(new_at) - old.at(old_at), math.sqrt(variance)


def _swings(values: list[float], start: int, end: int, margin: float) -> Iterator[tuple[int, int]]:
    """Yield the ends of each rise and fall by more than the margin. A smaller setback does not end one."""
    low = high = start
    direction = 0
    for index in range(start, end):
        if direction and direction * (values[high if direction > 0 else low] - values[index]) > margin:
            yield _without_flat_ends(values, min(low, high), max(low, high), margin)
            low, high = (index, high) if direction > 0 else (low, index)
        low, high = min(low, index, key=values.__getitem__), max(high, index, key=values.__getitem__)
        if values[high] - values[low] > margin:
            direction = 1 if high > low else -1
    if direction:
        yield _without_flat_ends(values, min(low, high), max(low, high), margin)


def _without_flat_ends(values: list[float], old: int, new: int, margin: float) -> tuple[int, int]:
    """Leave out the commits at either end over which nothing moved, unless they are part of a slope."""
    flat = min(_FLAT_SHARE_OF_THE_MARGIN * margin, abs(values[new] - values[old]) / (new - old) / 2)
    first = max(index for index in range(old, new) if abs(values[index] - values[old]) <= flat)
    last = min(index for index in range(first + 1, new + 1) if abs(values[index] - values[new]) <= flat)
    return first, last


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))
