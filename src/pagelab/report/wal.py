"""Shows a forecast of WAL as tables: by block size, by the spacing of checkpoints, and by relation."""

from typing import TYPE_CHECKING

from pagelab.base.units import format_size, short_size
from pagelab.report.tables.table import Table

if TYPE_CHECKING:
    from pagelab.forecast import RelationWal, WalForecast  # They load the storage engine.

_MOST_RELATIONS = 10


def wal_tables(forecast: "WalForecast") -> list[Table]:
    tables = (_sizes_table(forecast), _spacing_table(forecast), _relations_table(forecast))
    return [table for table in tables if table.rows]


def _change(forecast: "WalForecast", wal_bytes: int) -> str:
    return f"{wal_bytes / forecast.wal_bytes - 1:+.0%}"


def _sizes_table(forecast: "WalForecast") -> Table:
    methods = [name for name in forecast.sizes[0].with_compression if name != forecast.wal_compression]
    rows = [
        [
            short_size(size.block_size),
            format_size(size.wal_bytes),
            _change(forecast, size.wal_bytes),
            format_size(size.image_bytes),
            f"{size.scaled_percent:.0f}%",
            *(_change(forecast, size.with_compression[name]) for name in methods),
        ]
        for size in forecast.sizes
    ]
    cycles = f"{forecast.checkpoint_cycles:,} checkpoint cycle" + "s" * (forecast.checkpoint_cycles != 1)
    title = (
        f"{format_size(forecast.wal_bytes)} of WAL in {cycles}, from {forecast.start_lsn} to "
        f"{forecast.end_lsn}\n"
        f"PostgreSQL {forecast.major}, {short_size(forecast.block_size)} blocks, wal_compression "
        f"{forecast.wal_compression}"
    )
    note = (
        "Scaled: the share that could not be counted page by page, and is less sure. The last "
        "columns are the "
        "change with that wal_compression. Every change is against the WAL as it was read."
    )
    columns = ["block", "WAL", "change", "page images", "scaled", *methods]
    return Table(columns, rows, columns, title, [note, *forecast.warnings])


def _spacing_table(forecast: "WalForecast") -> Table:
    rows = [
        [
            f"{each.factor} times as far apart",
            format_size(each.wal_bytes),
            _change(forecast, each.wal_bytes),
            format_size(each.image_bytes),
        ]
        for each in forecast.rarer_checkpoints
    ]
    columns = ["checkpoints", "WAL", "change", "page images"]
    return Table(columns, rows, columns[1:])


def _relations_table(forecast: "WalForecast") -> Table:
    shown = forecast.relations[:_MOST_RELATIONS]
    has_several_databases = len({each.database_oid for each in shown} - {0}) > 1

    def name(relation: "RelationWal") -> str:
        if not relation.name:
            return f"{relation.database_oid}/{relation.file_number}"
        prefix = f"{relation.database}: " if has_several_databases and relation.database else ""
        return prefix + relation.name.removeprefix("public.")

    rows = [
        [name(each), *("~" * (size.scaled_percent > 50) + format_size(size.wal_bytes) for size in each.sizes)]
        for each in shown
    ]
    columns = ["relation", *(short_size(size.block_size) for size in forecast.sizes)]
    notes = ["A relation without a name is shown as database/file. `--cluster` gives names."] * (
        not all(each.name for each in shown)
    )
    if any(cell.startswith("~") for row in rows for cell in row[1:]):
        notes.append("~ marks a figure that is mostly scaled.")
    return Table(columns, rows, columns[1:], "The relations with the most WAL", notes)
