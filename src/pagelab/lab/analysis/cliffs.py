"""Find where a sweep jumps, and which counters jump with it.

Neighbouring points are measured in the same rounds, so each round gives one number for the step between them.
If one of them was decided sooner, their two changes are compared instead.
A step is a cliff if it is certain, large, and not merely the slope that the rest of its line has.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pagelab.lab.analysis.result_types import Axis, Cliff, MovedCounter, Result
from pagelab.lab.analysis.statistics import Estimate, Ratios, Total, estimate, ratios_of_totals, step_between

Kind = Literal["change", "time"]

# The times of two points are taken seconds apart and are not paired, so they need a larger step.
_LEAST_JUMP_PERCENT: dict[Kind, float] = {"change": 5, "time": 10}
_LEAST_COUNTER_MOVE = 0.03
# The likeliest causes come first: the counters of whole passes over the data.
_EXPLAINING_COUNTERS = (
    "merge_passes",
    "index_passes",
    "sort_runs",
    "temp_bytes",
    "toast_bytes",
    "wal_bytes",
    "wal_records",
    "buffers",
    "table_bytes",
    "index_bytes",
)


class Trace(NamedTuple):
    """A result with its numbers for each round."""

    result: Result
    ratios: Ratios
    baseline_values: list[float]
    error_share: float = 1  # What planned looks leave to this result of the 5% of intervals that may miss.


class _Line(NamedTuple):
    axis: str
    kind: Kind
    traces: list[Trace]  # They are in the order of the axis.


def find_cliffs(traces: list[Trace], axes: Sequence[Axis], margin_percent: float) -> tuple[Cliff, ...]:
    """Find the cliffs. Their intervals are corrected for the number of steps, apart from the verdicts."""
    lines = [line for axis in axes for line in _lines(traces, axis, axes)]
    steps = sum(len(line.traces) - 1 for line in lines)
    return tuple(cliff for line in lines for cliff in _cliffs_of(line, steps, margin_percent))


def _lines(traces: list[Trace], axis: Axis, axes: Sequence[Axis]) -> Iterator[_Line]:
    groups: dict[tuple[str, ...], list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: axis.values.index(trace.result.point[axis.name])):
        result = trace.result
        if not result.is_forecast_point or axis.name == "work_mem":  # Forecast points vary only work_mem.
            others = (result.point[other.name] for other in axes if other is not axis)
            key = result.baseline, result.variant, result.label, result.measure, *others
            groups.setdefault(key, []).append(trace)
    first = traces[0].result if traces else None
    for (baseline, variant, *_), line in groups.items():
        yield _Line(axis.name, "change", line)
        # A parameter changes the work, and the time is then bound to move.
        if axis.is_setting and first and (baseline, variant) == (first.baseline, first.variant):
            yield _Line(axis.name, "time", line)


def _cliffs_of(line: _Line, comparisons: int, margin_percent: float) -> Iterator[Cliff]:
    least = max(_LEAST_JUMP_PERCENT[line.kind], margin_percent)
    neighbours = list(itertools.pairwise(line.traces))
    jumps = [_jump(*pair, line.kind, comparisons, least) for pair in neighbours]
    sizes = [math.log1p(jump.change / 100) if jump.change > -100 else -math.inf for jump in jumps]
    for position, ((before, *_), (after, *_)) in enumerate(neighbours):
        slope = statistics.median([*filter(math.isfinite, sizes[:position] + sizes[position + 1 :])] or [0])
        jump = jumps[position]
        stands_out = math.isinf(sizes[position]) or abs(sizes[position] - slope) > abs(slope)
        if jump.verdict in ("slower", "faster") and stands_out:
            sides = [(before.on_baseline, after.on_baseline)]
            sides.append((before.on_variant, after.on_variant) if line.kind == "change" else sides[0])
            counts = [side.counters for pair in sides for side in pair]
            yield Cliff(
                workload=before.workload,
                case=before.case,
                variant=before.variant if line.kind == "change" else before.baseline,
                baseline=before.baseline,
                axis=line.axis,
                before=before.point,
                after=after.point,
                kind=line.kind,
                jump_percent=jump.change,
                low_percent=jump.low,
                high_percent=jump.high,
                counters=tuple(_moved_counters(counts, line.kind)),
                plan_changed=any(old.plan != new.plan for old, new in sides),
                measure=before.measure,
            )


def _jump(before: Trace, after: Trace, kind: Kind, steps: int, least_percent: float) -> Estimate:
    comparisons = steps / min(before.error_share, after.error_share)
    if kind == "time":
        pairs = list(zip(before.baseline_values, after.baseline_values, strict=False))
        if all(old and new for old, new in pairs):
            return estimate([math.log(new / old) for old, new in pairs], comparisons, least_percent)
        old_totals, new_totals = ([Total(value, 1) for value in side] for side in zip(*pairs, strict=True))
        return ratios_of_totals(old_totals, new_totals).estimate(comparisons, least_percent)
    old, new = before.ratios, after.ratios
    if old.zero_side or new.zero_side:  # No step can be measured from or to an infinite ratio.
        return Estimate(0, -100, math.inf, "unsure", None)
    if len(old.by_round) != len(new.by_round):
        changes = (each.ratios.estimate(steps / each.error_share, least_percent) for each in (before, after))
        return step_between(next(changes), next(changes), least_percent)
    by_round = [later - earlier for earlier, later in zip(old.by_round, new.by_round, strict=True)]
    return estimate(by_round, comparisons, least_percent, keep_outliers=old.allows_for_skew)


def _moved_counters(counts: list[dict[str, float]], kind: Kind) -> Iterator[MovedCounter]:
    """Yield the counters that jump. For a jump in the change, they must move differently on the sides."""
    for name in _EXPLAINING_COUNTERS:
        old, new, before, after = (each.get(name) for each in counts)
        if before is not None and after is not None:
            moved = MovedCounter(name, old, new, before, after)
            on_baseline = 0 if old is None or new is None else math.log1p(new) - math.log1p(old)
            on_variant = math.log1p(after) - math.log1p(before)
            if abs(on_variant - on_baseline if kind == "change" else on_baseline) > _LEAST_COUNTER_MOVE:
                yield moved
