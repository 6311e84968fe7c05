"""A sweep as curves, and two sweeps as heat maps with a set of curves for each row."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from pagelab.base.units import KB, format_size
from pagelab.lab import Axis, Cliff, Measured, Result, Run, with_measure
from pagelab.report.runs.counters import COUNTERS
from pagelab.report.runs.html.scales import Scale, change_scale, size_of_change, sweep_scale, value_scale
from pagelab.report.runs.wording import interval_text, shown_as, signed, verdict_word

_COUNTERS_TO_DRAW = ("merge_passes", "sort_runs", "index_passes", "temp_bytes", "wal_bytes", "buffers")
_MOST_COUNTER_CHARTS = 2

_Key = TypeVar("_Key")


class Dot(NamedTuple):
    x: float
    y: float  # This, `low` and `high` are measured from the bottom.
    low: float
    high: float
    about: str


class Curve(NamedTuple):
    name: str
    look: int  # The variant's position. It has its own colour, dashes and marker.
    dots: list[Dot]
    is_forecast: bool = False


class Chart(NamedTuple):
    title: str
    y: Scale
    curves: list[Curve]
    margin_percent: float | None = None


class Line(NamedTuple):
    """One workload along one axis."""

    title: str
    axis: Axis
    x: Scale
    charts: list[Chart]
    cliffs: list[tuple[int, float, float]]  # Each has its number in the run, its start and its end.


class Cell(NamedTuple):
    result: Result
    heat: float  # It ranges from 0 to 1.
    cliffs: list[int]  # The numbers of the cliffs that end at this cell.


class HeatMap(NamedTuple):
    title: str
    first: Result
    columns: list[str]
    rows: dict[str, list[Cell | None]]


def lines(run: Run, names: dict[str, str]) -> list[Line]:
    """Draw along work_mem if it is swept, since the forecast adds points to it, or else the longest axis."""
    along = across(run)
    others = [axis.name for axis in run.sweeps if axis is not along]

    def title(result: Result) -> str:
        place = " ".join([result.label, *(f"{name}={result.point[name]}" for name in others)])
        return with_measure(place, result.measure)

    groups = _grouped(_swept(run), title)
    return [_line(run, name, along, results, names) for name, results in groups.items()]


def across(run: Run) -> Axis:
    return max(run.sweeps, key=lambda axis: (axis.name == "work_mem", len(axis.values)))


def heat_maps(run: Run) -> list[HeatMap]:
    columns = across(run)
    [rows] = [axis for axis in run.sweeps if axis is not columns]
    regular = [result for result in _swept(run) if not result.is_forecast_point]
    hottest = max(
        [2 * size_of_change(run.margin_percent), *(size_of_change(each.change_percent) for each in regular)]
    )
    maps = []
    groups = _grouped(regular, lambda result: (result.label, result.measure, result.variant, result.baseline))
    for results in groups.values():
        cells = {
            (result.point[rows.name], result.point[columns.name]): Cell(
                result,
                size_of_change(result.change_percent) / hottest
                if result.tone in ("slower", "faster")
                else 0.0,
                [number for number, cliff in enumerate(run.cliffs, 1) if _ends_at(cliff, result)],
            )
            for result in results
        }
        given = [
            value for value in columns.values if any(value == each.point[columns.name] for each in regular)
        ]
        grid = {row: [cells.get((row, column)) for column in given] for row in rows.values}
        maps.append(HeatMap(with_measure(results[0].label, results[0].measure), results[0], given, grid))
    return maps


def _swept(run: Run) -> list[Result]:
    return [result for result in run.results if all(axis.name in result.point for axis in run.sweeps)]


def _ends_at(cliff: Cliff, result: Result) -> bool:
    ours = result.label, result.measure, result.variant, result.baseline, result.point
    return (cliff.label, cliff.measure, cliff.variant, cliff.baseline, cliff.after) == ours


def _grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups: dict[_Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def _line(run: Run, title: str, axis: Axis, results: list[Result], names: dict[str, str]) -> Line:
    positions = dict(zip(axis.values, axis.positions or range(len(axis.values)), strict=True))
    results = sorted(results, key=lambda result: positions[result.point[axis.name]])
    given = dict.fromkeys(result.point[axis.name] for result in results if not result.is_forecast_point)
    x = sweep_scale(list(positions.values()), [(positions[value], value) for value in given])
    plotter = _Plotter(results, names, axis.name, {value: x.at(at) for value, at in positions.items()})
    points = [result.point for result in results]
    cliffs = {
        number: cliff
        for number, cliff in enumerate(run.cliffs, 1)
        if (cliff.label, cliff.measure, cliff.axis) == (results[0].label, results[0].measure, axis.name)
        and cliff.after in points
    }
    charts = [plotter.changes(run.margin_percent), plotter.values(), *plotter.counters(cliffs.values())]
    spans = [
        (number, plotter.x[cliff.before[axis.name]], plotter.x[cliff.after[axis.name]])
        for number, cliff in cliffs.items()
    ]
    return Line(title, axis, x, charts, spans)


class _Plotter:
    def __init__(self, results: list[Result], names: dict[str, str], axis: str, x: dict[str, float]) -> None:
        self.x = x
        self._names, self._axis, self._looks = names, axis, {label: at for at, label in enumerate(names)}
        # In a series, each step is also compared with the one before it. Curves are all against the base.
        self._results = [result for result in results if self._looks[result.baseline] == 0] or results
        self._sides: dict[str, dict[str, Measured]] = {}
        for result in self._results:
            for label, measured in (
                (result.baseline, result.on_baseline),
                (result.variant, result.on_variant),
            ):
                self._sides.setdefault(label, {}).setdefault(result.point[axis], measured)

    def changes(self, margin_percent: float) -> Chart:
        y = change_scale(self._results, margin_percent)
        curves = []
        for label, results in _grouped(self._results, lambda result: result.variant).items():
            dots = []
            for result in results:
                value, ends = result.point[self._axis], (result.low_percent, result.high_percent)
                change = f"{signed(result.change_percent)}% ({interval_text(*ends)})"
                about = f"{value}: {change}, {verdict_word(result)}"
                dots.append(
                    Dot(self.x[value], y.at(result.change_percent), y.at(ends[0]), y.at(ends[1]), about)
                )
            curves.append(Curve(self._names[label], self._looks[label], dots))
        return Chart(f"Change against {self._names[self._results[0].baseline]}", y, curves, margin_percent)

    def values(self) -> Chart:
        first = self._results[0]
        title = "Time" if first.measure == "time" else first.measure
        return self._chart(title, shown_as(first), {False: lambda measured: measured.value})

    def counters(self, cliffs: Iterable[Cliff]) -> Iterator[Chart]:
        """Yield charts of the counters that explain a cliff, then of others that vary over the sweep."""
        every = [measured for side in self._sides.values() for measured in side.values()]
        explaining = [moved.name for cliff in cliffs for moved in cliff.counters[:1]]
        moving = [
            name
            for name in dict.fromkeys([*explaining, *_COUNTERS_TO_DRAW])
            if len({measured.counters[name] for measured in every if name in measured.counters}) > 1
        ]
        for name in moving[:_MOST_COUNTER_CHARTS]:
            yield self._counter_chart(name)

    def _counter_chart(self, name: str) -> Chart:
        title, show = COUNTERS[name]
        readers: dict[bool, Callable[[Measured], float | None]] = {
            False: lambda measured: measured.counters.get(name),
            True: lambda measured: measured.forecast.get(name),
        }
        return self._chart(title[0].upper() + title[1:], show, readers)

    def _chart(
        self,
        title: str,
        show: Callable[[float], str],
        readers: dict[bool, Callable[[Measured], float | None]],
    ) -> Chart:
        """Draw a curve for each side and reader. The key of a reader says whether it reads the forecast."""
        numbers = {
            (label, is_forecast): {
                at: found for at, each in side.items() if (found := read(each)) is not None
            }
            for is_forecast, read in readers.items()
            for label, side in self._sides.items()
        }
        every = [number for curve in numbers.values() for number in curve.values()]
        unit = KB ** int(math.log(max(*every, 1), KB)) if show is format_size else 1
        y = value_scale(every, show, unit)
        curves = []
        for (label, is_forecast), curve in numbers.items():
            name = f"{self._names[label]}, forecast" if is_forecast else self._names[label]
            dots = [
                Dot(
                    self.x[value],
                    y.at(number),
                    y.at(number),
                    y.at(number),
                    f"{value}: {show(number)} on {name}",
                )
                for value, number in curve.items()
            ]
            if dots:
                curves.append(Curve(name, self._looks[label], dots, is_forecast))
        return Chart(title, y, curves)
