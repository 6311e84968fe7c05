"""Write a history in each of its formats."""

from collections.abc import Iterator
from typing import Literal

from pagelab.lab import History
from pagelab.report.history import findings
from pagelab.report.history.text_chart import text_chart
from pagelab.report.tables.table import MAIL_WIDTH, Table, to_csv, to_json, to_markdown, to_text

Format = Literal["text", "markdown", "csv", "json", "html"]

_KEY = "The oldest commit is on the left. o is measured, - is the fit, ^ is a step and x was skipped."
_FIGURES = ("change_percent", "low_percent", "high_percent", "fitted_percent", "rounds")


def format_history(history: History, format: Format = "text") -> str:
    if format == "html":
        from pagelab.report.history.page import to_html  # Jinja is slow to import.

        return to_html(history)
    if format == "json":
        return to_json(history)
    if format == "csv":
        return to_csv(_flat_table(history))
    return "\n".join(_parts(history, is_markdown=format == "markdown"))


def _parts(history: History, *, is_markdown: bool) -> Iterator[str]:
    write = to_markdown if is_markdown else to_text

    def prose(*paragraphs: str) -> str:
        """Wrap and escape as for a table's notes. A table without columns adds only blanks and bars."""
        return write(Table([], [], footnotes=paragraphs)).lstrip("| \n")

    yield prose(findings.headline(history), findings.description(history))
    for trend in history.trends:
        chart = text_chart(history, trend)
        yield prose(findings.trend_title(history, trend))
        yield f"```\n{chart}```\n" if is_markdown else chart
        if (table := findings.findings_table(history, trend, None if is_markdown else MAIL_WIDTH)).rows:
            yield write(table)
    if notes := [*[_KEY] * bool(history.trends), *findings.notes(history)]:
        yield prose(*notes)


def _flat_table(history: History) -> Table:
    """Return a row for each commit of each trend, and one for each commit that is in none."""
    by_commit: dict[str, list[dict[str, object]]] = {}
    for trend in history.trends:
        steps = {step.commit: step.change_percent for _, step, _ in findings.steps_of(history, trend)}
        drifts = {drift.until: drift.change_percent for drift in findings.drifts_of(history, trend)}
        for point in trend.points:
            record = {name: getattr(trend, name) for name in ("workload", "case", "measure", "unit")}
            record |= {name: getattr(point, name) for name in (*_FIGURES, "reference_value", "value")}
            record |= {
                "step_percent": steps.get(point.commit, ""),
                "drift_percent": drifts.get(point.commit, ""),
            }
            by_commit.setdefault(point.commit, []).append(record)
    columns = ["position", "commit", "subject", "state", "workload", "case", "measure", *_FIGURES]
    columns += ["step_percent", "drift_percent", "unit", "reference_value", "value", "reason"]
    rows = []
    for position, commit in enumerate(history.commits):
        for record in by_commit.get(commit.commit, [{}]):
            cells = ((record | vars(commit) | {"position": position}).get(name, "") for name in columns)
            rows.append([f"{cell:.9g}" if isinstance(cell, float) else str(cell) for cell in cells])
    return Table(columns, rows)
