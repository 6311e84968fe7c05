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
_OPPOSITES: dict[Verdict, Verdict] = {"slower": "faster", "faster": "slower"}


@dataclass(frozen=True)
class Estimate:
    """A change and its confidence interval, in percent. Positive is slower."""

    change: float
    low: float
    high: float
    verdict: Verdict
    rounds_needed: int | None  # The estimated number of rounds that would decide an unsure verdict.

    def mirrored(self) -> "Estimate":
        """Return the estimate with its sign turned, for a figure that is better when it is higher."""
        verdict = _OPPOSITES.get(self.verdict, self.verdict)
        return Estimate(-self.change, -self.high, -self.low, verdict, self.rounds_needed)


class Ratios(NamedTuple):
    by_round: list[float]  # The logarithm of each round's ratio.
    keeps_outliers: bool
    allows_for_skew: bool = False
    # If one side reads zero throughout there are no ratios, and `by_round` has the other side's readings.
    zero_side: Literal["", "baseline", "variant"] = ""
    bias_percent: float = 0  # An error of this size may be in every round alike.

    def estimate(self, comparisons: float, margin_percent: float) -> Estimate:
        if self.zero_side:
            return _against_zero(self.by_round, comparisons, is_rise=self.zero_side == "baseline")
        return estimate(
            self.by_round,
            comparisons,
            margin_percent,
            keep_outliers=self.keeps_outliers,
            allow_for_skew=self.allows_for_skew,
            bias_percent=self.bias_percent,
        )


class Total(NamedTuple):
    """What one side used in one round, and how many operations or transactions it did for that."""

    amount: float
    work: float


def paired_log_ratio(baseline: Sequence[float], variant: Sequence[float]) -> float:
    """Return the mean of the middle half of the turns' log ratios, which a stall cannot move."""
    ratios = sorted(math.log(new / old) for old, new in zip(baseline, variant, strict=True))
    cut = round(len(ratios) * _TRIMMED_SHARE_OF_TURNS)
    return statistics.fmean(ratios[cut : len(ratios) - cut])


def ratios_of_totals(baseline: Sequence[Total], variant: Sequence[Total]) -> Ratios:
    """Compare the sides' total amount for their total work.

    A mean of logarithms would understate a long stall, and cannot take a zero. Here each round gets the
    logarithm of the overall ratio, plus how far that round pulls on it (the delta method).
    """
    old_amounts, new_amounts = ([total.amount for total in side] for side in (baseline, variant))
    if not any(old_amounts):
        if not any(new_amounts):
            return Ratios([0.0] * len(baseline), keeps_outliers=True)
        return Ratios(new_amounts, keeps_outliers=True, zero_side="baseline")
    if not any(new_amounts):
        return Ratios(old_amounts, keeps_outliers=True, zero_side="variant")
    by_round = [new - old for old, new in zip(linearised(baseline), linearised(variant), strict=True)]
    return Ratios(by_round, keeps_outliers=True, allows_for_skew=True)


def estimate(
    log_ratios: Sequence[float],
    comparisons: float,
    margin_percent: float,
    *,
    keep_outliers: bool = False,
    allow_for_skew: bool = False,
    bias_percent: float = 0,
) -> Estimate:
    """Estimate a change, with a 95% confidence interval that is Bonferroni-corrected for `comparisons`.

    Now and then one server start is far off for its whole life. So the centre is a trimmed mean, and its
    error comes from the winsorized spread (Tukey and McLaughlin).

    If outliers are kept and lie on one side, as stalls do, a run that met too few of them underestimates both
    the mean and the spread. `allow_for_skew` extends that end by the first term of the Edgeworth expansion.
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
        return _quantile(rounds * kept_share - lost_freedom, comparisons) * spread / math.sqrt(rounds)

    stretch = 0.0
    if allow_for_skew and spread:
        skewness = statistics.fmean(((each - centre) / spread) ** 3 for each in kept)
        stretch = skewness * (2 * _quantile(math.inf, comparisons) ** 2 + 1) / 6 * spread / count
    change = _percent(centre)
    low = _percent(centre - half_width(count) + min(stretch, 0) - bias_percent / 100)
    high = _percent(centre + half_width(count) + max(stretch, 0) + bias_percent / 100)
    verdict = _verdict(change, low, high, margin_percent)
    if verdict != "unsure":
        return Estimate(change, low, high, verdict, None)
    gap = abs(change) if abs(change) > margin_percent else margin_percent - abs(change)
    wanted_width = math.log1p(max(gap, margin_percent * _SMALLEST_GAP_IN_MARGINS) / 100)
    needed = count + 1
    while half_width(needed) > wanted_width:
        needed = math.ceil(needed * 1.1)
    return Estimate(change, low, high, verdict, max(needed, 2 * count))


def step_between(before: Estimate, after: Estimate, margin_percent: float) -> Estimate:
    """Estimate the step from one change to another that was measured in other rounds."""
    (old_low, old, old_high), (new_low, new, new_high) = (
        [
            math.log1p(max(percent / 100, math.nextafter(-1, 0)))
            for percent in (each.low, each.change, each.high)
        ]
        for each in (before, after)
    )
    change = _percent(new - old)
    low = _percent(new - old - math.hypot(new - new_low, old_high - old))
    high = _percent(new - old + math.hypot(new_high - new, old - old_low))
    return Estimate(change, low, high, _verdict(change, low, high, margin_percent), None)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% confidence interval of a mean of rounds."""
    half_width = _quantile(len(values) - 1, 1) * statistics.stdev(values) / math.sqrt(len(values))
    return statistics.fmean(values) - half_width, statistics.fmean(values) + half_width


def linearised(totals: Sequence[Total]) -> list[float]:
    """Return a number for each round, whose mean is the logarithm of the total amount over the total work."""
    amount, work = (statistics.fmean(column) for column in zip(*totals, strict=True))
    return [math.log(amount / work) + total.amount / amount - total.work / work for total in totals]


def _against_zero(readings: Sequence[float], comparisons: float, *, is_rise: bool) -> Estimate:
    """A change from or to zero is certain if the rounds agree that the other side is above zero."""
    count, change = len(readings), math.inf if is_rise else -100.0
    half_width = _quantile(count - 1, comparisons) * statistics.stdev(readings) / math.sqrt(count)
    if statistics.fmean(readings) > half_width:
        return Estimate(change, change, change, "slower" if is_rise else "faster", None)
    return Estimate(change, -100.0, math.inf, "unsure", None)


def _quantile(degrees_of_freedom: float, comparisons: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - FALSE_ALARM_RATE / 2 / comparisons))


def _verdict(change: float, low: float, high: float, margin: float) -> Verdict:
    if low > 0 and change > margin:
        return "slower"
    if high < 0 and change < -margin:
        return "faster"
    return "same" if -margin <= low and high <= margin else "unsure"


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))  # Two wild rounds can give an interval beyond any float.
