"""When a run looks at its instruction counts, and what each look costs.

Counts vary so little that three rounds usually decide. So the looks come after 3, 6, 12, ... rounds. The
first may use half of the 5% of intervals that miss the truth, the next a quarter, and so on. If the budget
ends between two looks, that result takes the share of the later one.
"""

from pagelab.lab.study.model import MIN_ROUNDS

# Addresses and the length of a path move a count by up to this much, and may do so in every round alike.
RESOLUTION_PERCENT = 0.01


def next_look(rounds: int) -> int:
    """Return the number of rounds at the first look that comes at or after `rounds`."""
    look = MIN_ROUNDS
    while look < rounds:
        look *= 2
    return look


def share_of_count_errors(rounds: int) -> float:
    """Return the share of the 5% that a result of so many rounds may use."""
    return MIN_ROUNDS / next_look(rounds) / 2
