"""A run as one flat table, for CSV."""

from pagelab.lab import Run
from pagelab.report.runs.counters import COUNTERS, LOAD, LOAD_COUNTERS
from pagelab.report.tables.table import Table

_RETRIED = "retried_transactions"


def flat_table(run: Run) -> Table:
    """Return a row for each result or failure, with numbers that a program can read."""
    plain = ["workload", "case", "variant", "baseline", "verdict"]
    plain += ["change_percent", "low_percent", "high_percent", "rounds", "unit"]
    records: list[dict[str, object]] = []
    for result in run.results:
        record = {name: getattr(result, name) for name in plain} | {"notes": " ".join(result.warnings)}
        record |= {"measure": result.measure, "is_primary": str(result.is_primary).lower()}
        for side, measured in (("baseline", result.on_baseline), ("variant", result.on_variant)):
            numbers = {"value": measured.value} | measured.load | measured.counters
            record |= {f"{side}_{name}": number for name, number in numbers.items()}
        records.append(record | _point_cells(result.point))
    for failure in run.failures:
        names = {"workload": failure.workload, "case": failure.case, "variant": failure.variant}
        records.append({**names, **_point_cells(failure.point), "verdict": "failed", "notes": failure.cause})
    first_load = [name for name in LOAD if name != _RETRIED]
    numbered = [
        f"{side}_{name}" for name in ("value", *first_load, *COUNTERS) for side in ("baseline", "variant")
    ]
    columns = [*plain, *(f"point_{axis.name}" for axis in run.sweeps), *numbered, "notes"]
    # The counts of transactions come last, so that the other columns keep their positions.
    columns.sort(key=lambda name: name.endswith("_transactions") and not name.startswith("point_"))
    columns += ["measure", "is_primary"]
    columns += [f"{side}_{name}" for name in (_RETRIED, *LOAD_COUNTERS) for side in ("baseline", "variant")]
    cells = [[record.get(column, "") for column in columns] for record in records]
    return Table(
        columns, [[f"{cell:.9g}" if isinstance(cell, float) else str(cell) for cell in row] for row in cells]
    )


def _point_cells(point: dict[str, str]) -> dict[str, str]:
    return {f"point_{name}": value for name, value in point.items()}
