"""The functions whose instruction counts changed."""

from pagelab.base.units import format_number
from pagelab.lab import CountedSuspect, Result, Run
from pagelab.report.runs.profiles import function_name
from pagelab.report.tables.table import Styled, Table

_FUNCTIONS_SHOWN = 8


def counted_function_tables(run: Run, names: dict[str, str]) -> list[Table]:
    return [_table(result, names) for result in run.results if result.counted_suspects]


def _table(result: Result, names: dict[str, str]) -> Table:
    suspects = result.counted_suspects
    largest = sorted(suspects, key=lambda suspect: -abs(suspect.change_count))[:_FUNCTIONS_SHOWN]
    rows: list[list[str | Styled]] = [
        [
            Styled(function_name(suspect), "bold" if _is_clear(suspect) else ""),
            f"{suspect.baseline_count:,.0f}",
            f"{suspect.variant_count:,.0f}",
            ("+" if suspect.change_count > 0 else "") + format_number(suspect.change_count),
            format_number(suspect.noise_count),
        ]
        for suspect in suspects
        if suspect in largest
    ]
    columns = ["function", names[result.baseline], names[result.variant], "change", "noise"]
    title = f"Instructions of {result.full_label}, in the functions that changed most"
    notes = [] if any(map(_is_clear, suspects)) else ["No function changed by more than its noise."]
    return Table(columns, rows, columns[1:], title, notes)


def _is_clear(suspect: CountedSuspect) -> bool:
    return abs(suspect.change_count) > suspect.noise_count
