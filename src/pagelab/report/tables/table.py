"""A table, and its forms as text. Each form escapes the cells, so that they are never taken for markup."""

import csv
import dataclasses
import io
import json
import math
import os
import re
import textwrap
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rich.cells import cell_len

MAIL_WIDTH = 72


class Styled(NamedTuple):
    """A cell that a terminal may colour."""

    text: str
    style: str


@dataclasses.dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Styled]]
    right_aligned: Collection[str] = ()
    title: str = ""
    footnotes: Sequence[str] = ()

    def plain_rows(self) -> list[list[str]]:
        return [[printable(cell_text(cell)) for cell in row] for row in [self.columns, *self.rows]]


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, so that a name can neither break a row nor send commands to a terminal."""
    unsafe = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def to_text(table: Table) -> str:
    """Align a table with spaces and no decoration, for pipes and mailing lists."""
    rows = table.plain_rows()
    widths = [max(cell_len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])

    def padded(cell: str, name: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if name in table.right_aligned else cell + padding

    grid = "\n".join("  ".join(map(padded, row, table.columns, widths)).rstrip() for row in rows)
    notes = "\n".join(_wrapped(note) for note in table.footnotes)
    return "\n\n".join(part for part in (_wrapped(table.title), grid, notes) if part) + "\n"


def to_markdown(table: Table) -> str:
    rows = [[_markdown_text(cell) for cell in row] for row in table.plain_rows()]
    rows.insert(1, ["---:" if name in table.right_aligned else "---" for name in table.columns])
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    title, *notes = (
        "  \n".join(_markdown_line(line.strip()) for line in printable(text, "\n").splitlines())
        for text in (table.title, *table.footnotes)
    )
    return "\n\n".join(part for part in (title, grid, *notes) if part) + "\n"


def to_csv(table: Table) -> str:
    output = io.StringIO()
    rows = ([_spreadsheet_text(cell) for cell in row] for row in table.plain_rows())
    csv.writer(output, lineterminator="\n").writerows(rows)
    return output.getvalue()


def to_json(value: object) -> str:
    """Write dataclasses and named tuples as objects, and paths as strings. Omit fields with repr=False."""
    return json.dumps(_jsonable(value), indent=2, allow_nan=False) + "\n"


def _jsonable(value: object) -> object:
    if dataclasses.is_dataclass(value):
        shown = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: _jsonable(getattr(value, name)) for name in shown}
    if hasattr(value, "_asdict"):
        return _jsonable(value._asdict())
    if isinstance(value, float) and math.isinf(value):  # JSON has no infinity.
        return None
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def cell_text(cell: str | Styled) -> str:
    return cell if isinstance(cell, str) else cell.text


def _wrapped(text: str) -> str:
    indent = "    " if text.startswith("[") else ""  # A numbered footnote gets a hanging indent.
    wrapper = textwrap.TextWrapper(
        MAIL_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    first, *rest = printable(text, "\n").split("\n")
    return "\n".join([wrapper.fill(first), *(wrapper.fill(indent + line) for line in rest)])


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", text)


def _markdown_line(line: str) -> str:
    """Also escape what is special at the start of a line: lists, rules and the underline of a heading."""
    return re.sub(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=:]))", r"\1\\", _markdown_text(line))


def _spreadsheet_text(cell: str) -> str:
    """Put a quote before text that a spreadsheet would run as a formula."""
    is_number = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell
