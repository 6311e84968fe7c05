"""The display names and formats of the counters and of pgbench's figures."""

from collections.abc import Callable, Iterator, Sequence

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
# Only a long-lived load has these.
LOAD_COUNTERS: dict[str, tuple[str, Callable[[float], str]]] = {
    "read_bytes": ("cache misses", format_size),
    "written_bytes": ("all writes", format_size),
    "growth_bytes": ("growth", format_size),
    "checkpoints": ("checkpoints", format_number),
    "autovacuums": ("autovacuums", format_number),
}
LOAD: dict[str, tuple[str, Callable[[float], str]]] = {
    "transactions_per_second": ("tps", format_number),
    "latency_p50_seconds": ("latency p50", format_seconds),
    "latency_p99_seconds": ("latency p99", format_seconds),
    "latency_p999_seconds": ("latency p99.9", format_seconds),
    "attempted_transactions": ("attempted", "{:,.0f}".format),
    "failed_transactions": ("failed", "{:,.0f}".format),
    "retried_transactions": ("retried", "{:,.0f}".format),
}


def changed_counters(result: Result) -> Iterator[list[str]]:
    """Yield the name, both figures, the change, and its interval or the word "exact"."""
    old, new = (side.counters for side in (result.on_baseline, result.on_variant))
    changes = {change.name: change for change in result.changes}
    for key, (name, show) in (COUNTERS | LOAD_COUNTERS).items():
        if change := changes.get(key):
            percent = "new" if change.change_percent is None else f"{change.change_percent:+.0f}%"
            is_exact = change.low_percent is None
            interval = "exact" if is_exact else f"{change.low_percent:+.0f} to {change.high_percent:+.0f}"
            yield [counter_name(result, key, name), show(old[key]), show(new[key]), percent, interval]


def counter_name(result: Result, key: str, name: str) -> str:
    """Mark a figure of WAL that is not from whole checkpoint cycles."""
    return f"{name} *" if key.startswith("wal_") and not result.is_steady else name


def counter_notes(results: Sequence[Result], *, shows_wal: bool) -> list[str]:
    """Say what the counters of these results are for."""
    if any(result.is_steady for result in results):
        return ["Counters are for one transaction. WAL, writes and growth are over whole checkpoint cycles."]
    notes = ["Counters are for the first operation after a checkpoint."]
    if bursts := sorted(
        {each.counted_over for each in results if each.counted_over > 1 and not each.is_steady}
    ):
        notes[0] += (
            f" For pgbench they are the mean of the first {' or '.join(map(str, bursts))} transactions."
        )
    if shows_wal:
        notes.append(
            "* WAL is at its largest then, since the first change to each page logs all of it. "
            "For what a running server writes, measure a load with --steady."
        )
    return notes
