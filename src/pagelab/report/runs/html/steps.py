"""Lay out a patch series as a staircase, in which each patch starts where the one before it ended."""

from typing import NamedTuple

from pagelab.lab import Result, Run, SeriesStep
from pagelab.report.runs.html.scales import Interval, Scale, change_scale, interval_of


class Stair(NamedTuple):
    step: SeriesStep
    change: Result  # The comparison with the patch before it.
    total: Result  # The comparison with the baseline.
    start: float
    end: Interval


class Staircase(NamedTuple):
    title: str
    scale: Scale
    stairs: list[Stair]


def staircases(run: Run) -> list[Staircase]:
    if not run.series:
        return []
    base = run.variants[0]["label"]
    workloads: dict[str, dict[tuple[str, str], Result]] = {}
    for result in run.results:
        workloads.setdefault(result.measured_label, {})[result.variant, result.baseline] = result
    found = []
    for title, results in workloads.items():
        measured = [
            (step, results[step.variant, step.previous], results[step.variant, base])
            for step in run.series
            if {(step.variant, step.previous), (step.variant, base)} <= results.keys()
        ]
        scale = change_scale([total for *_, total in measured], run.margin_percent)
        ends = [interval_of(total, scale) for *_, total in measured]
        starts = [scale.at(0), *(end.at for end in ends)]
        stairs = [Stair(*each, start, end) for each, start, end in zip(measured, starts, ends, strict=False)]
        if stairs:
            found.append(Staircase(title, scale, stairs))
    return found
