"""Shows what was seen on a running server as tables."""

from collections.abc import Callable

from pagelab.advice import Activity, ServerEvidence
from pagelab.base.units import format_number, format_seconds, format_size, short_size
from pagelab.report.tables.table import Table

_FIGURES: dict[str, Callable[[Activity], str]] = {
    "length": lambda each: format_seconds(round(each.seconds)),
    "blocks a second": lambda each: format_number(round(each.block_accesses / each.seconds)),
    "from outside the cache": lambda each: f"{each.read_percent:.2f}%",
    "for scans": lambda each: f"{each.scan_percent:.0f}%",
    "for TOAST": lambda each: f"{each.toast_percent:.0f}%",
    "WAL a second": lambda each: format_size(each.wal_bytes / each.seconds),
    "page images, at most": lambda each: "?" if each.image_percent is None else f"{each.image_percent:.0f}%",
}
_SHOWN_SETTINGS = ("shared_buffers", "wal_compression", "checkpoint_timeout", "max_wal_size")


def server_tables(server: ServerEvidence) -> list[Table]:
    return [_activity_table(server), *([_widths_table(server)] if server.widths else [])]


def _activity_table(server: ServerEvidence) -> Table:
    periods = {"watched": server.window} | ({"since the reset": server.history} if server.history else {})
    rows = [[name, *map(show, periods.values())] for name, show in _FIGURES.items()]
    title = (
        f"PostgreSQL {server.major}{', a standby,' if server.is_standby else ''} has about "
        f"{format_size(server.data_bytes)} at {short_size(server.block_size)}\n"
    ) + ", ".join(f"{name} {server.settings[name]}" for name in _SHOWN_SETTINGS)
    notes = ["The cache is shared_buffers. What lies outside it may still come from the kernel's cache."]
    if server.checkpoint_seconds:
        notes.append(
            f"Checkpoints were {format_seconds(round(server.checkpoint_seconds))} apart, and "
            f"{server.early_checkpoint_percent:.0f}% came before their time."
        )
    if server.extensions:
        notes.append(f"Extensions that need a build for another size: {', '.join(server.extensions)}.")
    return Table(["", *periods], rows, list(periods), title, [*notes, *server.notes])


def _widths_table(server: ServerEvidence) -> Table:
    rows = [
        [
            short_size(each.block_size),
            f"{each.toasted_percent:.0f}%",
            ", ".join(each.indexes_over_limit) or "-",
        ]
        for each in server.widths
    ]
    columns = ["block", "bytes in toasted rows", "indexes with a key over the limit"]
    note = "A sample can miss the widest rows. `pagelab advise` on a backup reads them all."
    return Table(columns, rows, columns[:2], "A sample of the busiest and the largest tables", [note])
