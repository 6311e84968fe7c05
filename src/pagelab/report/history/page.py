"""Lay out a history's page. Only its template writes markup, and the page has no script."""

import math
from importlib import resources
from typing import NamedTuple

from pagelab import __version__
from pagelab.build import short_hash
from pagelab.lab import History, Trend
from pagelab.report.history import findings
from pagelab.report.runs.html.scales import Scale
from pagelab.report.runs.html.templating import render
from pagelab.report.runs.wording import interval_text, signed
from pagelab.report.tables.table import Table

_WANTED_TICKS = 6
_LABEL_PERCENT = 16  # The width of a step's label, on a narrow page.
_LABEL_ROWS = 3
_MOST_DOTS_WITH_INTERVALS = 150


class Dot(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    tip: str


class Mark(NamedTuple):
    """A step or a drift. The band covers the commits that may be its cause."""

    x: float
    band: tuple[float, float]
    tone: str
    label: str
    label_row: int | None
    tip: str


class Chart(NamedTuple):
    title: str
    x: Scale
    y: Scale
    dots: list[Dot]
    has_intervals: bool
    fit: list[tuple[float, float]]
    steps: list[Mark]
    drifts: list[Mark]
    skips: list[tuple[float, str]]
    table: Table
    commits: Table


def to_html(history: History) -> str:
    style = resources.files("pagelab.report.runs.html").joinpath("templates", "style.css")
    return render(
        "history.html",
        version=__version__,
        style=style.read_text(encoding="ascii"),
        history=history,
        headline=findings.headline(history),
        description=findings.description(history),
        notes=list(findings.notes(history)),
        charts=[_chart(history, trend) for trend in history.trends],
    )


def _chart(history: History, trend: Trend) -> Chart:
    commits, decimals = history.commits, findings.decimals_of(history)
    positions = {each.commit: position for position, each in enumerate(commits)}
    last = len(commits) - 1
    x = Scale(0, last, [(at, f"{at:.0f}") for at in _ticks(0, last) if at % 1 == 0])
    y = _change_scale(trend, history.margin_percent)
    rows = [
        [
            str(point.position),
            short_hash(point.commit),
            f"{signed(point.change_percent, decimals)}%",
            interval_text(point.low_percent, point.high_percent, decimals),
            commits[point.position].subject,
        ]
        for point in trend.points
    ]
    dots = [
        Dot(
            x.at(point.position),
            y.at(point.change_percent),
            y.at(point.low_percent),
            y.at(point.high_percent),
            f"{commit} {subject}\n{change} ({interval})",
        )
        for point, (_, commit, change, interval, subject) in zip(trend.points, rows, strict=True)
    ]
    steps, row_ends = [], [-math.inf] * _LABEL_ROWS
    for number, step, position in findings.steps_of(history, trend):
        at = x.at(position)
        row = next((row for row, end in enumerate(row_ends) if at - end >= _LABEL_PERCENT), None)
        if row is not None:
            row_ends[row] = at
        band = x.at(positions[step.suspects[0]]), x.at(positions[step.suspects[-1]])
        label = f"{number}: {short_hash(step.commit)}"
        tip = f"{label} {step.subject}\n{signed(step.change_percent, decimals)}%"
        steps.append(Mark(at, band, "slower" if step.is_worse else "faster", label, row, tip))
    drifts = []
    for drift in findings.drifts_of(history, trend):
        band = x.at(positions[drift.since]), x.at(positions[drift.until])
        label = f"drift {signed(drift.change_percent, decimals)}%"
        tone = "slower" if drift.is_worse else "faster"
        drifts.append(Mark(sum(band) / 2, band, tone, label, 0, f"{label} over {drift.commits} commits"))
    fit = [(x.at(0), y.at(trend.fitted_reference_percent))]
    for point in trend.points:
        if any(step.x == x.at(point.position) for step in steps):
            fit.append((x.at(point.position), fit[-1][1]))
        fit.append((x.at(point.position), y.at(point.fitted_percent)))
    return Chart(
        title=findings.trend_title(history, trend),
        x=x,
        y=y,
        dots=dots,
        has_intervals=len(dots) <= _MOST_DOTS_WITH_INTERVALS,
        fit=fit,
        steps=steps,
        drifts=drifts,
        skips=[
            (x.at(at), short_hash(each.commit)) for at, each in enumerate(commits) if each.state == "skipped"
        ],
        table=findings.findings_table(history, trend),
        commits=Table(["", "commit", "change", "interval", "subject"], rows, ["", "change", "interval"]),
    )


def _change_scale(trend: Trend, margin_percent: float) -> Scale:
    """Return a scale for the margin and every change. An interval that reaches far beyond is cut off."""
    changes = [-margin_percent, margin_percent, *(point.change_percent for point in trend.points)]
    ends = [end for point in trend.points for end in (point.low_percent, point.high_percent)]
    reach = (max(changes) - min(changes)) / 4
    low, high = max(min(changes + ends), min(changes) - reach), min(max(changes + ends), max(changes) + reach)
    return Scale(low, high, [(at, f"{at:+g}%" if at else "0") for at in _ticks(low, high)])


def _ticks(low: float, high: float) -> list[float]:
    least = (high - low) / _WANTED_TICKS
    magnitude = 10.0 ** math.floor(math.log10(least))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= least)
    return [round(count * step, 12) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
