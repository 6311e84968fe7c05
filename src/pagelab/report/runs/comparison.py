"""A run as tables: the verdicts first, then the counters and plans that changed. Warnings are footnotes."""

from dataclasses import replace
from typing import Literal

from pagelab.lab import Failure, Result, Run, without_secrets
from pagelab.report.runs.beside_original import original_tables
from pagelab.report.runs.copy_rates import copy_tables
from pagelab.report.runs.counted_functions import counted_function_tables
from pagelab.report.runs.counters import changed_counters, counter_notes
from pagelab.report.runs.csv_rows import flat_table
from pagelab.report.runs.how_measured import how_measured
from pagelab.report.runs.pgbench_load import cycle_tables, load_table
from pagelab.report.runs.profiles import profile_tables
from pagelab.report.runs.replays import replay_tables
from pagelab.report.runs.series_and_bisection import step_tables
from pagelab.report.runs.standbys import standby_tables
from pagelab.report.runs.sweeps import sweep_tables
from pagelab.report.runs.wording import (
    FORECAST_POINT,
    STYLES,
    change_and_interval,
    common_warnings,
    has_other_measures,
    legend,
    log_beyond_cause,
    once_for_all_measures,
    result_notes,
    run_description,
    short_names,
    shown_as,
    verdict_text,
)
from pagelab.report.tables.mail import to_mail
from pagelab.report.tables.table import Styled, Table, to_csv, to_json, to_markdown

Format = Literal["text", "markdown", "csv", "json", "html"]


def format_run(run: Run, format: Format = "text") -> str:
    if format == "html":
        from pagelab.report.runs.html import to_html  # Jinja is slow to import.

        return to_html(run)
    if format == "json":
        return to_json(run)
    if format == "csv":
        return to_csv(flat_table(run))
    if format == "markdown":
        return "\n".join(map(to_markdown, run_tables(run)))
    tables = (
        replace(table, title=without_secrets(table.title), footnotes=[*map(without_secrets, table.footnotes)])
        for table in run_tables(run)
    )
    return "\n".join([*map(to_mail, tables), how_measured(run, short_names(run))])


def run_tables(run: Run) -> list[Table]:
    names = short_names(run)
    layout = _Layout(run, names)
    load, changes = load_table(run, names), _changes_table(run, layout)
    return [
        *step_tables(run, names),
        _verdict_table(run, layout),
        *original_tables(run, names),
        *([load] if load.rows else []),
        *cycle_tables(run, names),
        *standby_tables(run, names),
        *replay_tables(run, names),
        *copy_tables(run, names),
        *sweep_tables(run, names),
        *([changes] if changes.rows or changes.footnotes else []),
        *profile_tables(run, names),
        *counted_function_tables(run, names),
    ]


class _Layout:
    """The columns that say what a row is about. A name that all rows share goes in the heading instead."""

    def __init__(self, run: Run, names: dict[str, str]) -> None:
        self.names = names
        self._axes = [axis.name for axis in run.sweeps]
        if run.commits or len(run.series) > 1:
            self._sides = ["commit" if run.commits else "variant", "compared with"]
            self._values = ["before", "after"]
        elif len(names) > 2:
            self._sides, self._values = ["variant"], [next(iter(names.values())), "this variant"]
        else:
            self._sides, self._values = [], list(names.values())

    def columns(self, middle: list[str], *last: str) -> list[str]:
        return ["workload", *self._axes, *self._sides, *middle, *self._values, *last]

    def row_start(self, row: Result | Failure) -> list[str]:
        mark = " *" if isinstance(row, Result) and row.is_forecast_point else ""
        baseline = self.names[row.baseline] if isinstance(row, Result) else "-"
        sides = [self.names.get(row.variant, row.variant), baseline]
        return [row.label + mark, *(row.point[axis] for axis in self._axes), *sides[: len(self._sides)]]


def _verdict_table(run: Run, layout: _Layout) -> Table:
    notes: list[str] = []

    def marks(*texts: str) -> str:
        notes.extend(text for text in dict.fromkeys(texts) if text not in notes)
        return "".join(f" [{number}]" for number, note in enumerate(notes, 1) if note in texts)

    everywhere = common_warnings(run)
    middle = ["measure"] if has_other_measures(run) else []
    rows: list[list[str | Styled]] = []
    for result in run.results:
        show = shown_as(result)
        numbers = [
            show(result.on_baseline.value),
            show(result.on_variant.value),
            *change_and_interval(result),
        ]
        verdict = Styled(verdict_text(result) + marks(*result_notes(result, everywhere)), STYLES[result.tone])
        rows.append([*layout.row_start(result), *[result.measure] * len(middle), *numbers, verdict])
    for failure in run.failures:
        note = f'Failed on "{failure.variant}": {failure.cause}\n{log_beyond_cause(failure)}'.strip()
        rows.append(
            [*layout.row_start(failure), *["-"] * (4 + len(middle)), Styled("failed" + marks(note), "red")]
        )

    columns = layout.columns(middle, "change", "interval", "verdict")
    footnotes = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    if any(result.is_forecast_point for result in run.results):
        footnotes.append(f"* {FORECAST_POINT}")
    footnotes += [f"Note: {warning}" for warning in (*everywhere, *run.warnings)]
    return Table(columns, rows, columns[-5:-1], _title(run, layout.names), [*footnotes, *legend(run)])


def _title(run: Run, names: dict[str, str]) -> str:
    if run.commits:
        return f"The whole range, then each suspect commit measured again\n{run_description(run)}"
    baseline, *others = names
    if all(label == name for label, name in names.items()):
        return f"{', '.join(others)} against {baseline}\n{run_description(run)}"
    key = [
        f"{name} is {label}{' (the baseline)' if label == baseline else ''}"
        if name != label
        else f"{label} is the baseline"
        for label, name in names.items()
        if name != label or label == baseline
    ]
    return "\n".join([*key, run_description(run)])


def _changes_table(run: Run, layout: _Layout) -> Table:
    rows: list[list[str]] = []
    notes: list[str] = []
    names, previous = layout.names, {step.variant: step.previous for step in run.series}
    for result in once_for_all_measures(run.results):
        if previous.get(result.variant, result.baseline) != result.baseline:
            continue  # What a patch changes is shown once, at that patch.
        start = layout.row_start(result)
        changed = list(changed_counters(result))
        rows += [[*(start if line == 0 else [""] * len(start)), *cells] for line, cells in enumerate(changed)]
        if result.on_baseline.plan != result.on_variant.plan:
            plans = [
                f"{names[result.baseline]}: {result.on_baseline.plan}",
                f"{names[result.variant]}: {result.on_variant.plan}",
            ]
            notes.append("\n".join([f"The plan of {result.full_label} changed.", *plans]))
    if rows:
        notes += counter_notes(run.results, shows_wal=any(row[-5].endswith("*") for row in rows))
    columns = layout.columns(["counter"], "change", "interval")
    return Table(columns, rows, columns[-4:], "Counters and plans that changed", notes)
