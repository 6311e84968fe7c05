"""The display names and formats of the counters and of pgbench's figures."""

from collections.abc import Callable, Iterator

from pagelab.base.units import format_number, format_seconds, format_size
from pagelab.lab import Result

COUNTERS: dict[str, tuple[str, Callable[[float], str]]] = {
    "wal_bytes": ("WAL", format_size),
    "wal_image_bytes": ("page images", format_size),
    "wal_records": ("WAL records", format_number),
    "wal_written_bytes": ("WAL written", format_size),
    "buffers": ("buffers", format_number),
    "temp_bytes": ("temp files", format_size),
    "sort_runs": ("sort runs", format_number),
    "merge_passes": ("merge passes", format_number),
    "index_passes": ("index passes", format_number),
    "table_bytes": ("table size", format_size),
    "index_bytes": ("index size", format_size),
    "toast_bytes": ("TOAST size", format_size),
}
LOAD: dict[str, tuple[str, Callable[[float], str]]] = {
    "transactions_per_second": ("tps", format_number),
    "latency_p50_seconds": ("latency p50", format_seconds),
    "latency_p99_seconds": ("latency p99", format_seconds),
    "latency_p999_seconds": ("latency p99.9", format_seconds),
    "attempted_transactions": ("attempted", "{:,.0f}".format),
    "failed_transactions": ("failed", "{:,.0f}".format),
}


def changed_counters(result: Result) -> Iterator[list[str]]:
    """Yield the name, both figures, the change, and its interval or the word "exact"."""
    old, new = (side.load | side.counters for side in (result.on_baseline, result.on_variant))
    changes = {change.name: change for change in result.changes}
    for key, (name, show) in (LOAD | COUNTERS).items():
        if change := changes.get(key):
            percent = "new" if change.change_percent is None else f"{change.change_percent:+.0f}%"
            is_exact = change.low_percent is None
            interval = "exact" if is_exact else f"{change.low_percent:+.0f} to {change.high_percent:+.0f}"
            yield [name, show(old[key]), show(new[key]), percent, interval]
