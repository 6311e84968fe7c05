"""Add to a result what pgbench's transactions show, and under --steady what whole cycles do."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pagelab.lab.analysis.changes import LEAST_CHANGE_PERCENT
from pagelab.lab.analysis.result_types import Change, Measured, Result
from pagelab.lab.analysis.standbys import standby_figures
from pagelab.lab.analysis.statistics import Estimate, Total, estimate, ratios_of_totals
from pagelab.lab.analysis.transactions import PERCENTILES, RATE, Transactions
from pagelab.lab.load.record import LoadRecord

_LEAST_SHARE_OF_THE_RATE = 0.9
_FOR_EACH_TRANSACTION = ("wal_bytes", "written_bytes", "growth_bytes")
_IN_ALL = ("checkpoints", "autovacuums")
_SHORT_CYCLES = (
    "The budget left no time for spread checkpoints, so each was immediate and only seconds after the last. "
    "That writes more WAL than a production server does. Raise --budget, or set checkpoint_timeout."
)


def with_transactions(
    result: Result, old: Transactions, new: Transactions, comparisons: float, margin_percent: float
) -> Result:
    """Add pgbench's figures to a result. A side that fails more can be judged slower, but no better."""
    result = replace(
        result,
        on_baseline=replace(result.on_baseline, load=old.load, load_intervals=old.intervals),
        on_variant=replace(result.on_variant, load=new.load, load_intervals=new.intervals),
    )
    rate = ratios_of_totals(old.work_by_time, new.work_by_time).estimate(comparisons, margin_percent)
    result = replace(result, load_changes=(_as_change(RATE, rate),))
    if (old.failed or new.failed) and not result.replay:  # A replay lists its own errors.
        failures = (
            f'{old.failed:,} of {old.attempted:,} transactions failed on "{result.baseline}", and '
            f'{new.failed:,} of {new.attempted:,} on "{result.variant}", with serialization errors or '
            "deadlocks. The times are for each transaction that succeeded."
        )
        result = replace(result, warnings=(failures, *result.warnings))
    sides = ((result.variant, new, old, "slower"), (result.baseline, old, new, "faster"))
    for label, side, other, verdict_against_it in sides:
        if not side.saves_work_by_failing(other, margin_percent):
            continue
        needs_more_rounds = result.verdict == "unsure" and not side.surely_fails_more(other, margin_percent)
        if result.verdict == verdict_against_it or needs_more_rounds:
            return result  # The latencies are left out, since they are of different transactions.
        reason = (
            f'The verdict is unsure, because "{label}" failed more transactions and may have done less work.'
        )
        return replace(
            result,
            verdict="unsure",
            seconds_needed=None,
            fails_more=label,
            warnings=(*result.warnings, reason),
        )
    latencies = dict(_latency_changes(old, new, comparisons))
    return replace(
        result,
        changes=(*_certain(latencies), *result.changes),
        load_changes=(*result.load_changes, *(_as_change(*item) for item in latencies.items())),
    )


def with_records(
    result: Result, old: Sequence[LoadRecord], new: Sequence[LoadRecord], comparisons: float
) -> Result:
    """Add what a long-lived load has recorded. Whole cycles replace the first counts of WAL."""
    warnings = [warning for record in (*old, *new) for warning in record.warnings]
    warnings += [_SHORT_CYCLES] if old[0].checkpoint_kind == "immediate" else []
    result = replace(
        result,
        on_baseline=_with_reads(result.on_baseline, old),
        on_variant=_with_reads(result.on_variant, new),
        warnings=tuple(dict.fromkeys([*result.warnings, *warnings])),
    )
    if not result.is_steady:
        return result
    names = [name for name in _FOR_EACH_TRANSACTION if all(name in each.totals for each in (*old, *new))]
    found = {
        name: ratios_of_totals(_totals(old, name), _totals(new, name)).estimate(
            comparisons * len(names), LEAST_CHANGE_PERCENT
        )
        for name in names
    }
    shown = max(range(len(old)), key=lambda at: max(each[at].latency_microseconds[-1] for each in (old, new)))
    return replace(
        result,
        on_baseline=_over_cycles(result.on_baseline, old, names, shown),
        on_variant=_over_cycles(result.on_variant, new, names, shown),
        counted_over=sum(sum(record.latency_counts) for record in old),
        changes=(*(each for each in result.changes if not each.name.startswith("wal_")), *_certain(found)),
    )


def with_rate(result: Result, rate: float) -> Result:
    """Say what the figures mean at a fixed rate, and which side fell behind it."""
    notes = [f"Transactions arrived at {rate:,g} a second. The time is their mean latency, waiting included."]
    for label, side in ((result.baseline, result.on_baseline), (result.variant, result.on_variant)):
        attempted, failed = side.load["attempted_transactions"], side.load["failed_transactions"]
        # The arrivals are random, so a short run can have somewhat fewer.
        done, chance = side.load[RATE] * attempted / (attempted - failed), 3 / math.sqrt(attempted)
        if done * (1 + chance) < _LEAST_SHARE_OF_THE_RATE * rate:
            notes.append(
                f'"{label}" cannot keep up, and did {done:,.0f} a second. Its latency grows for as long as '
                "the load runs, so that figure reflects the length of a round. Lower the rate."
            )
    return replace(result, warnings=(*result.warnings, *notes))


def _with_reads(side: Measured, records: Sequence[LoadRecord]) -> Measured:
    read_bytes = sum(record.read_bytes for record in records) / len(records)
    return replace(
        side, counters=side.counters | {"read_bytes": read_bytes}, standby=standby_figures(records)
    )


def _over_cycles(side: Measured, records: Sequence[LoadRecord], names: list[str], shown: int) -> Measured:
    counters = {name: value for name, value in side.counters.items() if not name.startswith("wal_")}
    for name in names:
        amount, work = map(sum, zip(*_totals(records, name), strict=True))
        counters[name] = amount / work
    counters |= {name: round(sum(record.totals[name] for record in records)) for name in _IN_ALL}
    return replace(side, counters=counters, timeline=records[shown].timeline)


def _totals(records: Sequence[LoadRecord], name: str) -> list[Total]:
    """A database that has shrunk in a round counts as not having grown."""
    return [Total(max(record.totals[name], 0), sum(record.latency_counts)) for record in records]


def _latency_changes(
    old: Transactions, new: Transactions, comparisons: float
) -> Iterator[tuple[str, Estimate]]:
    """Yield the change of each percentile. The spread between the rounds gives the interval."""
    for name in PERCENTILES:
        if name in old.percentiles and name in new.percentiles:
            ratios = list(map(operator.sub, new.logarithms_by_round(name), old.logarithms_by_round(name)))
            yield (
                name,
                estimate(ratios, comparisons * len(PERCENTILES), LEAST_CHANGE_PERCENT, keep_outliers=True),
            )


def _certain(found: dict[str, Estimate]) -> Iterator[Change]:
    return (_as_change(name, each) for name, each in found.items() if each.verdict in ("slower", "faster"))


def _as_change(name: str, found: Estimate) -> Change:
    return (
        Change(name, None) if math.isinf(found.change) else Change(name, found.change, found.low, found.high)
    )
