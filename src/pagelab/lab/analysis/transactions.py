"""What pgbench's transactions show: their rate, their latencies, and how many of them failed.

A burst attempts a fixed number of transactions, and its sample holds those that succeeded. The rest failed
with a serialization error or a deadlock; any other error ends the workload.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from pagelab.lab.analysis.changes import certain_change
from pagelab.lab.analysis.result_types import Change, Result
from pagelab.lab.analysis.statistics import estimate
from pagelab.lab.runs.samples import Sample

_PERCENTILES = {"latency_p50_seconds": 0.5, "latency_p99_seconds": 0.99, "latency_p999_seconds": 0.999}
_SAMPLES_BEYOND_A_PERCENTILE = 10
_CLOCK_SECONDS = 1e-6  # The resolution of pgbench's log.


@dataclass(frozen=True)
class Transactions:
    """All the timed transactions of one side."""

    rounds: list[list[Sample]]
    attempts_in_a_burst: int

    @cached_property
    def attempted(self) -> int:
        return self.attempts_in_a_burst * sum(map(len, self.rounds))

    @cached_property
    def failed(self) -> int:
        return self.attempted - sum(burst.work for bursts in self.rounds for burst in bursts)

    @cached_property
    def latencies_by_round(self) -> list[list[float]]:
        return [sorted(each for burst in bursts for each in burst.latencies) for bursts in self.rounds]

    @cached_property
    def latencies(self) -> list[float]:
        return list(heapq.merge(*self.latencies_by_round))

    @cached_property
    def percentiles(self) -> dict[str, float]:
        """Return the latency percentiles that have enough transactions beyond them."""
        return {
            name: _percentile(self.latencies, share)
            for name, share in _PERCENTILES.items()
            if len(self.latencies) * (1 - share) >= _SAMPLES_BEYOND_A_PERCENTILE
        }

    @property
    def load(self) -> dict[str, float]:
        rate = 1 / seconds_per_transaction([burst for bursts in self.rounds for burst in bursts])
        counts = {"attempted_transactions": self.attempted, "failed_transactions": self.failed}
        return {"transactions_per_second": rate, **self.percentiles, **counts}

    def saves_work_by_failing(self, other: "Transactions", margin_percent: float) -> bool:
        """Return whether this side's extra failures could have spared it more time than the margin.

        Nothing tells what a failed transaction would have cost, so they are taken to be the slowest ones.
        """
        extra = self.failed - other.failed
        return extra > 0 and sum(other.latencies[-extra:]) > margin_percent / 100 * sum(other.latencies)

    def surely_fails_more(self, other: "Transactions", margin_percent: float) -> bool:
        """Return whether the rounds agree that this side fails more, so that it is not chance."""
        pairs = zip(self.latencies_by_round, other.latencies_by_round, strict=True)
        ratios = [math.log(len(here) / len(there)) for here, there in pairs]
        return estimate(ratios, 1, margin_percent, keep_outliers=True).high < 0


def seconds_per_transaction(bursts: list[Sample]) -> float:
    """Divide the total time by the transactions that succeeded, so that stalls and failures count."""
    return sum(burst.value for burst in bursts) / sum(burst.work for burst in bursts)


def with_transactions(
    result: Result, old: Transactions, new: Transactions, comparisons: float, margin_percent: float
) -> Result:
    """Add pgbench's figures to a result. A side that fails more can be judged slower, but no better."""
    result = replace(
        result,
        on_baseline=replace(result.on_baseline, load=old.load),
        on_variant=replace(result.on_variant, load=new.load),
    )
    if old.failed or new.failed:
        failures = (
            f"Of {old.attempted:,} transactions on each side, {old.failed:,} failed on "
            f'"{result.baseline}" and {new.failed:,} on "{result.variant}", with serialization errors or '
            "deadlocks. The times are for each transaction that succeeded."
        )
        result = replace(result, warnings=(failures, *result.warnings))
    sides = ((result.variant, new, old, "slower"), (result.baseline, old, new, "faster"))
    for label, side, other, verdict_against_it in sides:
        if not side.saves_work_by_failing(other, margin_percent):
            continue
        needs_more_rounds = result.verdict == "unsure" and not side.surely_fails_more(other, margin_percent)
        if result.verdict == verdict_against_it or needs_more_rounds:
            return result  # The latencies are left out, since they are of different transactions.
        reason = (
            f'The verdict is unsure, because "{label}" failed more transactions and may have done less work.'
        )
        return replace(
            result,
            verdict="unsure",
            seconds_needed=None,
            fails_more=label,
            warnings=(*result.warnings, reason),
        )
    return replace(result, changes=(*_latency_changes(old, new, comparisons), *result.changes))


def _latency_changes(old: Transactions, new: Transactions, comparisons: float) -> Iterator[Change]:
    """Yield the percentiles that changed. The spread between the rounds gives the interval."""
    for name, share in _PERCENTILES.items():
        if name in old.percentiles and name in new.percentiles:
            before, after = (
                [max(_percentile(each, share), _CLOCK_SECONDS) for each in side.latencies_by_round]
                for side in (old, new)
            )
            yield from certain_change(name, before, after, comparisons * len(_PERCENTILES))


def _percentile(ordered: list[float], share: float) -> float:
    return ordered[int(len(ordered) * share)]
