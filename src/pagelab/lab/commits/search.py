"""The bisection's search, without git or servers. Commits are numbered from 0, which is the good one.

A range that got slower is split, and both halves are measured, because each may hold a culprit. No commit is
ever marked good or bad, so one noisy result cannot permanently mislead the search.

Suspects are selected for looking slow, so the search overestimates their slowdown. Each is therefore measured
again in new rounds, and only that measurement gives a verdict.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from pagelab.lab.analysis.statistics import Estimate

Purpose = Literal["range", "search", "confirm"]

FIRST_ROUNDS = 8
_LOOKS = 5


class CommitRange(NamedTuple):
    old: int
    new: int
    workloads: tuple[str, ...]


@dataclass(frozen=True)
class StoppingRule:
    """Decides when a comparison stops. Its rounds double, with a look at the results each time."""

    first_rounds: int
    margin_percent: float
    budget_seconds: float
    looks: int = _LOOKS
    comparisons: int = 1

    def corrected_for(self, tests: int) -> "StoppingRule":
        """Correct for multiple comparisons. Every look at every test is another chance of a false alarm."""
        return replace(self, comparisons=tests * self.looks)

    def rounds_wanted(self, judge: Callable[[int], Iterable[Estimate]], seconds: Sequence[float]) -> int:
        """Replay the looks on the rounds so far, so that a resumed comparison makes the same decisions.

        `judge` returns the estimates from the given number of rounds.
        """
        rounds = self.first_rounds
        for _ in range(self.looks - 1):
            if len(seconds) < rounds or 2 * sum(seconds[:rounds]) > self.budget_seconds:
                break
            if all(map(self.is_settled, judge(rounds))):
                break
            rounds *= 2
        return rounds

    def most_suspect(self, by_measure: Iterable[Estimate]) -> Estimate:
        """Return the estimate that speaks for a workload: one that got worse, or else one still in doubt."""
        return max(
            by_measure,
            key=lambda each: (each.change > self.margin_percent, each.verdict == "slower", each.high),
        )

    def is_settled(self, found: Estimate) -> bool:
        return found.verdict == "slower" or found.high < self.margin_percent


class UnusableCommit(Exception):
    """The commit at which a range was to be split cannot be measured."""


class Comparer(Protocol):
    def compare(
        self, span: CommitRange, rule: StoppingRule, purpose: Purpose, middle: int | None
    ) -> dict[str, Estimate]:
        """Return each workload's change. Only the end named `middle` may raise UnusableCommit."""


class SearchResult(NamedTuple):
    confirmations: list[tuple[CommitRange, dict[str, Estimate]]]
    undecided: list[tuple[CommitRange, Estimate]]  # These ranges may be slower, but were not searched.


def search(whole: CommitRange, comparer: Comparer, rule: StoppingRule) -> SearchResult:
    undecided: list[tuple[CommitRange, Estimate]] = []

    def still_suspect(span: CommitRange, found: dict[str, Estimate]) -> Iterator[CommitRange]:
        # When the rounds run out, a likely slowdown is followed: that risks only time.
        slow = tuple(label for label, each in found.items() if each.change > rule.margin_percent)
        for label, each in found.items():
            if label not in slow and not rule.is_settled(each):
                undecided.append((span._replace(workloads=(label,)), each))
        if slow:
            yield span._replace(workloads=slow)

    overall = comparer.compare(whole, rule.corrected_for(len(whole.workloads)), "range", None)
    pending = list(still_suspect(whole, overall))
    candidates = []
    while pending:
        span = pending.pop()
        if halves := _split(span, lambda half, middle: comparer.compare(half, rule, "search", middle)):
            pending += [each for half, found in halves for each in still_suspect(half, found)]
        else:
            candidates.append(span)

    longer = replace(rule, first_rounds=2 * rule.first_rounds, looks=rule.looks - 1)
    strict = longer.corrected_for(sum(len(candidate.workloads) for candidate in candidates))
    confirmations = [(each, comparer.compare(each, strict, "confirm", None)) for each in sorted(candidates)]
    return SearchResult(confirmations, undecided)


def _split(
    span: CommitRange, compare: Callable[[CommitRange, int], dict[str, Estimate]]
) -> list[tuple[CommitRange, dict[str, Estimate]]]:
    """Measure both halves of a range. Return an empty list if no commit inside it can be measured."""
    tried = [span.old, span.new]
    while True:
        # Broken commits tend to be adjacent, so try the middle of the widest gap between earlier tries.
        low, high = max(itertools.pairwise(sorted(tried)), key=lambda gap: gap[1] - gap[0])
        if high - low == 1:
            return []
        middle = (low + high) // 2
        try:
            halves = (span._replace(new=middle), span._replace(old=middle))
            return [(half, compare(half, middle)) for half in halves]
        except UnusableCommit:
            tried.append(middle)
