"""Place numbers on an axis, in percent of its length, so that charts fit any width without a script."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pagelab.lab import Result

_WANTED_STEPS = 5
_PADDING = 0.04
_LETTER_PERCENT = 2.4  # The width of a letter in the narrowest chart.
_LARGEST_LINEAR_PERCENT = 150
_LOGARITHMIC_FROM_RATIO = 16
_INTERVAL_REACH = 2.5  # In multiples of the largest change. A wider interval is cut off.


class Tick(NamedTuple):
    at: float
    text: str


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    marked: Sequence[tuple[float, str]]
    warp: Callable[[float], float] = float

    def at(self, value: float) -> float:
        """Return the position of a value. A value beyond either end is placed on that end."""
        low, high, here = map(self.warp, (self.low, self.high, min(max(value, self.low), self.high)))
        share = (here - low) / (high - low) if high > low else 0.5
        return 100 * (_PADDING + share * (1 - 2 * _PADDING))

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.at(value), text) for value, text in self.marked if self.low <= value <= self.high]


class Interval(NamedTuple):
    at: float
    low: float
    high: float
    is_cut_below: bool
    is_cut_above: bool
    verdict: str


def interval_of(result: Result, scale: Scale) -> Interval:
    low, high = result.low_percent, result.high_percent
    at = scale.at(result.change_percent)
    return Interval(at, scale.at(low), scale.at(high), low < scale.low, high > scale.high, result.tone)


def change_scale(results: Collection[Result], margin_percent: float) -> Scale:
    """Return a scale for zero, the margin and every change. A very wide interval is cut off."""
    around_margin = 2 * margin_percent, max(-2 * margin_percent, -(100 + margin_percent) / 2)
    changes = [*around_margin, *(_drawn(result.change_percent) for result in results)]
    reach = _INTERVAL_REACH * max(map(abs, changes))
    ends = [end for result in results for end in (result.low_percent, result.high_percent)]
    low = max(min(changes + ends), -reach, -100 + (100 + min(changes)) / _INTERVAL_REACH)
    low, high = min(low, *changes), min(max(changes + ends), reach)
    if high <= _LARGEST_LINEAR_PERCENT:
        return Scale(low, high, [(value, _percent(value)) for value in _round_numbers(low, high)])
    ratios = _powers(1 + low / 100, 1 + high / 100, base=2)
    marked = [(100 * (ratio - 1), _percent(100 * (ratio - 1))) for ratio in ratios]
    return Scale(low, high, marked, lambda percent: math.log(max(1 + percent / 100, math.ulp(0))))


def size_of_change(change_percent: float) -> float:
    """Return a size by which a halving and a doubling are alike."""
    return abs(math.log1p(_drawn(change_percent) / 100))


def _drawn(change_percent: float) -> float:
    """A change from or to zero fits no scale, so it is drawn as cut off at the end of a wide one."""
    return {math.inf: 100, -100: -90}.get(change_percent, change_percent)


def value_scale(values: Collection[float], show: Callable[[float], str], unit: float = 1) -> Scale:
    """Return a scale from zero with ticks at multiples of `unit`, or a logarithmic one for a wide range."""
    low, high = min(values), max(values) or 1
    if low > 0 and high / low >= _LOGARITHMIC_FROM_RATIO:
        marks = _powers(low, high, base=10 if unit == 1 else 2)
        return Scale(low, high, [(mark, show(mark)) for mark in marks], math.log)
    marks = [unit * each for each in _round_numbers(0, high / unit)]
    are_counts = all(value % 1 == 0 for value in values)
    return Scale(0, high, [(mark, show(mark)) for mark in marks if mark % 1 == 0 or not are_counts])


def sweep_scale(positions: Sequence[float], labels: Sequence[tuple[float, str]]) -> Scale:
    """Return the scale of a sweep, with as many of its labels as fit side by side."""
    low, high = min(positions), max(positions)
    gaps = [after - before for (before, _), (after, _) in itertools.pairwise(labels)]
    is_doubling = low > 0 and len(gaps) > 1 and gaps[-1] >= 2 * gaps[0]
    bare = Scale(low, high, (), math.log if is_doubling else float)
    room = _LETTER_PERCENT * (max((len(text) for _, text in labels), default=0) + 1)
    kept: list[tuple[float, str]] = []
    for position, text in labels:
        if not kept or bare.at(position) - bare.at(kept[-1][0]) >= room:
            kept.append((position, text))
    return Scale(low, high, kept, bare.warp)


def _round_numbers(low: float, high: float) -> list[float]:
    least = (high - low) / _WANTED_STEPS
    magnitude = 10.0 ** math.floor(math.log10(least))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= least)
    return [round(count * step, 15) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _powers(low: float, high: float, base: float) -> list[float]:
    first, last = math.ceil(math.log(low, base)), math.floor(math.log(high, base))
    stride = max(math.ceil((last - first + 1) / _WANTED_STEPS), 1)
    return [base**exponent for exponent in range(first, last + 1) if exponent % stride == 0]


def _percent(value: float) -> str:
    return f"{value:+,.0f}%" if abs(value) >= 10 else f"{value:+.2g}%" if value else "0"
