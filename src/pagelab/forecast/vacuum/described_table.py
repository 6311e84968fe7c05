"""Forecasts a VACUUM from a description of the table, without a cluster."""

from fractions import Fraction
from typing import get_args

from pagelab.base.units import short_size
from pagelab.errors import Refused
from pagelab.forecast.columns import row_width
from pagelab.forecast.limits import align, ceil_div, check_block_size
from pagelab.forecast.vacuum.forecast import (
    DEFAULT_MAINTENANCE_WORK_MEM_KB,
    Choice,
    VacuumForecast,
    VacuumModel,
    check_choice,
)
from pagelab.forecast.vacuum.spread import FINEST_SHARE, Spread, spread_dead_rows
from pagelab.geometry import DEFAULT_BLOCK_SIZE, LINE_POINTER_BYTES, PAGE_HEADER_BYTES, Geometry
from pagelab.pgdata.majors import NEWEST_MAJOR
from pagelab.progress import Progress, Step, report_progress, reporting_to
from pagelab.storage import announce_compilation

_MAX_BLOCKS = (1 << 32) - 1
_TRANSACTION_FIELDS_BYTES = 8  # A heap tuple is this much longer than a minimal tuple.


def forecast_vacuum_of_rows(
    rows: int,
    dead_share: float | Fraction,
    *,
    rows_per_page: int | None = None,
    tuple_bytes: int | None = None,
    columns: str | None = None,
    spread: Spread = "even",
    maintenance_work_mem_kb: int = DEFAULT_MAINTENANCE_WORK_MEM_KB,
    major: int = NEWEST_MAJOR,
    block_size: int = DEFAULT_BLOCK_SIZE,
    index_cleanup: Choice = "auto",
    parallel: Choice = "auto",
    progress: Progress | None = None,
) -> VacuumForecast:
    """Predict a VACUUM of `rows` rows, the dead included. If no width is given, a row is one int."""
    with reporting_to(progress):
        check_block_size(block_size)
        geometry = Geometry.of(block_size)
        check_choice("index_cleanup", index_cleanup)
        check_choice("parallel", parallel)
        model = VacuumModel(
            geometry, major, maintenance_work_mem_kb, index_cleanup, parallel=parallel == "on"
        )
        if spread not in get_args(Spread):
            raise Refused(f'there is no spread "{spread}"', hint=f"Choose {' or '.join(get_args(Spread))}.")
        if not 0 <= dead_share <= 1:
            raise Refused(
                f"a share of {float(dead_share):g} is not between 0 and 1", hint="Write it like 0.2 or 20%."
            )
        rows_per_page, warnings = _density(geometry, rows_per_page, tuple_bytes, columns)
        most_rows = _MAX_BLOCKS * rows_per_page
        if not 0 <= rows <= most_rows:
            raise Refused(
                f"a table cannot have {rows:,} rows",
                detail=f"At {rows_per_page} rows per page it holds from 0 to {most_rows:,}.",
            )
        blocks = ceil_div(rows, rows_per_page)
        share = Fraction(dead_share).limit_denominator(FINEST_SHARE)
        with announce_compilation():
            for pages in spread_dead_rows(rows, rows_per_page, share, spread):
                model.add(pages)
                report_progress(Step("Simulating VACUUM", int(pages.blocks.max(initial=0)), blocks))
        return model.forecast(blocks, warnings)


def _density(
    geometry: Geometry, rows_per_page: int | None, tuple_bytes: int | None, columns: str | None
) -> tuple[int, tuple[str, ...]]:
    """Return the number of rows on a page, and a warning if that number is an assumption."""
    has_width = tuple_bytes is not None or columns is not None
    if has_width and rows_per_page is not None:
        raise Refused(
            "the width of a row is given twice", hint="Give the width or --rows-per-page, not both."
        )
    if has_width:
        return _rows_that_fit(geometry, row_width(tuple_bytes, columns)[0]), ()
    if rows_per_page is None:
        assumed = _rows_that_fit(geometry, row_width(None, "int")[0])
        return assumed, (
            f"Rows are taken to be one int, {assumed} per page. Wider rows need a larger radix tree: "
            "give --rows-per-page, --columns or --tuple-bytes.",
        )
    if not 1 <= rows_per_page <= geometry.max_rows_per_page:
        raise Refused(
            f"a page of {short_size(geometry.block_size)} cannot have {rows_per_page} rows",
            hint=f"Choose from 1 to {geometry.max_rows_per_page}.",
        )
    return rows_per_page, ()


def _rows_that_fit(geometry: Geometry, tuple_bytes: int) -> int:
    row_bytes = align(tuple_bytes + _TRANSACTION_FIELDS_BYTES)
    rows = (geometry.block_size - PAGE_HEADER_BYTES) // (row_bytes + LINE_POINTER_BYTES)
    if not rows:
        raise Refused(
            f"a row of {row_bytes:,} bytes does not fit a page of {short_size(geometry.block_size)}",
            hint="Count a value that is stored out of line as 18 bytes: bytea(17).",
        )
    return rows
