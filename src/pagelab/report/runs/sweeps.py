"""The tables of a sweep: its cliffs, and the forecast beside the measured sort runs and merge passes."""

from pagelab.lab import Run
from pagelab.report.runs.counters import COUNTERS
from pagelab.report.runs.wording import cliff_causes, cliff_figure, cliff_place, interval_text, styled_change
from pagelab.report.tables.table import Styled, Table

_FORECAST_COUNTERS = ("sort_runs", "merge_passes")


def sweep_tables(run: Run, names: dict[str, str]) -> list[Table]:
    tables = (_cliffs_table(run, names), _forecast_table(run, names)) if run.sweeps else ()
    return [table for table in tables if table.rows]


def _cliffs_table(run: Run, names: dict[str, str]) -> Table:
    rows: list[list[str | Styled]] = []
    notes = []
    for number, cliff in enumerate(run.cliffs, 1):
        variant, baseline = names[cliff.variant], names[cliff.baseline]
        rows.append(
            [
                cliff_place(cliff),
                f"{cliff.axis} {cliff.before[cliff.axis]} to {cliff.after[cliff.axis]}",
                f"{variant} against {baseline}"
                if cliff.kind == "change"
                else f"{cliff_figure(cliff)} on {baseline}",
                styled_change(cliff.jump_percent),
                interval_text(cliff.low_percent, cliff.high_percent),
                f"[c{number}]",
            ]
        )
        notes.append(f"[c{number}] {'; '.join(cliff_causes(cliff)) or 'no counter changed'}")
    columns = ["workload", "step", "what jumps", "jump", "interval", "cause"]
    return Table(
        columns, rows, ["jump", "interval"], "Cliffs (sudden jumps between neighbouring points)", notes
    )


def _forecast_table(run: Run, names: dict[str, str]) -> Table:
    sides = {
        (result.full_label, label): measured
        for result in run.results
        for label, measured in ((result.baseline, result.on_baseline), (result.variant, result.on_variant))
    }
    rows = []
    for place in dict.fromkeys(place for (place, _), measured in sides.items() if measured.forecast):
        cells = [place]
        for side in (sides[place, label] for label in names):
            counted, expected = (
                "/".join(
                    COUNTERS[key][1](counts[key]) if key in counts else "-" for key in _FORECAST_COUNTERS
                )
                for counts in (side.counters, side.forecast)
            )
            cells.append(f"{counted} ({expected})" if side.forecast else counted)
        rows.append(cells)
    columns = ["workload", *names.values()]
    return Table(columns, rows, columns[1:], "Sort runs/merge passes, with the forecast in brackets")
