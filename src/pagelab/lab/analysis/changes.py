"""Find the counters that changed. Each change is exact or has a confidence interval."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from pagelab.lab.analysis.result_types import Change
from pagelab.lab.analysis.statistics import estimate

Figures = Mapping[str, float]

LEAST_CHANGE_PERCENT = 3
_EXACT_WITHIN = 0.005  # Changes are shown in whole percent.
_LEAST_BYTES = 8  # A load that only reads has a few bytes of background work for each transaction.
_SIZES = ("table_bytes", "index_bytes", "toast_bytes")
_WHOLES = {"wal_image_bytes": ("wal_bytes",), **dict.fromkeys(_SIZES, _SIZES)}


def notable_counters(old: Figures, new: Figures) -> list[str]:
    """Return the counters that differ, unless by a tiny part of a whole, such as an empty TOAST index."""
    return [
        name
        for name in old
        if name in new
        and "." not in name  # A dotted name is one resource manager's part of a counter.
        and (not name.endswith("_bytes") or abs(new[name] - old[name]) >= _LEAST_BYTES)
        and abs(new[name] - old[name])
        > LEAST_CHANGE_PERCENT / 100 * sum(old.get(part, 0) for part in _WHOLES.get(name, [name]))
    ]


def is_repeated(name: str, counts: Sequence[Figures]) -> bool:
    """Return whether every count of one side gave the same figure."""
    values = [each.get(name, 0) for each in counts]
    return max(values) - min(values) <= _EXACT_WITHIN * max(values)


def counter_changes(old: Sequence[Figures], new: Sequence[Figures], comparisons: int) -> Iterator[Change]:
    """Yield the changes between the sides' repeated counts. Some vary with timing, as in group commit."""
    names = notable_counters(mean_counters(old), mean_counters(new))
    for name in names:
        before, after = ([each.get(name, 0) for each in side] for side in (old, new))
        if is_repeated(name, old) and is_repeated(name, new):
            yield Change(name, 100 * (sum(after) / sum(before) - 1) if sum(before) else None)
        elif all(before + after):
            yield from _certain_change(name, before, after, comparisons * len(names))


def mean_counters(counts: Sequence[Figures]) -> dict[str, float]:
    names = dict.fromkeys(name for each in counts for name in each)
    return {name: statistics.mean(each.get(name, 0) for each in counts) for name in names}


def _certain_change(
    name: str, old: Sequence[float], new: Sequence[float], comparisons: float
) -> Iterator[Change]:
    """Yield the change between paired measurements, if its interval excludes zero."""
    ratios = [math.log(after / before) for before, after in zip(old, new, strict=True)]
    found = estimate(ratios, comparisons, LEAST_CHANGE_PERCENT, keep_outliers=True)
    if found.verdict in ("slower", "faster"):
        yield Change(name, found.change, found.low, found.high)
