"""Generates the dead pages of a described table: full pages of equal rows, a share of them dead."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Literal

import numpy as np

from pagelab.forecast.limits import ceil_div
from pagelab.forecast.vacuum.dead_stores import DeadPages

Spread = Literal["even", "clustered"]

FINEST_SHARE = 10**9  # The largest denominator that keeps the arithmetic within 64 bits.
_BATCH_PAGES = 1 << 16


def spread_dead_rows(rows: int, rows_per_page: int, share: Fraction, spread: Spread) -> Iterator[DeadPages]:
    """Spread dead rows evenly, as in "every fifth row", or clustered, as when the oldest are deleted."""
    if spread == "clustered":
        rows, share = int(rows * share), Fraction(1)
    if share * rows_per_page <= 1:
        return _row_by_row(rows, rows_per_page, share)
    return _page_by_page(rows, rows_per_page, share)


def _row_by_row(rows: int, rows_per_page: int, share: Fraction) -> Iterator[DeadPages]:
    """Handle at most one dead row per page. The k-th is row k / share, rounded up and counted from one."""
    dead_rows = int(rows * share)
    for done in range(0, dead_rows, _BATCH_PAGES):
        rows_before, carry = divmod(done * share.denominator, share.numerator)
        steps = np.arange(1, min(_BATCH_PAGES, dead_rows - done) + 1, dtype=np.int64)
        row_index = rows_before + (carry + steps * share.denominator - 1) // share.numerator
        blocks, position = np.divmod(row_index, rows_per_page)
        yield DeadPages(blocks, np.ones_like(blocks), position + 1)


def _page_by_page(rows: int, rows_per_page: int, share: Fraction) -> Iterator[DeadPages]:
    """Handle dead rows on every full page. Of the first n rows, n * share are dead, rounded down."""
    pages = ceil_div(rows, rows_per_page)
    for first in range(0, pages, _BATCH_PAGES):
        blocks = np.arange(first, min(first + _BATCH_PAGES, pages), dtype=np.int64)
        rows_before = first * rows_per_page
        carry = rows_before * share.numerator % share.denominator
        edges = np.minimum(np.arange(len(blocks) + 1, dtype=np.int64) * rows_per_page, rows - rows_before)
        dead_before = (carry + edges * share.numerator) // share.denominator
        last_dead = -((carry - dead_before[1:] * share.denominator) // share.numerator)
        counts = np.diff(dead_before)
        kept = len(blocks) - int(counts[-1] == 0)  # The last page may be too short to have one.
        yield DeadPages(blocks[:kept], counts[:kept], (last_dead - edges[:-1])[:kept])
