"""A run as one SVG picture: its intervals, or for a series the steps of each workload."""

from typing import NamedTuple

from pagelab.lab import Result, Run
from pagelab.report.runs import wording
from pagelab.report.runs.html import verdicts
from pagelab.report.runs.html.scales import Interval, Scale, change_scale, interval_of, size_of_change
from pagelab.report.runs.html.steps import staircases
from pagelab.report.runs.html.templating import render

MOST_ROWS = 60
_LONGEST_LABEL, _LONGEST_LINE = 50, 130


class Row(NamedTuple):
    label: str
    interval: Interval
    result: Result  # Its figures are printed beside the interval.
    start: float | None = None  # Where a step begins.


class Panel(NamedTuple):
    title: str
    scale: Scale
    rows: list[Row]


def to_svg(run: Run) -> str:
    names = wording.short_names(run)
    panels = _steps(run) + _intervals(run, names)
    shown = _most_changed(panels)
    notes = [
        wording.run_description(run),
        f"{wording.sign_note(run)} The shaded band is the margin of {run.margin_percent:g}%.",
        wording.confidence_note(run),
    ]
    if run.series:
        notes.append("Marks compare with the baseline. Bars and figures compare with the previous patch.")
    if hidden := sum(len(each.rows) for each in panels) - sum(len(each.rows) for each in shown):
        notes.append(f"{hidden} rows with smaller changes are left out.")
    if run.failures or run.warnings or any(result.warnings for result in run.results):
        notes.append(f"See the table for its footnotes{' and failures' if run.failures else ''}.")
    return render(
        "picture.svg",
        title=wording.shortened(verdicts.title(run, names), _LONGEST_LINE * 3 // 4),
        headline=wording.shortened(verdicts.headline(run, names).text, _LONGEST_LINE),
        panels=shown,
        notes=[wording.shortened(note, _LONGEST_LINE) for note in notes],
        margin=run.margin_percent,
    )


def _steps(run: Run) -> list[Panel]:
    return [
        Panel(
            wording.shortened(title, _LONGEST_LINE),
            scale,
            [
                Row(_label(f"{number}. {step.title or step.variant}"), end, result, start)
                for number, (step, result, _, start, end) in enumerate(stairs, 1)
            ],
        )
        for title, scale, stairs in staircases(run)
    ]


def _intervals(run: Run, names: dict[str, str]) -> list[Panel]:
    """Return a panel for each pair of variants, except for the patches of a series."""
    steps = {step.variant for step in run.series}
    results = [result for result in run.results if result.variant not in steps]
    scale = change_scale(results, run.margin_percent)
    panels: dict[tuple[str, str], Panel] = {}
    for result in results:
        title = wording.shortened(f"{result.variant} against {result.baseline}", _LONGEST_LINE)
        panel = panels.setdefault(
            (result.variant, result.baseline), Panel(title if len(names) > 2 else "", scale, [])
        )
        panel.rows.append(Row(_label(result.measured_label), interval_of(result, scale), result))
    return list(panels.values())


def _most_changed(panels: list[Panel]) -> list[Panel]:
    """Keep at most MOST_ROWS rows, certain changes first. The steps of a series stay or go together."""

    def weight(rows: list[Row]) -> tuple[bool, float]:
        return max(
            (row.result.tone in ("slower", "faster"), size_of_change(row.result.change_percent))
            for row in rows
        )

    groups = [panel.rows for panel in panels if panel.rows[0].start is not None]
    groups += [[row] for panel in panels for row in panel.rows if row.start is None]
    kept: set[int] = set()
    for rows in sorted(groups, key=weight, reverse=True):
        if len(kept) + len(rows) <= MOST_ROWS:
            kept.update(map(id, rows))
    thinned = (panel._replace(rows=[row for row in panel.rows if id(row) in kept]) for panel in panels)
    return [panel for panel in thinned if panel.rows]


def _label(text: str) -> str:
    return wording.shortened(text, _LONGEST_LABEL)
