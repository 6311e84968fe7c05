"""Planned looks: when a run checks its results, what that costs, and when a result counts as decided.

The moments depend on the budget alone. Each look gets a fixed share of the 5% of intervals that may miss the
truth, and the final result gets what is left. So the chance that any of them misses is at most 5%, whatever
rule picks the one that is reported. The early shares are small, which keeps the final interval narrow.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pagelab.lab.analysis.statistics import Estimate
from pagelab.lab.runs.samples import TIME, Round

LEAST_ROUNDS = 6
# A load that has run for less time than this on a side may not have met its rare stalls yet.
_LEAST_SECONDS_OF_A_LOAD = 10
_SHARES_OF_THE_BUDGET = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
_SHARE_OF_ONE_LOOK = 0.04
_HALF_WIDTH_IN_MARGINS, _HALF_WIDTH_IN_CHANGES = 1 / 2, 1 / 20


class Look(NamedTuple):
    rounds: int
    is_decided: bool


def can_look(rounds: Sequence[Round], *, is_load: bool) -> bool:
    baseline_seconds = sum(sample.readings.get(TIME, 0) for sides in rounds for sample in sides[0])
    return len(rounds) >= LEAST_ROUNDS and (not is_load or baseline_seconds >= _LEAST_SECONDS_OF_A_LOAD)


def moments_passed(spent_seconds: float, budget_seconds: float) -> int:
    return sum(spent_seconds >= share * budget_seconds for share in _SHARES_OF_THE_BUDGET)


def share_of_errors(looks: int, *, is_at_a_look: bool) -> float:
    """Return the share of the 5% that an interval may use, at a look or after `looks` of them."""
    return _SHARE_OF_ONE_LOOK if is_at_a_look else 1 - looks * _SHARE_OF_ONE_LOOK


def is_decided(found: Estimate, margin_percent: float) -> bool:
    """Return whether more rounds would tell nothing of use.

    Knowing the sign is not enough. The interval must lie wholly within the margin or wholly beyond it, and
    must be narrow: half the margin on either side, or a twentieth of a large change.
    """
    percents = low, change, high = found.low, found.change, found.high
    is_beyond = low > margin_percent or high < -margin_percent
    if not (found.verdict == "same" or (is_beyond and found.verdict != "unsure")):
        return False
    if low == high:  # The change is exact, or from zero, or to zero.
        return True
    if low <= -100:
        return False
    low, change, high, margin = (math.log1p(percent / 100) for percent in (*percents, margin_percent))
    return (high - low) / 2 <= max(margin * _HALF_WIDTH_IN_MARGINS, abs(change) * _HALF_WIDTH_IN_CHANGES)
