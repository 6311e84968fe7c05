"""Fit a series with flat and sloping segments, as few as its noise allows.

The fit has the least sum of squared errors, in standard errors, plus a penalty for each segment and a smaller
one for each slope. Dynamic programming finds it exactly (optimal partitioning).
"""

import math
from typing import NamedTuple

import numpy as np

from pagelab.lab.commits.history.noise import Numbers

_LEAST_POINTS_OF_A_SLOPE = 4
# A slope is cheap, so that a change is a step only if a step fits it clearly better than a ramp.
_PENALTY_OF_A_SLOPE = 0.3
# Twice the log-likelihood by which the true place of a change falls short of the best in 1% of cases.
_PLACE_TOLERANCE = 10.6


class Points(NamedTuple):
    positions: Numbers
    values: Numbers
    errors: Numbers

    def part(self, selection: slice) -> "Points":
        return Points(*(column[selection] for column in self))


class Segment(NamedTuple):
    start: int  # This and the end, which is excluded, are indexes of points.
    end: int
    centre: float  # The weighted mean of the positions.
    level: float  # The fitted value there.
    slope: float
    level_variance: float
    slope_variance: float  # It is zero for a flat segment.

    def at(self, position: float) -> float:
        return self.level + self.slope * (position - self.centre)

    def variance_at(self, position: float) -> float:
        return self.level_variance + self.slope_variance * (position - self.centre) ** 2


class Fit:
    def __init__(self, points: Points, threshold: float, margin: float) -> None:
        """`threshold` is the number of standard errors from which a difference is certain."""
        self._points, self._threshold, self._margin = points, threshold, margin
        count = len(points.values)
        least, last = np.zeros(count + 1), [(0, False)]
        for end in range(1, count + 1):
            costs, has_slope = (each[::-1] for each in self._costs(points.part(slice(end - 1, None, -1))))
            start = int(np.argmin(least[:end] + costs))
            least[end] = least[start] + costs[start] + threshold**2
            last.append((start, bool(has_slope[start])))
        self.segments: list[Segment] = []
        while count:
            start, is_sloping = last[count]
            self.segments.insert(0, self._segment(start, count, is_sloping))
            count = start

    def possible_starts(self, before: Segment, after: Segment) -> tuple[int, int]:
        """Return the first and the last point at which `after` could as well begin."""
        both = self._points.part(slice(before.start, after.end))
        left, right = self._costs(both)[0], self._costs(both.part(slice(None, None, -1)))[0][::-1]
        costs = left[:-1] + right[1:]
        likely = before.start + 1 + np.flatnonzero(costs <= costs.min() + _PLACE_TOLERANCE)
        return int(likely[0]), int(likely[-1])

    def _costs(self, points: Points) -> tuple[Numbers, Numbers]:
        """Return the cost of one segment over the first 1, 2, 3... points, and whether it slopes."""
        weights = points.errors**-2
        x, y = points.positions - points.positions[0], points.values - points.values[0]
        total, sum_x, sum_y = np.cumsum(weights), np.cumsum(weights * x), np.cumsum(weights * y)
        flat = np.cumsum(weights * y * y) - sum_y**2 / total
        spread = np.cumsum(weights * x * x) - sum_x**2 / total
        covariance = np.cumsum(weights * x * y) - sum_x * sum_y / total
        counts = np.arange(1, len(x) + 1)
        slope = np.divide(covariance, spread, out=np.zeros(len(x)), where=counts >= _LEAST_POINTS_OF_A_SLOPE)
        sloping = flat - slope * covariance + _PENALTY_OF_A_SLOPE * self._threshold**2
        # Where each point is certainly beyond the margin from the one before, these are steps in a row.
        rise = np.abs(slope * x) / np.maximum(counts - 1, 1)
        is_gentle = rise <= np.maximum(self._margin, self._threshold * np.sqrt(2 * counts / total))
        has_slope = is_gentle & (sloping < flat)
        return np.where(has_slope, sloping, flat), has_slope

    def _segment(self, start: int, end: int, is_sloping: bool) -> Segment:
        x, y, errors = self._points.part(slice(start, end))
        weights = errors**-2
        centre, level = (float(np.average(each, weights=weights)) for each in (x, y))
        spread = float((weights * (x - centre) ** 2).sum()) if is_sloping else math.inf
        slope = float((weights * (x - centre) * (y - level)).sum()) / spread
        return Segment(start, end, centre, level, slope, 1 / float(weights.sum()), 1 / spread)
