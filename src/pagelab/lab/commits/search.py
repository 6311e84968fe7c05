"""The search, which knows nothing of git or servers. Commits are positions, the good one being 0.

A span that is slower is split, and both halves are measured: each may hold a culprit. No commit is ever
called good or bad, so one noisy answer cannot send the search the wrong way for good.

The search picks its candidates because they looked slow, so its numbers flatter them. Each is therefore
measured again, in new rounds, and only that measurement is a verdict.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from pagelab.lab.analysis.statistics import Estimate, Ratios, estimate

Purpose = Literal["range", "search", "confirm"]

FIRST_ROUNDS = 8
_LOOKS = 5


class CommitRange(NamedTuple):
    old: int
    new: int
    workloads: tuple[str, ...]


@dataclass(frozen=True)
class StoppingRule:
    """When a comparison has had enough rounds. They double until every workload is settled."""

    first_rounds: int
    margin_percent: float
    budget_seconds: float
    looks: int = _LOOKS
    comparisons: int = 1

    def corrected_for(self, tests: int) -> "StoppingRule":
        """For verdicts. Every look is another chance of a false alarm, so every look is counted."""
        return replace(self, comparisons=tests * self.looks)

    def rounds_wanted(self, ratios: Collection[Ratios], seconds: Sequence[float]) -> int:
        """Only the rounds up to each look count, so a resumed comparison decides as it would have."""
        rounds = self.first_rounds
        for _ in range(self.looks - 1):
            if len(seconds) < rounds or 2 * sum(seconds[:rounds]) > self.budget_seconds:
                break
            if all(self.is_settled(self.judge(each, rounds)) for each in ratios):
                break
            rounds *= 2
        return rounds

    def judge(self, ratios: Ratios, rounds: int) -> Estimate:
        seen = ratios.by_round[:rounds]
        return estimate(seen, self.comparisons, self.margin_percent, keep_outliers=ratios.keeps_outliers)

    def is_settled(self, found: Estimate) -> bool:
        return found.verdict == "slower" or found.high < self.margin_percent


class UnusableCommit(Exception):
    """The commit that was to split a span cannot be measured."""


class Comparer(Protocol):
    def compare(
        self, span: CommitRange, rule: StoppingRule, purpose: Purpose, middle: int | None
    ) -> dict[str, Estimate]:
        """By workload. Raises UnusableCommit only for `middle`, which is one of the span's ends."""


class SearchResult(NamedTuple):
    confirmations: list[tuple[CommitRange, dict[str, Estimate]]]
    undecided: list[tuple[CommitRange, Estimate]]  # Neither cleared nor followed; each has one workload.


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

    pending = list(
        still_suspect(whole, comparer.compare(whole, rule.corrected_for(len(whole.workloads)), "range", None))
    )
    candidates = []
    while pending:
        span = pending.pop()
        if halves := _split(span, lambda half, middle: comparer.compare(half, rule, "search", middle)):
            pending += [each for half, found in halves for each in still_suspect(half, found)]
        else:
            candidates.append(span)

    longer = replace(rule, first_rounds=2 * rule.first_rounds, looks=rule.looks - 1)
    strict = longer.corrected_for(sum(len(candidate.workloads) for candidate in candidates))
    return SearchResult(
        [(each, comparer.compare(each, strict, "confirm", None)) for each in sorted(candidates)], undecided
    )


def _split(
    span: CommitRange, compare: Callable[[CommitRange, int], dict[str, Estimate]]
) -> list[tuple[CommitRange, dict[str, Estimate]]]:
    """Empty if no commit inside it can be measured."""
    tried = [span.old, span.new]
    while True:
        # Broken commits come in runs, so the next try is as far from all earlier ones as it can be.
        low, high = max(itertools.pairwise(sorted(tried)), key=lambda gap: gap[1] - gap[0])
        if high - low == 1:
            return []
        middle = (low + high) // 2
        try:
            halves = (span._replace(new=middle), span._replace(old=middle))
            return [(half, compare(half, middle)) for half in halves]
        except UnusableCommit:
            tried.append(middle)
