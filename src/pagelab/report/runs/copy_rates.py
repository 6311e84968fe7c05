"""The rows and bytes that a workload's COPY statements move in a second."""

from pagelab.base.units import format_number, format_size
from pagelab.lab import Run
from pagelab.report.tables.table import Table

_FIGURES = ["rows", "bytes", "rows/s", "bytes/s"]


def copy_tables(run: Run, names: dict[str, str]) -> list[Table]:
    sides = {
        (result.full_label, names[label]): side
        for result in run.results
        for label, side in ((result.baseline, result.on_baseline), (result.variant, result.on_variant))
        if side.copy
    }
    rows = [
        [
            *place,
            format_number(side.counters["copy_rows"]),
            format_size(side.counters["copy_bytes"]),
            format_number(side.copy["rows_per_second"]),
            format_size(side.copy["bytes_per_second"]),
        ]
        for place, side in sides.items()
    ]
    note = "The rates are over the time of the whole operation, with its other statements."
    return [Table(["workload", "side", *_FIGURES], rows, _FIGURES, "What COPY moved", [note])] if rows else []
