"""How fast each side's standby replayed, and how far it was behind."""

from pagelab.base.units import format_seconds, format_size
from pagelab.lab import Run
from pagelab.report.tables.table import Table

_MEASURES = (
    "lag is the mean time from a flush of WAL on the primary to its replay on the standby, under the load. "
    "replay is the standby's time for each transaction when it has a backlog and nothing else runs."
)


def standby_tables(run: Run, names: dict[str, str]) -> list[Table]:
    sides = {
        (result.full_label, names[label]): side.standby
        for result in run.results
        for label, side in ((result.baseline, result.on_baseline), (result.variant, result.on_variant))
        if side.standby
    }
    rows = [
        [
            *place,
            f"{format_size(figures['replay_bytes_per_second'])}/s",
            format_size(figures["lag_bytes"]),
            format_seconds(figures["longest_lag_seconds"]),
        ]
        for place, figures in sides.items()
    ]
    columns = ["replays", "mean lag", "longest"]
    return [Table(["workload", "side", *columns], rows, columns, "The standby", [_MEASURES])] if rows else []
