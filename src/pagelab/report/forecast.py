"""Shows the forecast of a sort or a VACUUM as tables."""

from typing import TYPE_CHECKING

from pagelab.base.units import KB, format_size, short_size
from pagelab.forecast import SortForecast, setting_text
from pagelab.report.tables.table import Table

if TYPE_CHECKING:
    from pagelab.forecast import VacuumForecast  # It loads the storage engine.

_MOST_READABLE_KB = 9999


def sort_tables(forecast: SortForecast) -> list[Table]:
    return [_sort_table(forecast), _threshold_table(forecast)]


def vacuum_table(forecast: "VacuumForecast") -> Table:
    stores = {"array (15, 16)": forecast.array, "radix tree (17, 18)": forecast.radix_tree}
    rows = [
        (name, format_size(store.bytes), f"{store.index_passes:,}", _setting(store.one_pass_setting_kb))
        for name, store in stores.items()
    ]
    passes = "1 index pass" if forecast.index_passes == 1 else f"{forecast.index_passes:,} index passes"
    command = "A parallel VACUUM" if forecast.parallel else "VACUUM"
    title = (
        f"{command} {forecast.relation + ' ' if forecast.relation else ''}makes {passes} "
        f"at {setting_text(forecast.maintenance_work_mem_kb)}\n{_server(forecast)}\n"
        f"Dead rows: {forecast.dead_rows:,}, on {forecast.dead_pages:,} of {forecast.blocks:,} pages"
    )
    columns = ("dead rows kept in", "memory", "index passes", "setting for one pass")
    return Table(columns, rows, right_aligned=columns[1:], title=title, footnotes=forecast.warnings)


def _server(forecast: "SortForecast | VacuumForecast") -> str:
    return f"PostgreSQL {forecast.major}, {short_size(forecast.block_size)} blocks"


def _sort_table(forecast: SortForecast) -> Table:
    if forecast.memory_bytes is None:
        figures = [
            ("runs", f"{forecast.runs:,}"),
            ("tuples in the first run", f"{forecast.tuples_in_first_run:,}"),
            ("tuples per run after it", f"{forecast.tuples_per_run:,}"),
            ("runs merged at once", f"{forecast.merge_order:,}"),
            ("merge passes", f"{forecast.merge_passes}"),
            ("temporary space", format_size(forecast.temp_bytes)),
            ("temporary bytes written", format_size(forecast.temp_bytes_written)),
        ]
    else:
        figures = [
            ("memory used", format_size(forecast.memory_bytes)),
            ("rows that would fit", f"{forecast.tuples_in_first_run - 1:,}"),
        ]
    figures.append(("least work_mem to stay in memory", _setting(forecast.in_memory_work_mem_kb)))
    outcome = "spills to disk" if forecast.runs else "stays in memory"
    at = f"at {setting_text(forecast.work_mem_kb)}"
    title = (
        f"A sort of {forecast.rows:,} tuples of {forecast.tuple_bytes:,} bytes {outcome}\n"
        f"{_server(forecast)}, {forecast.allocator} allocator"
    )
    return Table(("figure", at), figures, right_aligned={at}, title=title)


def _threshold_table(forecast: SortForecast) -> Table:
    current = [step for step in forecast.thresholds if step.work_mem_kb <= forecast.work_mem_kb][-1]
    rows = [
        (
            _setting(step.work_mem_kb),
            str(step.merge_passes or "in memory"),
            f"<- {setting_text(forecast.work_mem_kb)}" if step is current else "",
        )
        for step in forecast.thresholds
    ]
    columns = ("from work_mem", "merge passes", "")
    return Table(columns, rows, right_aligned=columns[:2], footnotes=forecast.warnings)


def _setting(value_kb: int | None) -> str:
    """Write a setting exactly, to be pasted into SET. A long number is also given in a larger unit."""
    if value_kb is None:
        return "none"
    exact = setting_text(value_kb)
    return (
        f"{exact} ({format_size(value_kb * KB)})"
        if value_kb > _MOST_READABLE_KB and exact.endswith("kB")
        else exact
    )
