"""A load in steady state as curves over time, with its checkpoints, so that a stall shows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pagelab.base.units import format_number, format_seconds
from pagelab.lab import Run, Timeline
from pagelab.report.runs.html.scales import Scale, value_scale


class Side(NamedTuple):
    name: str
    look: int
    checkpoints: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    y: Scale
    curves: list[tuple[int, list[tuple[float, float]]]]  # Each has its side's look, and its points.


class Load(NamedTuple):
    title: str
    x: Scale
    warm_at: float
    sides: list[Side]
    charts: list[Chart]


def loads(run: Run, names: dict[str, str]) -> list[Load]:
    looks, found = {label: at for at, label in enumerate(names)}, {}
    for result in run.results:
        if (old := result.on_baseline.timeline) and (new := result.on_variant.timeline):
            pair = f": {names[result.variant]} against {names[result.baseline]}" if len(names) > 2 else ""
            sides = {
                (names[label], looks[label]): each
                for label, each in ((result.baseline, old), (result.variant, new))
            }
            found[result.full_label + pair] = sides
    return [_load(title, sides) for title, sides in found.items()]


def _load(title: str, timelines: dict[tuple[str, int], Timeline]) -> Load:
    longest = max(each.step_seconds * len(each.transactions_per_second) for each in timelines.values())
    x = value_scale([0, longest], lambda seconds: f"{seconds:g} s")

    def chart(
        name: str, read: Callable[[Timeline], Sequence[float | None]], show: Callable[[float], str]
    ) -> Chart:
        points = {
            look: [
                ((step + 0.5) * each.step_seconds, value)
                for step, value in enumerate(read(each))
                if value is not None
            ]
            for (_, look), each in timelines.items()
        }
        y = value_scale([value for curve in points.values() for _, value in curve], show)
        return Chart(
            name,
            y,
            [(look, [(x.at(at), y.at(value)) for at, value in curve]) for look, curve in points.items()],
        )

    sides = [
        Side(name, look, [(x.at(start), x.at(end)) for start, end in each.checkpoints])
        for (name, look), each in timelines.items()
    ]
    charts = [
        chart("Transactions a second", lambda each: each.transactions_per_second, format_number),
        chart("Median latency", lambda each: each.median_latency_seconds, format_seconds),
        chart("Longest latency", lambda each: each.longest_latency_seconds, format_seconds),
    ]
    return Load(title, x, x.at(min(each.measured[0] for each in timelines.values())), sides, charts)
