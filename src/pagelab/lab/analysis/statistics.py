"""Compute a change, its confidence interval and a verdict from samples.

Turns within a round share a server start and a code layout, so they are not independent. Each round is
reduced to one log ratio, and only the spread between rounds says how sure we are.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scipy.special import stdtrit

Verdict = Literal["slower", "faster", "same", "unsure"]

FALSE_ALARM_RATE = 0.05

_TRIMMED_SHARE_OF_TURNS, _TRIMMED_SHARE_OF_ROUNDS = 0.25, 0.1  # Each is cut from both ends.
_SMALLEST_GAP_IN_MARGINS = 0.25  # A change exactly on the margin would need endless rounds to decide.


class Ratios(NamedTuple):
    by_round: list[float]  # The logarithm of each round's ratio.
    keeps_outliers: bool


@dataclass(frozen=True)
class Estimate:
    """A change and its confidence interval, in percent. Positive is slower."""

    change: float
    low: float
    high: float
    verdict: Verdict
    rounds_needed: int | None  # The estimated number of rounds that would decide an unsure verdict.


def paired_log_ratio(baseline: Sequence[float], variant: Sequence[float]) -> float:
    """Return the mean of the middle half of the turns' log ratios, which a stall cannot move."""
    ratios = sorted(math.log(new / old) for old, new in zip(baseline, variant, strict=True))
    cut = round(len(ratios) * _TRIMMED_SHARE_OF_TURNS)
    return statistics.fmean(ratios[cut : len(ratios) - cut])


def estimate(
    log_ratios: Sequence[float], comparisons: int, margin_percent: float, *, keep_outliers: bool = False
) -> Estimate:
    """Estimate a change, with a 95% confidence interval that is Bonferroni-corrected for `comparisons`.

    Now and then one server start is far off for its whole life. So the centre is a trimmed mean, and its
    error comes from the winsorized spread (Tukey and McLaughlin).
    """
    count = len(log_ratios)
    cut = 0 if keep_outliers else int(count * _TRIMMED_SHARE_OF_ROUNDS)
    kept = sorted(log_ratios)[cut : count - cut]
    kept_share = len(kept) / count
    centre = statistics.fmean(kept)
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut) / kept_share

    # With few rounds, a trimmed mean has heavier tails than the usual degrees of freedom allow for.
    lost_freedom = 2 if cut else 1

    def half_width(rounds: int) -> float:
        quantile = stdtrit(rounds * kept_share - lost_freedom, 1 - FALSE_ALARM_RATE / 2 / comparisons)
        return float(quantile) * spread / math.sqrt(rounds)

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
