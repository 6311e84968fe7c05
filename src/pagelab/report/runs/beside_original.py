"""The results of a repeated bundle, each beside the one that its author had."""

import math
from collections.abc import Iterator

from pagelab.base.units import format_seconds
from pagelab.build import short_hash
from pagelab.lab import OriginalResult, Result, Run, side_labels, with_measure
from pagelab.report.runs.wording import STYLES, change_and_interval, interval_text, signed
from pagelab.report.tables.table import Styled, Table

_Key = tuple[str, str, int, int]


def original_tables(run: Run, names: dict[str, str]) -> list[Table]:
    if not (original := run.original):
        return []
    labels = side_labels(run)
    theirs = {(each.label, each.measure, each.baseline, each.variant): each for each in original.results}
    ours = {
        (each.full_label, each.measure, labels.index(each.baseline), labels.index(each.variant)): each
        for each in run.results
    }
    has_sides = len(labels) > 2

    def sides(key: _Key) -> str:
        baseline, variant = (labels[each] if 0 <= each < len(labels) else "?" for each in key[2:])
        return f"{names.get(variant, variant)} against {names.get(baseline, baseline)}"

    rows: list[list[str | Styled]] = []
    for key in theirs | ours:
        start = [with_measure(*key[:2]), *[sides(key)] * has_sides]
        rows.append([*start, "original", *_their_cells(theirs.get(key))])
        rows.append([*[""] * len(start), "here", *_our_cells(ours.get(key), theirs.get(key))])
    columns = ["workload", *["sides"] * has_sides, "run", "change", "interval", "verdict"]
    return [
        Table(columns, rows, ["change", "interval"], "Beside the original", list(_notes(run, ours, theirs)))
    ]


def _their_cells(result: OriginalResult | None) -> list[str]:
    if not result:
        return ["-", "-", "not measured"]
    decimals = 2 if result.measure == "instructions" else 1
    change, low, high = _figures(result)
    return [f"{signed(change, decimals)}%", interval_text(low, high, decimals), result.verdict]


def _our_cells(result: Result | None, theirs: OriginalResult | None) -> list[str | Styled]:
    if not result:
        return ["-", "-", "not measured"]
    mark = " *" if theirs and _disagree(result, theirs) else ""
    return [*change_and_interval(result), Styled(result.verdict + mark, STYLES[result.tone])]


def _figures(result: OriginalResult) -> list[float]:
    figures = (result.change_percent, result.low_percent, result.high_percent)
    return [math.inf if each is None else each for each in figures]


def _disagree(ours: Result, theirs: OriginalResult) -> bool:
    """Tell whether the intervals lie apart. Exact figures may still differ by their rounding."""
    _, low, high = _figures(theirs)
    return round(ours.low_percent, 2) > round(high, 2) or round(ours.high_percent, 2) < round(low, 2)


def _notes(run: Run, ours: dict[_Key, Result], theirs: dict[_Key, OriginalResult]) -> Iterator[str]:
    assert run.original
    original, both = run.original, ours.keys() & theirs.keys()
    if apart := sum(_disagree(ours[key], theirs[key]) for key in both):
        yield (
            f"* The two intervals do not overlap, in {apart} of {len(both)} results. An interval holds for "
            "its own machine, compiler and data."
        )
    elif both:
        yield "The two intervals overlap in every result."
    compilers = f", built with {' and '.join(original.compilers)}" if original.compilers else ""
    yield (
        f"The original measured for {format_seconds(original.seconds)} on {original.machine}{compilers}. "
        f"It started on {original.started[:10]}."
    )
    if original.failed:
        yield f"These failed in the original: {', '.join(original.failed)}."
    if run.commits:
        here = [f"{short_hash(each.commit)} ({each.subject})" for each in run.culprits]
        yield f"The original's culprits: {', '.join(original.culprits) or 'none'}."
        yield f"Those found here: {', '.join(here) or 'none'}. A commit that came as a patch has a new hash."
    if run.study.get("from_cluster") or run.study.get("setup", "").startswith("/"):
        yield "This run had other data than the original."
