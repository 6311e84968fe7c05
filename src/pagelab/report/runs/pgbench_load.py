"""The rate, latencies and failures that pgbench measured on each side, and the changes between them."""

from collections.abc import Iterator

from pagelab.lab import Change, Measured, Result, Run
from pagelab.report.runs.counters import COUNTERS, LOAD, LOAD_COUNTERS
from pagelab.report.runs.wording import interval_text, once_for_all_measures, signed
from pagelab.report.tables.table import Table


def load_table(run: Run, names: dict[str, str]) -> Table:
    results = once_for_all_measures(result for result in run.results if result.on_baseline.load)
    is_a_pair, rows = len(names) == 2 and not run.commits, []
    for result in results:
        pair = [] if is_a_pair else [f"{names[result.variant]} against {names[result.baseline]}"]
        for line, cells in enumerate(_figures(result)):
            rows.append([*(text if line == 0 else "" for text in [result.full_label, *pair]), *cells])
    figures = [*(names.values() if is_a_pair else ["before", "after"]), "change", "interval"]
    columns = ["workload", *([] if is_a_pair else ["sides"]), "figure", *figures]
    notes = [
        *_protocol_notes(results),
        "A side's own interval, after +/-, includes the machine's drift, which the paired change does not. "
        "A question mark stands for more than a factor of two.",
    ]
    return Table(columns, rows, figures, "Rate, latency and transactions", notes)


def cycle_tables(run: Run, names: dict[str, str]) -> list[Table]:
    """Show what each side did over whole checkpoint cycles, whether or not that differs."""
    sides = {
        (result.full_label, names[label]): side.counters
        for result in run.results
        for label, side in ((result.baseline, result.on_baseline), (result.variant, result.on_variant))
        if result.is_steady
    }
    shown = {"wal_bytes": COUNTERS["wal_bytes"], **LOAD_COUNTERS}
    del shown["autovacuums"]
    rows = [
        [*place, *(show(counters[key]) if key in counters else "-" for key, (_, show) in shown.items())]
        for place, counters in sides.items()
    ]
    figures = [name for name, _ in shown.values()]
    title = "In steady state: bytes for each transaction, and checkpoints in all"
    return [Table(["workload", "side", *figures], rows, figures, title)] if rows else []


def _figures(result: Result) -> Iterator[list[str]]:
    sides, changes = (
        (result.on_baseline, result.on_variant),
        {each.name: each for each in result.load_changes},
    )
    has_failures = any(side.load["failed_transactions"] for side in sides)
    for key, (name, _) in LOAD.items():
        if any(key in side.load for side in sides) and (has_failures or key != "attempted_transactions"):
            values = (_with_interval(side, key) for side in sides)
            yield [name.removeprefix("latency "), *values, *_change_cells(changes.get(key))]


def _change_cells(change: Change | None) -> list[str]:
    if (
        not change
        or change.change_percent is None
        or change.low_percent is None
        or change.high_percent is None
    ):
        return ["", ""]
    return [f"{signed(change.change_percent)}%", interval_text(change.low_percent, change.high_percent)]


def _with_interval(side: Measured, key: str) -> str:
    if key not in side.load:
        return "-"
    value, text = side.load[key], LOAD[key][1](side.load[key])
    if key not in side.load_intervals or not value:
        return text
    reach = side.load_intervals[key][1] / value - 1
    return f"{text} +/-{reach:.0%}" if reach < 1 else f"{text} +/-?"


def _protocol_notes(results: list[Result]) -> Iterator[str]:
    by_protocol: dict[str, dict[str, None]] = {}
    for result in (each for each in results if each.protocol):
        by_protocol.setdefault(result.protocol, {})[result.label] = None
    for protocol, labels in by_protocol.items():
        yield f"The protocol was {protocol}" + (
            "." if len(by_protocol) == 1 else f" for {', '.join(labels)}."
        )
