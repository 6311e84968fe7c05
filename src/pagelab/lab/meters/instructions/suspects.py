"""Store the instructions of each function, and find the functions whose counts differ between two sides."""

import operator
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pagelab.lab.meters.instructions.counter import Counted, Counts
from pagelab.lab.meters.profiling.recorded import Recorded, RecordedSide

_SUSPECTS_EACH_WAY = 10


@dataclass(frozen=True)
class CountedSuspect:
    """A function whose count changed. Counts are its own, per operation or pgbench transaction."""

    function: str
    module: str
    baseline_count: float
    variant_count: float
    change_count: float
    noise_count: float  # How far the changes of the passes lie apart.


def recorded_counts(labels: Mapping[int, str], passes: Sequence[Sequence[Sequence[Counted]]]) -> Recorded:
    """Store counts as a profile. Each pass has every variant's operations, and `labels` chooses some."""
    sides = {}
    for position, label in labels.items():
        totals: list[Counts] = [Counter() for _ in passes]
        for total, each in zip(totals, passes, strict=True):
            for operation in each[position]:
                total.update(operation.by_function)
        modules = {function.name: function.module for total in totals for function in total}
        by_name = {name: [0] * len(passes) for name in modules}
        for number, total in enumerate(totals):
            for function, count in total.items():
                by_name[function.name][number] += count
        operations = [sum(operation.work for operation in each[position]) for each in passes]
        sides[str(position)] = RecordedSide(
            label=label,
            operations=operations,
            samples=by_name,
            modules=modules,
            stacks={},
            listings={},
            warnings=[],
        )
    return Recorded(per="operation", sample_seconds=0, stack_seconds=0, sides=sides, warnings=[])


def counted_suspects(recorded: Recorded, baseline: int, variant: int) -> tuple[CountedSuspect, ...]:
    """Return the functions that grew most and those that shrank most, with the largest growth first."""
    old, new = recorded["sides"][str(baseline)], recorded["sides"][str(variant)]
    suspects = []
    for function, module in sorted((old["modules"] | new["modules"]).items()):
        before, after = _by_pass(old, function), _by_pass(new, function)
        changes = list(map(operator.sub, after, before))
        was, now, change = map(statistics.fmean, (before, after, changes))
        suspects.append(CountedSuspect(function, module, was, now, change, max(changes) - min(changes)))
    suspects.sort(key=lambda suspect: -suspect.change_count)
    grown = [suspect for suspect in suspects[:_SUSPECTS_EACH_WAY] if suspect.change_count > 0]
    return (*grown, *(suspect for suspect in suspects[-_SUSPECTS_EACH_WAY:] if suspect.change_count < 0))


def _by_pass(side: RecordedSide, function: str) -> Sequence[float]:
    counts = side["samples"].get(function, [0] * len(side["operations"]))
    return [count / operations for count, operations in zip(counts, side["operations"], strict=True)]
