"""A run as tables: the verdicts first, then the counters and plans that changed. Warnings are footnotes."""

import string
from collections.abc import Callable, Iterator
from typing import Literal

from pagelab.lab.outcomes import Measured, Result, Run
from pagelab.report.table import Styled, Table, to_csv, to_json, to_markdown, to_text
from pagelab.units import format_number, format_seconds, format_size

Format = Literal["text", "markdown", "csv", "json"]

_LONGEST_HEADING = 12
_LEAST_COUNTER_CHANGE = 0.03
_STYLES = {"slower": "bold red", "faster": "bold green", "same": "", "unsure": "yellow"}
_COUNTERS: dict[str, tuple[str, Callable[[float], str]]] = {
    "wal_bytes": ("WAL", format_size),
    "wal_image_bytes": ("page images", format_size),
    "wal_records": ("WAL records", format_number),
    "wal_written_bytes": ("WAL written", format_size),
    "buffers": ("buffers", format_number),
    "temp_bytes": ("temp files", format_size),
    "sort_runs": ("sort runs", format_number),
    "index_passes": ("index passes", format_number),
    "table_bytes": ("table size", format_size),
    "index_bytes": ("index size", format_size),
    "toast_bytes": ("TOAST size", format_size),
}
_SIZES = ("table_bytes", "index_bytes", "toast_bytes")
_WHOLES = {"wal_image_bytes": ("wal_bytes",), **dict.fromkeys(_SIZES, _SIZES)}
_LOAD: dict[str, tuple[str, Callable[[float], str]]] = {
    "transactions_per_second": ("tps", format_number),
    "latency_p50_seconds": ("latency p50", format_seconds),
    "latency_p99_seconds": ("latency p99", format_seconds),
    "latency_p999_seconds": ("latency p99.9", format_seconds),
}


def format_run(run: Run, format: Format = "text") -> str:
    if format == "json":
        return to_json(run)
    if format == "csv":
        return to_csv(_flat_table(run))
    return "\n".join(map(to_markdown if format == "markdown" else to_text, run_tables(run)))


def run_tables(run: Run) -> list[Table]:
    names = _short_names(run)
    changes = _changes_table(run, names)
    return [_verdict_table(run, names), *([changes] if changes.rows or changes.footnotes else [])]


def _short_names(run: Run) -> dict[str, str]:
    """Labels as they are if all are short; else letters, which the title explains."""
    labels = [variant["label"] for variant in run.variants]
    are_short = all(len(label) <= _LONGEST_HEADING for label in labels)
    return dict(zip(labels, labels if are_short else string.ascii_uppercase, strict=False))


def _columns(names: dict[str, str], middle: list[str], *last: str) -> list[str]:
    baseline, *others = names.values()
    if len(others) == 1:
        return ["workload", *middle, baseline, others[0], *last]
    return ["workload", "variant", *middle, baseline, "it", *last]


def _row_start(label: str, variant: str, names: dict[str, str]) -> list[str]:
    return [label, names[variant]] if len(names) > 2 else [label]


def _verdict_table(run: Run, names: dict[str, str]) -> Table:
    notes: list[str] = []

    def marks(*texts: str) -> str:
        notes.extend(text for text in dict.fromkeys(texts) if text not in notes)
        return "".join(f" [{number}]" for number, note in enumerate(notes, 1) if note in texts)

    everywhere = [
        w
        for w in (run.results[0].warnings if len(run.results) > 1 else ())
        if all(w in r.warnings for r in run.results)
    ]
    rows: list[list[str | Styled]] = []
    for result in run.results:
        show = format_seconds if result.unit == "seconds" else format_number
        own = [warning for warning in result.warnings if warning not in everywhere]
        if result.unit != "seconds":
            own.append(f'These are values of "{result.unit}", and more counts as slower.')
        numbers = [
            show(result.on_baseline.value),
            show(result.on_variant.value),
            f"{_signed(result.change_percent)}%",
            f"{_signed(result.low_percent)} to {_signed(result.high_percent)}",
        ]
        verdict = Styled(_verdict_text(result) + marks(*own), _STYLES[result.verdict])
        rows.append([*_row_start(result.label, result.variant, names), *numbers, verdict])
    for failure in run.failures:
        label = ":".join(filter(None, (failure.workload, failure.case)))
        note = f'Failed on "{failure.variant}": {failure.cause}\n{failure.log}'.strip()
        rows.append(
            [*_row_start(label, failure.variant, names), *["-"] * 4, Styled("failed" + marks(note), "red")]
        )

    columns = _columns(names, [], "change", "interval", "verdict")
    footnotes = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    footnotes += [f"Note: {warning}" for warning in (*everywhere, *run.warnings)]
    return Table(columns, rows, columns[-5:-1], _title(run, names), [*footnotes, *_legend(run)])


def _title(run: Run, names: dict[str, str]) -> str:
    baseline, *others = names
    versions = " and ".join(dict.fromkeys(variant["version"] for variant in run.variants))
    machine = run.environment
    setting = (
        f"PostgreSQL {versions}; {run.rounds} rounds in {format_seconds(round(run.seconds) or run.seconds)}; "
        f"{machine['cpu']}, {machine['cores']} cores"
    )
    if names[baseline] == baseline:
        return f"{', '.join(others)} against {baseline}\n{setting}"
    legend = [f"{name} is {label}{' (the baseline)' * (label == baseline)}" for label, name in names.items()]
    return "\n".join([*legend, setting])


def _legend(run: Run) -> list[str]:
    if not run.results:
        return []
    legend = f"Positive is slower. The intervals hold together at 95%; the margin is {run.margin_percent:g}%."
    if any(result.verdict == "unsure" for result in run.results):
        legend += " After unsure stands about the --budget that would tell."
    return [legend]


def _verdict_text(result: Result) -> str:
    if result.seconds_needed:
        minutes = result.seconds_needed / 60
        return f"unsure, {minutes / 60:.0f} h" if minutes > 120 else f"unsure, {max(minutes, 1):.0f} min"
    if result.verdict == "same" and result.low_percent * result.high_percent > 0:
        return f"{'slower' if result.change_percent > 0 else 'faster'}, within the margin"
    return result.verdict


def _changes_table(run: Run, names: dict[str, str]) -> Table:
    rows: list[list[str]] = []
    notes: list[str] = []
    for result in run.results:
        start = _row_start(result.label, result.variant, names)
        changed = list(_changed_counters(result.on_baseline, result.on_variant))
        rows += [[*(start if line == 0 else [""] * len(start)), *cells] for line, cells in enumerate(changed)]
        if result.on_baseline.plan != result.on_variant.plan:
            plans = [
                f"{names[result.baseline]}: {result.on_baseline.plan}",
                f"{names[result.variant]}: {result.on_variant.plan}",
            ]
            notes.append("\n".join([f"The plan of {result.label} changed.", *plans]))
    if rows:
        bursts = sorted({result.counted_over for result in run.results if result.on_baseline.load})
        of_pgbench = f"; for pgbench, per transaction over the first {' or '.join(map(str, bursts))}" * bool(
            bursts
        )
        notes.append(f"Counters are of the first operation after a checkpoint{of_pgbench}.")
    columns = _columns(names, ["counter"], "change")
    return Table(columns, rows, columns[-3:], "What else changed", notes)


def _changed_counters(before: Measured, after: Measured) -> Iterator[list[str]]:
    for kinds, old, new, least_change in (
        (_LOAD, before.load, after.load, 0),
        (_COUNTERS, before.counters, after.counters, _LEAST_COUNTER_CHANGE),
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


def _signed(percent: float) -> str:
    return f"{percent:+.1f}" if abs(percent) < 100 else f"{percent:+.0f}" if percent < 1e6 else "+inf"


def _flat_table(run: Run) -> Table:
    """A row for each result or failure, with numbers that a program can read."""
    plain = (
        "workload",
        "case",
        "variant",
        "baseline",
        "verdict",
        "change_percent",
        "low_percent",
        "high_percent",
        "rounds",
        "unit",
    )
    records: list[dict[str, object]] = []
    for result in run.results:
        record = {name: getattr(result, name) for name in plain} | {"notes": " ".join(result.warnings)}
        for side, measured in (("baseline", result.on_baseline), ("variant", result.on_variant)):
            numbers = {"value": measured.value} | measured.load | measured.counters
            record |= {f"{side}_{name}": number for name, number in numbers.items()}
        records.append(record)
    for failure in run.failures:
        names = {"workload": failure.workload, "case": failure.case, "variant": failure.variant}
        records.append({**names, "verdict": "failed", "notes": failure.cause})
    numbered = [
        f"{side}_{name}" for name in ("value", *_LOAD, *_COUNTERS) for side in ("baseline", "variant")
    ]
    columns = [*plain, *numbered, "notes"]
    cells = [[record.get(column, "") for column in columns] for record in records]
    return Table(
        columns, [[f"{cell:.9g}" if isinstance(cell, float) else str(cell) for cell in row] for row in cells]
    )
