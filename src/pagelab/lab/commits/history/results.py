"""The results of a history, as frozen values. Their fields are the JSON keys of docs/reference/causes.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagelab.lab.analysis.result_types import Commit, OfWorkload, VerdictWord, with_measure
from pagelab.lab.study.measures import Quantity


@dataclass(frozen=True)
class OfTrend(OfWorkload):
    measure: str

    @property
    def measured_label(self) -> str:
        return with_measure(self.label, self.measure)


@dataclass(frozen=True)
class TrendPoint:
    """A commit against the reference. Its interval is from its own rounds, and is not corrected."""

    commit: str
    position: int  # Its index in the history's commits, of which the reference is the first.
    change_percent: float
    low_percent: float
    high_percent: float
    fitted_percent: float
    rounds: int
    value: float
    reference_value: float
    run: Path


@dataclass(frozen=True)
class Trend(OfTrend):
    unit: str
    quantity: Quantity
    points: tuple[TrendPoint, ...]
    fitted_reference_percent: float = 0


@dataclass(frozen=True)
class Finding(OfTrend):
    change_percent: float
    low_percent: float
    high_percent: float
    verdict: VerdictWord

    @property
    def is_worse(self) -> bool:
        return self.verdict in ("slower", "larger", "worse")


@dataclass(frozen=True)
class HistoryStep(Finding):
    commit: str  # The measured commit that most likely is the first to show it.
    subject: str
    parent: str  # The measured commit before that.
    suspects: tuple[str, ...]  # Every commit that may be the cause, oldest first.


@dataclass(frozen=True)
class Drift(Finding):
    """A change that builds up after the commit `since`, up to and including `until`."""

    since: str
    until: str
    commits: int


@dataclass(frozen=True)
class History:
    format_version: int
    directory: Path
    is_complete: bool
    repository: str
    range: str
    reference: str
    every: int
    margin_percent: float
    rounds: int
    seconds: float
    steps: tuple[HistoryStep, ...]
    drifts: tuple[Drift, ...]
    trends: tuple[Trend, ...]
    commits: tuple[Commit, ...]
    warnings: tuple[str, ...]
    environment: dict[str, Any]
    study: dict[str, Any]
    command: str
