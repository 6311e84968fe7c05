"""Lay out a table in the 72 columns of a mail, which a client would otherwise fold in the middle of its rows.

Nothing is cut. A table that is too wide puts its first columns on a line above each row, or its last ones
beneath, or wraps the last, whichever is the shortest. If the figures alone are too wide, each gets a
line of its own.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from pagelab.report.tables.table import MAIL_WIDTH, Table, printable

_GAP = "  "
_NARROWEST_WRAPPED_COLUMN = 10
_COST_OF_A_WRAPPED_CELL = 3  # In lines. A verdict is better read, and searched for, in one piece.


class _Layout(NamedTuple):
    lines: list[str]
    cost: int


def to_mail(table: Table) -> str:
    notes = "\n".join(paragraph(note, "    " * note.startswith("[")) for note in table.footnotes)
    return "\n\n".join(filter(None, [paragraph(table.title), "\n".join(_grid(table)), notes])) + "\n"


def paragraph(text: str, indent: str = "", first_indent: str = "") -> str:
    """Wrap each line of a text. All lines but the first get `indent`."""
    first, *rest = printable(text, "\n").split("\n")
    lines = [wrapped(first, first_indent, indent), *(wrapped(line, indent, indent) for line in rest)]
    return "\n".join(itertools.chain(*lines))


def wrapped(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    """Break at spaces. A word that is longer than a line breaks after a comma or a slash if it can."""
    lines, line, is_empty = [], first_indent, True
    for space, word in re.findall(r"( *)([^ ]+)", text):
        room = MAIL_WIDTH - len(indent)
        parts = [word] if cell_len(word) <= room else re.findall(r"[^,/]*[,/]|[^,/]+", word)
        for piece in (piece for part in parts for piece in chop_cells(part, room)):
            if cell_len(line + space + piece) > MAIL_WIDTH:
                lines += [line.rstrip()] * bool(line.strip())
                line, space = indent, ""
            line, space, is_empty = line + space + piece, "", False
    return [*lines, line.rstrip() if is_empty else line]


def _grid(table: Table) -> list[str]:
    rows = table.plain_rows()
    is_figure = [name in table.right_aligned for name in table.columns]
    # Only the text columns before the first figure and after the last can be moved.
    leading = is_figure.index(True) if any(is_figure) else len(is_figure) - 1
    trailing = is_figure[::-1].index(True) if any(is_figure) else len(is_figure) - 1
    layouts = (
        _layout(rows, is_figure, above, len(is_figure) - beneath)
        for beneath in range(trailing + 1)
        for above in range(leading + 1)
        if above + beneath < len(is_figure)
    )
    best = min(filter(None, layouts), key=lambda layout: layout.cost, default=None)
    return best.lines if best else list(_stacked(rows))


def _layout(rows: list[list[str]], is_figure: list[bool], start: int, end: int) -> _Layout | None:
    """Align the columns from `start` to `end`, with the others above and beneath, or return None."""
    indent = _GAP * bool(start)
    widths = [max(cell_len(row[column]) for row in rows) for column in range(start, end)]
    last_indent = " " * (len(indent) + sum(widths[:-1]) + len(_GAP) * (len(widths) - 1))
    room = MAIL_WIDTH - len(last_indent)
    if widths[-1] > room:
        longest_word = max(cell_len(word) for row in rows for word in row[end - 1].split(" "))
        if is_figure[end - 1] or room < max(longest_word, _NARROWEST_WRAPPED_COLUMN):
            return None
        widths[-1] = room

    def aligned(cells: Sequence[str]) -> list[str]:
        padded = []
        for cell, width, is_right in zip(cells, widths, is_figure[start:end], strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if is_right else cell + padding)
        if cell_len(cells[-1]) <= widths[-1]:
            return [(indent + _GAP.join(padded)).rstrip()]
        return wrapped(cells[-1], indent + "".join(cell + _GAP for cell in padded[:-1]), last_indent)

    lines, previous = [], ""
    is_list = start > 0 and end == len(is_figure) and len(widths) == 1 and not any(is_figure)
    for number, row in enumerate(rows):
        if number == 0 and is_list:  # Headings over one column of text would read like a first entry.
            continue
        above, beneath = ", ".join(filter(None, row[:start])), _GAP.join(filter(None, row[end:]))
        if above and above != previous:
            lines += wrapped(above, "", 2 * _GAP)
        previous = above if number else ""
        lines += aligned(row[start:end])
        if beneath:
            lines += wrapped(beneath, indent + 2 * _GAP, indent + 3 * _GAP)
        if number == 0:
            lines += aligned(["-" * width for width in widths])
    wrapped_cells = sum(cell_len(row[end - 1]) > widths[-1] for row in rows)
    return _Layout(lines, len(lines) + _COST_OF_A_WRAPPED_CELL * wrapped_cells)


def _stacked(rows: list[list[str]]) -> Iterator[str]:
    for row in rows[1:]:
        cells = [f"{name}: {cell}" if name else cell for name, cell in zip(rows[0], row, strict=True) if cell]
        for position, cell in enumerate(cells):
            yield from wrapped(cell, _GAP * bool(position), 2 * _GAP)
