"""What a workload is judged by: the measures of --measure, and the columns of --metric."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol

from pagelab.lab.runs.samples import CPU, INSTRUCTIONS, MEMORY, TIME, WAL
from pagelab.lab.study.workload import Workload

Quantity = Literal["time", "size", "score"]  # Less is better, except for a score.

LAG, REPLAY = "lag", "replay"  # A workload with a standby has these, whatever else is measured.

_SUFFIXES: dict[str, Quantity] = {"time": "time", "size": "size", "higher": "score"}
_NAMES_A_SIZE = re.compile(r"(?i)(?:^|[\W_])(?:mem|memory|allocated|size|bytes|[kmg]i?b)(?:$|[\W_])")
_UNSEEN_IN_A_REPLAY = (WAL, MEMORY)  # Recovery writes no WAL, and has no backends.


class Measure(NamedTuple):
    name: str
    unit: str
    quantity: Quantity
    is_metric: bool = False

    @property
    def reading(self) -> str:
        """Return the key of this measure in a sample's readings."""
        return f"metric {self.name}" if self.is_metric else self.name


BUILT_IN_MEASURES = {
    TIME: Measure(TIME, "seconds", "time"),
    CPU: Measure(CPU, "seconds", "time"),
    INSTRUCTIONS: Measure(INSTRUCTIONS, "instructions", "time"),
    WAL: Measure(WAL, "bytes", "size"),
    MEMORY: Measure(MEMORY, "bytes", "size"),
}
_OF_A_STANDBY = [Measure(LAG, "seconds", "time"), Measure(REPLAY, "seconds", "time")]


class Judged(Protocol):
    """A workload, either as resolved or as stored."""

    @property
    def kind(self) -> str: ...
    @property
    def measures(self) -> Sequence[str]: ...
    @property
    def metrics(self) -> Sequence[str]: ...
    @property
    def is_counted(self) -> bool: ...
    @property
    def standby(self) -> str: ...


def parse_metric(text: str) -> Measure:
    """Read COLUMN, COLUMN:time, COLUMN:size or COLUMN:higher. Without a suffix, the column's name decides."""
    column, _, suffix = text.rpartition(":")
    if column and suffix in _SUFFIXES:
        return Measure(column, column, _SUFFIXES[suffix], is_metric=True)
    return Measure(text, text, "size" if _NAMES_A_SIZE.search(text) else "time", is_metric=True)


def metrics_of(workload: Judged) -> list[Measure]:
    return list({metric.name: metric for metric in map(parse_metric, workload.metrics)}.values())


def measures_of(workload: Judged) -> list[Measure]:
    """Return what gets a verdict. That is the time, if nothing else is asked for or applies."""
    if workload.is_counted:
        return [BUILT_IN_MEASURES[INSTRUCTIONS]]
    unseen = _UNSEEN_IN_A_REPLAY if workload.kind == "replay" else ()
    asked = [BUILT_IN_MEASURES[name] for name in workload.measures if name not in unseen]
    own = [*asked, *metrics_of(workload)] or [BUILT_IN_MEASURES[TIME]]
    return [*own, *_OF_A_STANDBY] if workload.standby else own


def timed_and_counted(workload: Workload) -> list[Workload]:
    """Make the counting of instructions a workload of its own, as it needs other servers and few rounds."""
    if INSTRUCTIONS not in workload.measures:
        return [workload]
    timed = replace(workload, measures=tuple(name for name in workload.measures if name != INSTRUCTIONS))
    counted = replace(
        workload, measures=(INSTRUCTIONS,), is_counted=True, is_sliced=False, steady=False, rate=0, standby=""
    )
    return [timed, counted] if timed.measures or timed.metrics or timed.standby else [counted]
