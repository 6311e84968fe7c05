"""Draw a trend in characters, narrow enough for a mail."""

import statistics

from pagelab.lab import History, Trend
from pagelab.report.history.findings import decimals_of, steps_of
from pagelab.report.runs.wording import signed
from pagelab.report.tables.table import MAIL_WIDTH

_ROWS = 11
_MOST_COLUMNS_FOR_A_COMMIT = 4


def text_chart(history: History, trend: Trend) -> str:
    """Draw the commits as o, their fit as -, and under the axis each step's number and each skip as x."""
    measured = {0: 0.0} | {point.position: point.change_percent for point in trend.points}
    fitted = {0: trend.fitted_reference_percent} | {
        each.position: each.fitted_percent for each in trend.points
    }
    low, high = min(measured.values()), max(measured.values())
    spare = max(2 * history.margin_percent - (high - low), 0) / 2  # Noise must not fill the chart.
    low, high = low - spare, high + spare
    labels = [
        f"{signed(low + (high - low) * row / (_ROWS - 1), decimals_of(history))}%" for row in range(_ROWS)
    ]
    indent, last = max(map(len, labels)), max(len(history.commits) - 1, 1)
    width = min(MAIL_WIDTH - indent - len(" |") - 1, _MOST_COLUMNS_FOR_A_COMMIT * last + 1)

    def column_of(position: int) -> int:
        return round(position * (width - 1) / last)

    def row_of(percent: float) -> int:
        return min(max(round((percent - low) / (high - low) * (_ROWS - 1)), 0), _ROWS - 1)

    grid = [[" "] * width for _ in range(_ROWS)]
    fit_rows = {column_of(position): row_of(percent) for position, percent in fitted.items()}
    row = fit_rows[0]
    for column in range(max(fit_rows) + 1):
        row = fit_rows.get(column, row)
        grid[row][column] = "-"
    by_column: dict[int, list[float]] = {}
    for position, percent in measured.items():
        by_column.setdefault(column_of(position), []).append(percent)
    for column, percents in by_column.items():
        grid[row_of(statistics.median(percents))][column] = "o"

    axis, numbers = ["-"] * width, ""
    for position, commit in enumerate(history.commits):
        if commit.state == "skipped":
            axis[column_of(position)] = "x"
    for number, _, position in steps_of(history, trend):
        column = column_of(position)
        axis[column] = "^"
        if len(numbers) <= column and column + len(str(number)) <= width + 1:
            numbers = f"{numbers:{column}}{number} "
    lines = [f"{'' if row % 2 else labels[row]:>{indent}} |{''.join(grid[row])}" for row in range(_ROWS)]
    below = [f"{'':{indent}} +{''.join(axis)}", f"{'':{indent}}  {numbers}"]
    return "\n".join(line.rstrip() for line in [*reversed(lines), *below]).rstrip() + "\n"
