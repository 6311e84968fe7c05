"""`pagelab forecast`."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Group, Parameter

import pagelab.forecast
from pagelab.base.units import KB, parse_block_size, parse_size
from pagelab.cli.show import JsonFlag, progress_display, show_json, show_table, show_tables
from pagelab.errors import Refused
from pagelab.forecast import Allocator, forecast_sort
from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.pgdata.majors import NEWEST_MAJOR
from pagelab.report import sort_tables, vacuum_table, wal_tables

app = App(
    name="forecast",
    help="Predict what a sort or a vacuum will do, or the WAL at another size.",
)

TupleBytes = Annotated[
    int | None, Parameter(help="Width of a row as a minimal tuple: 16 plus the data, so 64 for six bigints.")
]
Columns = Annotated[
    str | None, Parameter(help='Width of a row as column types, like "2*bigint, text(20), numeric(12,2)".')
]

_REAL = Parameter(group=Group("From a cluster", sort_key=1))
_DESCRIBED = Parameter(group=Group("Without a cluster", sort_key=2))
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}


@app.command
def sort(
    *,
    rows: Annotated[str, Parameter(help="Rows to sort, like 140247142, 20M or 3e9.")],
    tuple_bytes: TupleBytes = None,
    columns: Columns = None,
    work_mem: Annotated[str, Parameter(help="A number without a unit means kB. Default: 4MB.")] = "4MB",
    pg: Annotated[str, Parameter(help=f"A major, or a release like 17.10. Default: {NEWEST_MAJOR}.")] = str(
        NEWEST_MAJOR
    ),
    block_size: Annotated[str, Parameter(help="The server's block size. Default: 8k.")] = "8k",
    allocator: Annotated[
        Allocator | None,
        Parameter(help="The memory context for tuples. Default: the version's. LIMIT uses aset."),
    ] = None,
    random_access: Annotated[bool, Parameter(help="The result is reread, as by a scroll cursor.")] = False,
    json: JsonFlag = False,
) -> None:
    """Predict the runs, merge passes and temporary files of a serial sort, and how work_mem changes them."""
    if not (release := re.fullmatch(r"(\d{1,4})(?:\.(\d{1,4}))?", pg, re.ASCII)):
        raise Refused(f'invalid value "{pg}" for --pg', hint="Give a major like 17, or a release like 17.10.")
    forecast = forecast_sort(
        _parse_count(rows),
        tuple_bytes=tuple_bytes,
        columns=columns,
        work_mem_kb=_parse_setting_kb(work_mem),
        major=int(release[1]),
        minor=int(release[2]) if release[2] else None,
        block_size=parse_block_size(block_size),
        allocator=allocator,
        random_access=random_access,
    )
    if json:
        show_json(forecast)
    else:
        show_tables(sort_tables(forecast))


@app.command
def vacuum(
    directory: Path | None = None,
    /,
    *,
    database: Annotated[str | None, _REAL] = None,
    relation: Annotated[str | None, _REAL] = None,
    approximate: Annotated[bool, _REAL] = False,
    rows: Annotated[str | None, _DESCRIBED] = None,
    dead_share: Annotated[str | None, _DESCRIBED] = None,
    spread: Annotated[Literal["even", "clustered"] | None, _DESCRIBED] = None,
    rows_per_page: Annotated[int | None, _DESCRIBED] = None,
    tuple_bytes: Annotated[TupleBytes, _DESCRIBED] = None,
    columns: Annotated[Columns, _DESCRIBED] = None,
    block_size: Annotated[str | None, _DESCRIBED] = None,
    maintenance_work_mem: str = "64MB",
    pg: int | None = None,
    index_cleanup: Literal["auto", "on", "off"] | None = None,
    parallel: Literal["auto", "on", "off"] = "auto",
    json: JsonFlag = False,
) -> None:
    """Predict the index passes of a VACUUM, from a table's real pages or from --rows and --dead-share.

    Args:
        directory: The data directory of a stopped cluster.
        database: The database, if several have a table of that name.
        relation: The table, with or without its schema.
        approximate: Accept a running or crashed cluster, as of its last checkpoint.
        rows: Rows in the table, including dead ones, like 5M.
        dead_share: The fraction of dead rows, like 0.2 or 20%.
        spread: Where the dead rows lie. Default: even.
        rows_per_page: Rows per page, instead of a row width.
        block_size: The block size. Default: 8k.
        maintenance_work_mem: A number without a unit means kB. Default: 64MB.
        pg: Major version. Default: the cluster's, or else the newest supported one.
        index_cleanup: VACUUM's INDEX_CLEANUP. Default: the table's vacuum_index_cleanup, or auto.
        parallel: Use off for autovacuum. Default: auto, which is on for two indexes of 512kB or more.
    """
    setting_kb = _parse_setting_kb(maintenance_work_mem)
    with progress_display():
        if directory is not None and relation is not None:
            _refuse_given(
                "with a cluster, whose pages are read instead",
                rows=rows,
                dead_share=dead_share,
                spread=spread,
                rows_per_page=rows_per_page,
                tuple_bytes=tuple_bytes,
                columns=columns,
                block_size=block_size,
            )
            forecast = pagelab.forecast.forecast_vacuum(
                directory,
                relation,
                database=database,
                maintenance_work_mem_kb=setting_kb,
                major=pg,
                approximate=approximate,
                index_cleanup=index_cleanup,
                parallel=parallel,
            )
        elif directory is None and rows is not None and dead_share is not None:
            _refuse_given(
                "without a cluster", database=database, relation=relation, approximate=approximate or None
            )
            forecast = pagelab.forecast.forecast_vacuum_of_rows(
                _parse_count(rows),
                _parse_share(dead_share),
                rows_per_page=rows_per_page,
                tuple_bytes=tuple_bytes,
                columns=columns,
                spread=spread or "even",
                maintenance_work_mem_kb=setting_kb,
                major=NEWEST_MAJOR if pg is None else pg,
                block_size=DEFAULT_BLOCK_SIZE if block_size is None else parse_block_size(block_size),
                index_cleanup=index_cleanup or "auto",
                parallel=parallel,
            )
        else:
            raise Refused(
                "there is no table to forecast",
                hint="Give a data directory and --relation, or else --rows and --dead-share.",
            )
    if json:
        show_json(forecast)
    else:
        show_table(vacuum_table(forecast))


@app.command
def wal(
    directory: Path,
    /,
    *,
    start: str | None = None,
    end: str | None = None,
    cluster: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Predict the WAL of the same work at every block size, with compression, and with rarer checkpoints.

    Args:
        directory: A data directory, its pg_wal, or a WAL archive, compressed or not.
        start: The LSN to start at, like 0/16B3748. That of a checkpoint is best.
        end: The LSN to end at.
        cluster: The cluster's data directory or connection string, for the names and sizes of relations.
    """
    with progress_display():
        forecast = pagelab.forecast.forecast_wal(directory, start=start, end=end, cluster=cluster)
    if json:
        show_json(forecast)
    else:
        show_tables(wal_tables(forecast))


def _refuse_given(circumstance: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise Refused(f"--{name.replace('_', '-')} has no use {circumstance}", hint="Leave it out.")


def _parse_count(text: str) -> int:
    digits = r"(?:\d{1,3}(?:[,_]\d{3}){1,6}|\d{1,20})(?:\.\d{1,12})?(?:e\+?\d{1,2})?"
    if match := re.fullmatch(rf"\s*({digits})\s*([kmgbt]?)\s*", text.lower()):
        count = Fraction(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]]
        if count.denominator == 1:
            return int(count)
    raise Refused(f'"{text}" is not a number of rows', hint="Write it like 5000000, 5M or 5e6.")


def _parse_share(text: str) -> Fraction:
    number = r"(?:\d{1,12}\.?\d{0,12}|\.\d{1,12})(?:e-\d{1,2})?"
    if match := re.fullmatch(rf"\s*({number})\s*(%?)\s*", text.lower()):
        return Fraction(match[1]) / (100 if match[2] else 1)
    raise Refused(f'"{text}" is not a share', hint="Write it like 0.2 or 20%.")


def _parse_setting_kb(text: str) -> int:
    return round(parse_size(text, bare_unit=KB) / KB)
