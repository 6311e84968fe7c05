"""From samples to a verdict.

Turns within a round share a server start and a code layout, so they are not independent. Each round is
reduced to one log ratio, and only the spread between rounds says how sure we are.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

Verdict = Literal["slower", "faster", "same", "unsure"]

FALSE_ALARM_RATE = 0.05

_TRIMMED_SHARE = 0.25
_SMALLEST_GAP_IN_MARGINS = 0.25  # A change right on the margin would take for ever to place.


@dataclass(frozen=True)
class Estimate:
    """In percent; positive is slower."""

    change: float
    low: float
    high: float
    verdict: Verdict
    rounds_needed: int | None  # For an unsure verdict, about how many rounds would settle it.


def paired_log_ratio(baseline: Sequence[float], variant: Sequence[float]) -> float:
    """The mean of the middle half of the turns' log ratios: a stall on either side does not move it."""
    ratios = sorted(math.log(theirs / ours) for ours, theirs in zip(baseline, variant, strict=True))
    cut = round(len(ratios) * _TRIMMED_SHARE)
    return statistics.fmean(ratios[cut : len(ratios) - cut])


def estimate(log_ratios: Sequence[float], comparisons: int, margin_percent: float) -> Estimate:
    """All of a run's `comparisons` intervals hold together, but for FALSE_ALARM_RATE of runs (Bonferroni)."""
    count = len(log_ratios)
    centre, spread = statistics.fmean(log_ratios), statistics.stdev(log_ratios)

    def half_width(rounds: int) -> float:
        return float(stdtrit(rounds - 1, 1 - FALSE_ALARM_RATE / 2 / comparisons)) * spread / math.sqrt(rounds)

    change, low, high = (_percent(centre + side * half_width(count)) for side in (0, -1, 1))
    verdict = _verdict(change, low, high, margin_percent)
    if verdict != "unsure":
        return Estimate(change, low, high, verdict, None)
    gap = abs(change) if abs(change) > margin_percent else margin_percent - abs(change)
    wanted_width = math.log1p(max(gap, margin_percent * _SMALLEST_GAP_IN_MARGINS) / 100)
    needed = count + 1
    while half_width(needed) > wanted_width:
        needed = math.ceil(needed * 1.1)
    return Estimate(change, low, high, verdict, max(needed, 2 * count))


def _verdict(change: float, low: float, high: float, margin: float) -> Verdict:
    if low > 0 and change > margin:
        return "slower"
    if high < 0 and change < -margin:
        return "faster"
    return "same" if -margin <= low and high <= margin else "unsure"


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))  # Two wild rounds can give an interval beyond any float.
