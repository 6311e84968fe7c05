"""What pgbench's transactions show on one side: their rate, their latencies, and how many of them failed.

A transaction fails with a serialization error or a deadlock. Any other error ends the workload.
"""

import math
import operator
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pagelab.lab.analysis.statistics import Total, estimate, linearised, mean_interval
from pagelab.lab.load.record import LoadRecord
from pagelab.lab.load.running_load import Numbers
from pagelab.lab.runs.samples import Sample

RATE = "transactions_per_second"
PERCENTILES = {"latency_p50_seconds": 0.5, "latency_p99_seconds": 0.99, "latency_p999_seconds": 0.999}
_SAMPLES_BEYOND_A_PERCENTILE = 10
_CLOCK_SECONDS = 1e-6  # The resolution of pgbench's log.


class Histogram(NamedTuple):
    latencies: Numbers  # They ascend.
    counts: Numbers

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def percentile(self, share: float) -> float:
        rank = int(self.total * share)
        return float(self.latencies[np.searchsorted(self.counts.cumsum(), rank, side="right")])

    def seconds_of_slowest(self, count: int) -> float:
        slower = self.total - self.counts.cumsum()
        return float(self.latencies @ np.clip(count - slower, 0, self.counts))


class RoundOfLoad(NamedTuple):
    seconds: float
    succeeded: Histogram
    failed: int
    retried: int = 0


class Transactions:
    """All the timed transactions of one side."""

    def __init__(self, rounds: Sequence[RoundOfLoad]) -> None:
        self.rounds = rounds
        self.failed = sum(each.failed for each in rounds)
        latencies, counts = map(np.concatenate, zip(*(each.succeeded for each in rounds), strict=True))
        order = latencies.argsort()
        self.succeeded = Histogram(latencies[order], counts[order])
        self.attempted = self.succeeded.total + self.failed

    @classmethod
    def of_records(cls, records: Sequence[LoadRecord]) -> Self:
        def one(record: LoadRecord) -> RoundOfLoad:
            succeeded = Histogram(
                np.array(record.latency_microseconds) / 1e6, np.array(record.latency_counts, float)
            )
            return RoundOfLoad(record.seconds, succeeded, record.failed, record.retried)

        return cls(list(map(one, records)))

    @classmethod
    def of_bursts(cls, rounds: Sequence[Sequence[Sample]], attempts_in_a_burst: int) -> Self:
        """A burst attempts a fixed number of transactions, and its sample holds those that succeeded."""

        def one(bursts: Sequence[Sample]) -> RoundOfLoad:
            latencies = np.sort(np.concatenate([burst.latencies for burst in bursts], dtype=float))
            failed = sum(attempts_in_a_burst - burst.work for burst in bursts)
            return RoundOfLoad(
                sum(burst.value for burst in bursts), Histogram(latencies, np.ones(len(latencies))), failed
            )

        return cls(list(map(one, rounds)))

    @property
    def work_by_time(self) -> list[Total]:
        return [Total(each.succeeded.total, each.seconds) for each in self.rounds]

    @cached_property
    def percentiles(self) -> dict[str, float]:
        """Return the latency percentiles that have enough transactions beyond them."""
        return {
            name: self.succeeded.percentile(share)
            for name, share in PERCENTILES.items()
            if self.succeeded.total * (1 - share) >= _SAMPLES_BEYOND_A_PERCENTILE
        }

    @property
    def load(self) -> dict[str, float]:
        rate = self.succeeded.total / sum(each.seconds for each in self.rounds)
        counts = {"attempted_transactions": self.attempted, "failed_transactions": self.failed}
        retried = sum(each.retried for each in self.rounds)
        return {
            RATE: rate,
            **self.percentiles,
            **counts,
            **({"retried_transactions": retried} if retried else {}),
        }

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Return each figure's own 95% confidence interval, from the spread between the rounds."""
        low, high = mean_interval(linearised(self.work_by_time))
        return {RATE: (math.exp(low), math.exp(high))} | {
            name: self._interval(name) for name in self.percentiles
        }

    def _interval(self, name: str) -> tuple[float, float]:
        logarithms = self.logarithms_by_round(name)
        low, high = (math.exp(end - statistics.fmean(logarithms)) for end in mean_interval(logarithms))
        return low * self.percentiles[name], high * self.percentiles[name]

    def logarithms_by_round(self, percentile: str) -> list[float]:
        latencies = (each.succeeded.percentile(PERCENTILES[percentile]) for each in self.rounds)
        return [math.log(max(latency, _CLOCK_SECONDS)) for latency in latencies]

    def saves_work_by_failing(self, other: "Transactions", margin_percent: float) -> bool:
        """Return whether this side's extra failures could have spared it more time than the margin.

        Nothing tells what a failed transaction would have cost, so they are taken to be the slowest ones.
        """
        extra = round(self.failed / self.attempted * other.attempted) - other.failed
        seconds_of = other.succeeded.seconds_of_slowest
        return extra > 0 and seconds_of(extra) > margin_percent / 100 * seconds_of(other.succeeded.total)

    def surely_fails_more(self, other: "Transactions", margin_percent: float) -> bool:
        """Return whether the rounds agree that this side fails more, so that it is not chance."""
        here, there = (
            [math.log(each.succeeded.total / (each.succeeded.total + each.failed)) for each in side.rounds]
            for side in (self, other)
        )
        return estimate(list(map(operator.sub, here, there)), 1, margin_percent, keep_outliers=True).high < 0
