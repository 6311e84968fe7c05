"""Render a table for a terminal, in colour and fitted to its width."""

import rich.box
import rich.console
import rich.table
from rich.text import Text

from pagelab.report.tables.table import Styled, Table, printable


def to_terminal(table: Table) -> rich.console.RenderableType:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in table.columns:
        justify: rich.console.JustifyMethod = "right" if name in table.right_aligned else "left"
        grid.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in table.rows:
        cells = (Styled(cell, "") if isinstance(cell, str) else cell for cell in row)
        grid.add_row(*(Text(printable(text), style) for text, style in cells))
    title = [Text(printable(table.title, "\n"), "bold"), Text()] if table.title else []
    notes = [Text(printable(note, "\n")) for note in table.footnotes]
    return rich.console.Group(*title, grid, *([Text(), *notes] if notes else []))
