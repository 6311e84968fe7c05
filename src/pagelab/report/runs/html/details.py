"""The details below the verdicts: counters, plans, builds, settings and machines."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pagelab.base.units import format_size
from pagelab.lab import Result, Run
from pagelab.report.runs.counters import COUNTERS, LOAD, LOAD_COUNTERS, changed_counters, counter_name
from pagelab.report.runs.wording import once_for_all_measures
from pagelab.report.tables.table import Table

_BUILD_FACTS = (
    "spec",
    "version",
    "source",
    "patches",
    "compiler",
    "cflags",
    "ldflags",
    "configure",
    "identity",
    "relinked",
)
_MACHINE_FACTS = {"cpu": "CPU", "memory_bytes": "memory", "cpu_governor": "CPU governor"}


class PlanLine(NamedTuple):
    mark: str  # "-" on the baseline alone, "+" on the variant alone, else a space.
    text: str


class PlanChange(NamedTuple):
    results: list[Result]  # All the results that have these two plans.
    lines: list[PlanLine]


def counter_rows(run: Run) -> list[tuple[Result, list[list[str]]]]:
    """Return each result whose counters changed, with a row for each of those counters."""
    changed = [(each, list(changed_counters(each))) for each in _steps(run)]
    return [(result, rows) for result, rows in changed if rows]


def all_counters(result: Result, names: dict[str, str]) -> Table:
    old, new = (side.load | side.counters for side in (result.on_baseline, result.on_variant))
    rows = []
    for kind, (name, show) in (LOAD | COUNTERS | LOAD_COUNTERS).items():
        for key in sorted(key for key in old | new if key.partition(".")[0] == kind):
            if old.get(key) or new.get(key):
                part = key.partition(".")[2]  # This names a resource manager, or is empty for a total.
                cells = [show(side.get(key, 0)) if part or key in side else "-" for side in (old, new)]
                rows.append([counter_name(result, key, f"{name}: {part}" if part else name), *cells])
    columns = ["counter", names[result.baseline], names[result.variant]]
    return Table(columns, rows, columns[1:], result.full_label)


def plan_changes(run: Run) -> list[PlanChange]:
    changes: dict[tuple[str, str], PlanChange] = {}
    for result in _steps(run):
        old, new = plans = result.on_baseline.plan, result.on_variant.plan
        if old != new:
            changes.setdefault(plans, PlanChange([], list(_difference(old, new)))).results.append(result)
    return list(changes.values())


def _steps(run: Run) -> list[Result]:
    """Return the results, keeping for each patch of a series only its comparison with the one before."""
    previous = {step.variant: step.previous for step in run.series}
    results = once_for_all_measures(run.results)
    return [each for each in results if previous.get(each.variant, each.baseline) == each.baseline]


def _difference(old: str, new: str) -> Iterator[PlanLine]:
    before, after = _outline(old), _outline(new)
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(a=before, b=after).get_opcodes():
        yield from (PlanLine(" " if kind == "equal" else "-", line) for line in before[start:end])
        yield from (PlanLine("+", line) for line in after[new_start:new_end] if kind != "equal")


def _outline(plan: str) -> list[str]:
    """Return a line for each node of `Sort(Hash Join(Seq Scan on a, Hash(...)))`, indented by its depth."""
    lines, depth = [], 0
    for piece in re.split(r"([()]|[,;] )", plan):
        depth += (piece == "(") - (piece == ")")
        if depth < 0:
            break
        if piece not in ("", "(", ")", ", ", "; "):
            lines.append("  " * depth + piece)
    return [plan] if depth else lines  # The brackets are unbalanced if a table's name has one.


def builds(run: Run, names: dict[str, str]) -> tuple[Table, Table]:
    """Return a table of what differs between the builds, and one of what they share."""
    facts = {name: [_text(variant.get(name, "")) for variant in run.variants] for name in _BUILD_FACTS}
    differing = [[name, *cells] for name, cells in facts.items() if len(set(cells)) > 1]
    shared = [[name, cells[0]] for name, cells in facts.items() if len(set(cells)) == 1 and cells[0]]
    columns = ["", *(names[variant["label"]] for variant in run.variants)]
    return Table(columns, differing, title="How the variants differ"), Table(["", ""], shared)


def settings(run: Run, names: dict[str, str], *, differing: bool) -> Table:
    """Return a table of settings. A cell lists several values if they differ between workloads."""
    values: dict[str, dict[str, dict[str, None]]] = {}
    changed = set()
    for result in run.results:
        old, new = result.on_baseline.settings, result.on_variant.settings
        changed |= {name for name in old | new if old.get(name) != new.get(name)}
        for label, side in ((result.baseline, old), (result.variant, new)):
            for name, value in side.items():
                values.setdefault(name, {}).setdefault(label, {})[value] = None
    rows = [
        [name, *(", ".join(sides.get(label, "-")) for label in names)]
        for name, sides in sorted(values.items())
        if (name in changed) == differing
    ]
    return Table(["setting", *names.values()], rows, (), "Settings that differ" if differing else "")


def machines(run: Run) -> Table:
    """Return a table of the hosts that ran the rounds, or else of this machine."""
    hosts = {host.name: {"rounds": host.rounds} | host.environment for host in run.hosts} or {
        "": run.environment
    }
    rows = [
        [_MACHINE_FACTS.get(key, key.replace("_", " ")), *cells]
        for key in dict.fromkeys(key for facts in hosts.values() for key in facts)
        if any(cells := [_fact(key, facts.get(key, "")) for facts in hosts.values()])
    ]
    return Table(["", *hosts], rows, (), "Hosts" if run.hosts else "Machine")


def _fact(key: str, value: Any) -> str:
    return format_size(value) if value and key.endswith("_bytes") else _text(value)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
