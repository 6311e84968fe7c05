"""The rate, latencies and failures that pgbench measured on each side."""

from pagelab.lab import Run
from pagelab.report.runs.counters import LOAD
from pagelab.report.tables.table import Table


def load_table(run: Run, names: dict[str, str]) -> Table:
    loads = {
        (result.full_label, names[label]): side.load
        for result in run.results
        for label, side in ((result.baseline, result.on_baseline), (result.variant, result.on_variant))
        if side.load
    }
    shown = {key: kind for key, kind in LOAD.items() if any(key in load for load in loads.values())}
    rows = [
        [*place, *(show(load[key]) if key in load else "-" for key, (_, show) in shown.items())]
        for place, load in loads.items()
    ]
    figures = [name.removeprefix("latency ") for name, _ in shown.values()]
    return Table(["workload", "side", *figures], rows, figures, "pgbench's rate, latency and transactions")
