"""The counters of a result by name, and which of them changed enough to be shown."""

from collections.abc import Callable, Iterator

from pagelab.lab.outcomes import Measured
from pagelab.units import format_number, format_seconds, format_size

_LEAST_COUNTER_CHANGE = 0.03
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
_SIZES = ("table_bytes", "index_bytes", "toast_bytes")
_WHOLES = {"wal_image_bytes": ("wal_bytes",), **dict.fromkeys(_SIZES, _SIZES)}
LOAD: dict[str, tuple[str, Callable[[float], str]]] = {
    "transactions_per_second": ("tps", format_number),
    "latency_p50_seconds": ("latency p50", format_seconds),
    "latency_p99_seconds": ("latency p99", format_seconds),
    "latency_p999_seconds": ("latency p99.9", format_seconds),
}


def changed_counters(before: Measured, after: Measured) -> Iterator[list[str]]:
    for kinds, old, new, least_change in (
        (LOAD, before.load, after.load, 0),
        (COUNTERS, before.counters, after.counters, _LEAST_COUNTER_CHANGE),
    ):
        for key, (name, show) in kinds.items():
            if key not in old or key not in new or _is_negligible(key, old, new):
                continue
            if abs(new[key] - old[key]) > least_change * old[key]:
                change = f"{100 * (new[key] / old[key] - 1):+.0f}%" if old[key] else "new"
                yield [name, show(old[key]), show(new[key]), change]


def _is_negligible(key: str, old: dict[str, float], new: dict[str, float]) -> bool:
    """A change in a small part of a whole, such as the one page of an empty TOAST index."""
    whole = sum(old.get(part, 0) for part in _WHOLES.get(key, ()))
    return abs(new[key] - old[key]) < _LEAST_COUNTER_CHANGE * whole
