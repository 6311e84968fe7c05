"""Digests of what a workload returns and writes, to check that every side does the same work.

A digest ignores the order of rows. There is one for whole rows and one for each column, so that a column
which changes on every run, such as now(), does not excuse the others. Digests use Python's own hash, so they
can be compared only within one process, and are never stored.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Significant digits, by type OID. A sum of floats depends on the order of its terms.
FLOAT_DIGITS = {700: 4, 701: 9}

ROWS_DIFFER = "its rows differ from the baseline's"  # The cause of a failed comparison starts with this.

_CELLS_SHOWN, _BYTES_SHOWN = 4, 24
_SPREADS_ALLOWED = 2  # How far a count that varies may lie outside the range of the baseline's runs.


class Column(NamedTuple):
    name: str
    type_oid: int = 0


@dataclass
class Answer:
    """What one table holds, or what one statement returned each time that it ran."""

    is_table: bool = False
    row_count: int = 0
    tags: list[str] = field(default_factory=list)  # The command tag of each run, such as "UPDATE 3".
    rows: int = 0  # The digest of whole rows.
    columns: Counter[tuple[int, str]] = field(default_factory=Counter)  # Digests, by position and name.
    first_row: str = ""
    # These can be compared even where the values vary. Each key says what is counted.
    counts: Counter[str] = field(default_factory=Counter)

    def add_row(self, columns: Sequence[Column], cells: Sequence[bytes | None]) -> None:
        run = len(self.tags)
        values = tuple(map(_comparable, columns, cells))
        self.rows += hash((run, values))
        for position, (column, value) in enumerate(zip(columns, values, strict=True)):
            self.columns[position, column.name] += hash((run, value))
            if value is None:
                self.counts[f'nulls in column "{column.name}"'] += 1
        if not self.row_count:
            shown = (b"NULL" if value is None else value[:_BYTES_SHOWN] for value in values[:_CELLS_SHOWN])
            self.first_row = f"({b', '.join(shown).decode(errors='replace')})"
        self.row_count += 1

    def add_copied_line(self, line: bytes) -> None:
        cells = [None if cell == b"\\N" else cell for cell in line.removesuffix(b"\n").split(b"\t")]
        self.add_row([Column(str(number)) for number in range(1, len(cells) + 1)], cells)

    def end_statement(self, tag: bytes) -> None:
        self.tags.append(tag.decode(errors="replace"))
        self.counts["runs"] += 1
        if (rows := tag.rpartition(b" ")[2]).isdigit():
            self.counts["rows"] += int(rows)


Answers = dict[str, Answer]  # By the name of the statement or table.


class Comparison(NamedTuple):
    difference: str  # A description of the first difference, or empty if there is none.
    varying: list[str]  # What could not be compared, because it varies between runs of the baseline.
    may_be_chance: bool = False  # True if only a count differs, which another run may not confirm.


def compare_answers(baseline_runs: Sequence[Answers], variant: Answers) -> Comparison:
    varying = []
    for name in dict.fromkeys(name for answers in (*baseline_runs, variant) for name in answers):
        runs, other = [answers.get(name, Answer()) for answers in baseline_runs], variant.get(name, Answer())
        if any((each.row_count, each.tags) != (runs[0].row_count, runs[0].tags) for each in runs):
            varying.append(name)
        else:
            columns = list(_varying_columns(runs))
            varying += [f'column "{column}" of {name}' for _, column in columns]
            if words := _difference(runs, other, columns):
                return Comparison(f"{name} {words}", varying)
        if words := _difference_in_counts(runs, other):
            return Comparison(f"{name} {words}", varying, may_be_chance=True)
    return Comparison("", varying)


def _difference_in_counts(runs: Sequence[Answer], other: Answer) -> str:
    """A count must equal the baseline's if that is steady, and otherwise be near the range of its runs."""
    for counted in dict.fromkeys(counted for each in (*runs, other) for counted in each.counts):
        counts = [each.counts[counted] for each in runs]
        low, high = min(counts), max(counts)
        # A few runs can lie close together by chance. The square root is the usual spread of a random count.
        allowed = _SPREADS_ALLOWED * max(high - low, math.sqrt(abs(high))) if low < high else 0
        if not low - allowed <= other.counts[counted] <= high + allowed:
            expected = f"{low:,} to {high:,}" if low < high else f"{low:,}"
            return f"has {other.counts[counted]:,} {counted} instead of {expected}"
    return ""


def _varying_columns(runs: Sequence[Answer]) -> Iterator[tuple[int, str]]:
    return (key for key in runs[0].columns if len({each.columns[key] for each in runs}) > 1)


def _difference(runs: Sequence[Answer], other: Answer, varying: list[tuple[int, str]]) -> str:
    first = runs[0]
    if first.tags != other.tags:
        tags = [(new, old) for new, old in zip(other.tags, first.tags, strict=False) if new != old]
        counts = f"runs {len(other.tags)} times instead of {len(first.tags)}"
        return "gives {} instead of {}".format(*tags[0]) if tags else counts
    if first.row_count != other.row_count:
        return f"has {other.row_count:,} rows instead of {first.row_count:,}"
    differing = [
        key for key in first.columns if first.columns[key] != other.columns[key] and key not in varying
    ]
    has_other_rows = first.rows != other.rows and len({each.rows for each in runs}) == 1
    if not (differing or has_other_rows):
        return ""
    if first.row_count == 1 and first.first_row != other.first_row:
        return f"gives {other.first_row} instead of {first.first_row}"
    return f'has other values in column "{differing[0][1]}"' if differing else "has other rows"


def _comparable(column: Column, value: bytes | None) -> bytes | None:
    if value and (digits := FLOAT_DIGITS.get(column.type_oid)):
        return f"{float(value):.{digits}g}".encode()
    return value
