"""Digests of what a workload returns and writes, to check that every side does the same work.

A digest ignores the order of rows. There is one for whole rows and one for each column, so that a column
which changes on every run, such as now(), does not excuse the others. Digests use Python's own hash, so they
can be compared only within one process, and are never stored.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Significant digits, by type OID. A sum of floats depends on the order of its terms.
FLOAT_DIGITS = {700: 4, 701: 9}

_CELLS_SHOWN, _BYTES_SHOWN = 4, 24


class Column(NamedTuple):
    name: str
    type_oid: int = 0


@dataclass
class Answer:
    """What one table holds, or what one statement returned each time that it ran."""

    is_table: bool = False
    row_count: int = 0
    tags: list[str] = field(default_factory=list)  # The server's word for each run, such as "UPDATE 3".
    rows: int = 0
    columns: Counter[tuple[int, str]] = field(default_factory=Counter)  # By position and name.
    first_row: str = ""

    def add_row(self, columns: Sequence[Column], cells: Sequence[bytes | None]) -> None:
        run = len(self.tags)
        values = tuple(map(_comparable, columns, cells))
        self.rows += hash((run, values))
        for position, (column, value) in enumerate(zip(columns, values, strict=True)):
            self.columns[position, column.name] += hash((run, value))
        if not self.row_count:
            shown = (b"NULL" if value is None else value[:_BYTES_SHOWN] for value in values[:_CELLS_SHOWN])
            self.first_row = f"({b', '.join(shown).decode(errors='replace')})"
        self.row_count += 1

    def add_copied_line(self, line: bytes) -> None:
        cells = line.removesuffix(b"\n").split(b"\t")
        self.add_row([Column(str(number)) for number in range(1, len(cells) + 1)], cells)

    def end_statement(self, tag: bytes) -> None:
        self.tags.append(tag.decode(errors="replace"))


Answers = dict[str, Answer]  # By the name of the statement or table.


class Comparison(NamedTuple):
    difference: str  # The first one, in words. It is empty if there is none.
    varying: list[str]  # What could not be compared, because it varies between runs of the baseline.


def compare_answers(baseline_runs: Sequence[Answers], variant: Answers) -> Comparison:
    varying = []
    for name in dict.fromkeys(name for answers in (*baseline_runs, variant) for name in answers):
        ours, theirs = [answers.get(name, Answer()) for answers in baseline_runs], variant.get(name, Answer())
        if any((each.row_count, each.tags) != (ours[0].row_count, ours[0].tags) for each in ours):
            varying.append(name)
            continue
        columns = list(_varying_columns(ours))
        varying += [f'column "{column}" of {name}' for _, column in columns]
        if words := _difference(ours, theirs, columns):
            return Comparison(f"{name} {words}", varying)
    return Comparison("", varying)


def _varying_columns(runs: Sequence[Answer]) -> Iterator[tuple[int, str]]:
    return (key for key in runs[0].columns if len({each.columns[key] for each in runs}) > 1)


def _difference(ours: Sequence[Answer], theirs: Answer, varying: list[tuple[int, str]]) -> str:
    first = ours[0]
    if first.tags != theirs.tags:
        tags = [(new, old) for new, old in zip(theirs.tags, first.tags, strict=False) if new != old]
        runs = f"runs {len(theirs.tags)} times against {len(first.tags)}"
        return "gives {} against {}".format(*tags[0]) if tags else runs
    if first.row_count != theirs.row_count:
        return f"has {theirs.row_count:,} rows against {first.row_count:,}"
    differing = [
        key for key in first.columns if first.columns[key] != theirs.columns[key] and key not in varying
    ]
    has_other_rows = first.rows != theirs.rows and len({each.rows for each in ours}) == 1
    if not (differing or has_other_rows):
        return ""
    if first.row_count == 1 and first.first_row != theirs.first_row:
        return f"gives {theirs.first_row} against {first.first_row}"
    return f'has other values in column "{differing[0][1]}"' if differing else "has other rows"


def _comparable(column: Column, value: bytes | None) -> bytes | None:
    if value and (digits := FLOAT_DIGITS.get(column.type_oid)):
        return f"{float(value):.{digits}g}".encode()
    return value
