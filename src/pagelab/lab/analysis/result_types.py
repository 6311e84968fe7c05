"""The results of a run, as frozen values. Their fields are the JSON keys of docs/reference/compare.md."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pagelab.lab.analysis.statistics import Estimate, Verdict
from pagelab.lab.load.record import Timeline
from pagelab.lab.meters.instructions.suspects import CountedSuspect
from pagelab.lab.meters.profiling.profile import Profile, Suspect
from pagelab.lab.runs.samples import INSTRUCTIONS, TIME
from pagelab.lab.study.measures import Quantity
from pagelab.lab.study.workload import Point, label_of

VerdictWord = Verdict | Literal["larger", "smaller", "better", "worse"]

# The verdicts for a figure that rose, and for one that fell.
RISE_AND_FALL: dict[Quantity, tuple[VerdictWord, VerdictWord]] = {
    "time": ("slower", "faster"),
    "size": ("larger", "smaller"),
    "score": ("better", "worse"),
}
_TONES: dict[VerdictWord, Verdict] = {
    "slower": "slower",
    "larger": "slower",
    "worse": "slower",
    "faster": "faster",
    "smaller": "faster",
    "better": "faster",
    "same": "same",
    "unsure": "unsure",
}


def with_measure(label: str, measure: str) -> str:
    return label if measure == TIME else f"{label} ({measure})"


@dataclass(frozen=True)
class OfWorkload:
    workload: str
    case: str

    @property
    def label(self) -> str:
        return label_of(self.workload, self.case)


@dataclass(frozen=True)
class Measured:
    """One side of a result. `value` and the counters are for one operation, or one pgbench transaction."""

    value: float
    counters: dict[str, float]
    load: dict[str, float]  # pgbench's rate, latency percentiles, and counts of transactions.
    plan: str
    settings: dict[str, str]
    forecast: dict[str, float] = field(default_factory=dict)  # Some of the counters, as predicted.
    load_intervals: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # For the rate and latencies.
    copy: dict[str, float] = field(default_factory=dict)  # The rows and bytes that COPY moves in a second.
    timeline: Timeline | None = None  # Under --steady, of the round that had the slowest transaction.
    standby: dict[str, float] = field(default_factory=dict)  # Its rate of replay, and more about its lag.


@dataclass(frozen=True)
class Change:
    """A counter or a latency that differs between the sides. It has no interval if it is exact."""

    name: str
    change_percent: float | None  # None if the baseline's figure is zero.
    low_percent: float | None = None
    high_percent: float | None = None


@dataclass(frozen=True)
class QueryShape:
    """One of the heaviest statements of a log, without its values. The seconds are for one call."""

    text: str
    share_percent: float  # Of the time that all statements took on the baseline.
    baseline_seconds: float
    variant_seconds: float
    change_percent: float
    low_percent: float
    high_percent: float
    verdict: Verdict


@dataclass(frozen=True)
class ReplayError:
    condition: str
    text: str
    on_baseline: int  # This and the next are counts over all rounds.
    on_variant: int


@dataclass(frozen=True)
class Replay:
    """What became of a statement log. The first four count the statements of the whole log."""

    replayable: int
    held_by_backup: int
    failed_in_log: int
    left_out: dict[str, int]
    replayed_percent: float  # How much of the log a round replayed, from its start.
    log_seconds: float  # How long that part had taken in the log.
    shapes: tuple[QueryShape, ...]
    errors: tuple[ReplayError, ...]


@dataclass(frozen=True)
class Result(OfWorkload):
    variant: str
    baseline: str
    point: Point
    change_percent: float  # It is infinite if only the baseline reads zero.
    low_percent: float
    high_percent: float
    verdict: VerdictWord
    rounds: int
    seconds_needed: float | None  # The estimated budget that would decide an unsure verdict.
    unit: str  # "seconds", "bytes", "instructions", or the name of the workload's own metric.
    on_baseline: Measured
    on_variant: Measured
    counted_over: int  # The number of operations or transactions that the counters are from.
    warnings: tuple[str, ...]
    is_forecast_point: bool = False
    suspects: tuple[Suspect, ...] = ()
    profile: Profile | None = None
    changes: tuple[Change, ...] = ()
    fails_more: str = ""  # The side whose extra failed transactions make the verdict unsure.
    measure: str = TIME  # A name that --measure takes, or the column of a metric.
    quantity: Quantity = "time"
    is_metric: bool = False
    is_primary: bool = True
    is_decided_early: bool = False
    counted_suspects: tuple[CountedSuspect, ...] = ()
    load_changes: tuple[Change, ...] = ()  # Of pgbench's rate and latencies, whether certain or not.
    protocol: str = ""  # The one that pgbench used.
    is_steady: bool = False  # If so, the counters are from whole checkpoint cycles.
    replay: Replay | None = None

    @property
    def is_counted(self) -> bool:
        return self.measure == INSTRUCTIONS and not self.is_metric

    @property
    def full_label(self) -> str:
        return label_of(self.workload, self.case, self.point)

    @property
    def measured_label(self) -> str:
        return with_measure(self.full_label, self.measure)

    @property
    def tone(self) -> Verdict:
        """Return the verdict in the words for a time: any change for the worse is "slower"."""
        return _TONES[self.verdict]

    @property
    def direction(self) -> VerdictWord:
        """Return the word for the sign of the change, whether or not that is certain."""
        return RISE_AND_FALL[self.quantity][0 if self.change_percent > 0 else 1]

    @property
    def worsening(self) -> Estimate:
        """Return the change with the sign that makes positive worse."""
        sign = -1 if self.quantity == "score" else 1
        low, high = sorted((sign * self.low_percent, sign * self.high_percent))
        return Estimate(sign * self.change_percent, low, high, self.tone, None)


@dataclass(frozen=True)
class Failure(OfWorkload):
    variant: str
    cause: str
    log: str
    point: Point = field(default_factory=dict)

    @property
    def full_label(self) -> str:
        return label_of(self.workload, self.case, self.point)


@dataclass(frozen=True)
class Axis:
    """One sweep. Its values include those that the forecast added for any workload."""

    name: str
    values: tuple[str, ...]
    positions: tuple[float, ...]  # Ascending, one for each value; empty if the values are words.
    unit: Literal["bytes", "seconds", ""]
    is_setting: bool


@dataclass(frozen=True)
class MovedCounter:
    name: str
    baseline_before: float | None  # It is None if the baseline's release lacks this counter.
    baseline_after: float | None
    variant_before: float
    variant_after: float


@dataclass(frozen=True)
class Cliff(OfWorkload):
    """A jump between neighbouring points: of the variant's change, or of the baseline's own figure."""

    variant: str
    baseline: str
    axis: str
    before: Point
    after: Point
    kind: Literal["change", "time"]
    jump_percent: float
    low_percent: float
    high_percent: float
    counters: tuple[MovedCounter, ...]  # The likeliest cause comes first.
    plan_changed: bool
    measure: str = TIME


@dataclass(frozen=True)
class SeriesStep:
    variant: str
    previous: str
    title: str


@dataclass(frozen=True)
class Commit:
    commit: str
    subject: str
    state: Literal["measured", "skipped", "untested"]
    reason: str  # Why it was skipped.


@dataclass(frozen=True)
class Culprit(OfWorkload):
    commit: str
    subject: str
    parent: str  # The nearest commit before it that could be measured.
    change_percent: float
    low_percent: float
    high_percent: float
    rounds: int
    or_skipped: tuple[str, ...]  # Skipped commits since `parent`. Any of them may be the cause instead.
    run: Path  # The directory of the run that confirmed it.
    measure: str = TIME

    @property
    def measured_label(self) -> str:
        return with_measure(self.label, self.measure)


@dataclass(frozen=True)
class Host:
    name: str
    rounds: int
    environment: dict[str, Any]


@dataclass(frozen=True)
class WorkloadText:
    """What a reader needs to repeat a workload. It has neither data nor passwords."""

    label: str
    notes: tuple[str, ...]
    setup: str
    before: str
    run: str
    settings: tuple[dict[str, str], ...]  # What each variant's server was started with.


@dataclass(frozen=True)
class OriginalResult:
    label: str
    measure: str
    baseline: int  # This and the next are positions in `variants`, or for a bisection in `commits`.
    variant: int
    change_percent: float | None  # These three are None if only the baseline reads zero.
    low_percent: float | None
    high_percent: float | None
    verdict: VerdictWord
    rounds: int


@dataclass(frozen=True)
class Original:
    """The result that came in a bundle. Its fields are part of the bundle's format."""

    results: tuple[OriginalResult, ...]
    failed: tuple[str, ...]
    culprits: tuple[str, ...]
    machine: str
    compilers: tuple[str, ...]
    started: str
    seconds: float


@dataclass(frozen=True)
class Run:
    format_version: int
    directory: Path
    is_complete: bool
    rounds: int
    seconds: float
    margin_percent: float
    results: tuple[Result, ...]
    failures: tuple[Failure, ...]
    warnings: tuple[str, ...]
    variants: tuple[dict[str, Any], ...]
    environment: dict[str, Any]
    study: dict[str, Any]
    command: str = ""
    workloads: tuple[WorkloadText, ...] = ()
    original: Original | None = None  # It is there if the run repeats a bundle.
    sweeps: tuple[Axis, ...] = ()
    cliffs: tuple[Cliff, ...] = ()
    series: tuple[SeriesStep, ...] = ()
    commits: tuple[Commit, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    hosts: tuple[Host, ...] = ()
    suspects: tuple[Suspect, ...] = ()  # These functions are from the profiled result that slowed most.
    comparisons: int = 0  # How many the intervals are corrected for. In a bisection that varies, so it is 0.
    looks: int = 0  # The most times that any result was checked before the end.
