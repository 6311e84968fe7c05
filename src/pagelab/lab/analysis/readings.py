"""Reduce the samples of one measure to a value for each side, and to one ratio for each round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pagelab.lab.analysis.count_looks import RESOLUTION_PERCENT
from pagelab.lab.analysis.statistics import Ratios, Total, paired_log_ratio, ratios_of_totals
from pagelab.lab.runs.samples import CPU, INSTRUCTIONS, MEMORY, WAL, Round, Sample
from pagelab.lab.study.measures import Measure


@dataclass(frozen=True)
class Readings:
    """One measure of one workload, in all rounds and on all sides."""

    measure: Measure
    rounds: Sequence[Round]
    is_load: bool  # Whether a sample holds many transactions.
    format_version: int

    @property
    def counts_everything(self) -> bool:
        """Return whether totals are compared, because a stall or a burst of WAL is part of the answer."""
        return self.measure.reading in (WAL, INSTRUCTIONS) or (
            self.is_load and self.measure.reading != MEMORY
        )

    def value(self, side: int) -> float:
        """Return the figure that is shown for a side."""
        if self.measure.reading == MEMORY:
            return statistics.median(self.by_round(side))
        return self._typical([sample for sides in self.rounds for sample in sides[side]])

    def by_round(self, side: int) -> list[float]:
        return [self._typical(sides[side]) for sides in self.rounds]

    def ratios(self, baseline: int, variant: int) -> Ratios:
        if self.measure.reading == INSTRUCTIONS:
            found = ratios_of_totals(self._totals(baseline), self._totals(variant))
            return found._replace(bias_percent=RESOLUTION_PERCENT)
        if self.counts_everything and self.format_version > 1:
            return ratios_of_totals(self._totals(baseline), self._totals(variant))
        try:
            by_round = [self._log_ratio(sides[baseline], sides[variant]) for sides in self.rounds]
        except (ValueError, ZeroDivisionError):  # A reading of zero has no logarithm.
            return ratios_of_totals(self._totals(baseline), self._totals(variant))
        return Ratios(by_round, keeps_outliers=self.counts_everything)

    @property
    def _is_summed(self) -> bool:
        return self.counts_everything or self.measure.reading == CPU

    def _log_ratio(self, baseline: list[Sample], variant: list[Sample]) -> float:
        if self._is_summed or self.measure.reading == MEMORY:
            return math.log(self._typical(variant) / self._typical(baseline))
        return paired_log_ratio(self._values(baseline), self._values(variant))

    def _typical(self, samples: list[Sample]) -> float:
        if self.measure.reading == MEMORY:
            return max(self._values(samples))
        if self._is_summed:
            total = self._total(samples)
            return total.amount / max(total.work, 1)
        return statistics.median(self._values(samples))

    def _totals(self, side: int) -> list[Total]:
        if self.measure.reading == MEMORY:
            return [Total(peak, 1) for peak in self.by_round(side)]
        return [self._total(sides[side]) for sides in self.rounds]

    def _total(self, samples: list[Sample]) -> Total:
        return Total(max(sum(self._values(samples)), 0), sum(sample.work for sample in samples))

    def _values(self, samples: list[Sample]) -> list[float]:
        return [sample.readings[self.measure.reading] for sample in samples]
