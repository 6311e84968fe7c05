"""The functions whose instruction counts changed."""

from pagelab.base.units import format_number
from pagelab.lab import CountedSuspect, Result, Run
from pagelab.report.runs.profiles import function_name
from pagelab.report.tables.table import Styled, Table

_FUNCTIONS_SHOWN = 8
_LEAST_SHARE = 0.01  # Of the largest change. Smaller ones would only hide it.


def counted_function_tables(run: Run, names: dict[str, str]) -> list[Table]:
    return [_table(result, names) for result in run.results if result.counted_suspects]


def _table(result: Result, names: dict[str, str]) -> Table:
    suspects = result.counted_suspects
    ranked = sorted(suspects, key=lambda suspect: -abs(suspect.change_count))
    clear = list(filter(_is_clear, ranked))
    notable = [each for each in clear if abs(each.change_count) >= abs(clear[0].change_count) * _LEAST_SHARE]
    rows: list[list[str | Styled]] = [
        [
            Styled(function_name(suspect), "bold" if _is_clear(suspect) else ""),
            f"{suspect.baseline_count:,.0f}",
            f"{suspect.variant_count:,.0f}",
            ("+" if suspect.change_count > 0 else "") + format_number(suspect.change_count),
            format_number(suspect.noise_count),
        ]
        for suspect in (notable or ranked)[:_FUNCTIONS_SHOWN]
    ]
    columns = ["function", names[result.baseline], names[result.variant], "change", "noise"]
    title = f"Instructions of {result.full_label}, in the functions that changed most"
    notes = [] if clear else ["No function changed by more than its noise."]
    return Table(columns, rows, columns[1:], title, notes)


def _is_clear(suspect: CountedSuspect) -> bool:
    return abs(suspect.change_count) > suspect.noise_count
