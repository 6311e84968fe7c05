"""`pagelab advise`."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import pagelab
from pagelab.base.files import write_atomically
from pagelab.cli.lab_options import parse_setting
from pagelab.cli.show import JsonFlag, own_command, progress_display, show_notice, show_tables, show_text
from pagelab.errors import PagelabError

REPORT_NAME = "advice.html"


def advise(
    directory: Path,
    /,
    *,
    workload: list[str] | None = None,
    candidate: list[str] | None = None,
    memory: str | None = None,
    database: str | None = None,
    base: str | None = None,
    set: list[str] | None = None,
    rounds: int | None = None,
    budget: str | None = None,
    margin: str | None = None,
    timeout: str | None = None,
    ignore_rows: bool = False,
    out: Path | None = None,
    format: Annotated[
        Literal["text", "markdown", "html", "json"] | None,
        Parameter(help="The output format. html is one self-contained page."),
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Find out which block size suits a cluster's data and queries. The cluster is only read.

    Parameters
    ----------
    directory
        A stopped cluster or a base backup.
    workload
        Your own queries or pgbench script, to measure on converted copies. Repeatable.
    candidate
        A size to consider, such as 16k or wal-block=4k. Repeatable; by default 4k, 8k, 32k and a 4k WAL block.
    memory
        The cache that each server may use, such as 256MB or 10% of the data. The OS cache is bypassed.
    database
        The database that the workloads run in, if the cluster has several.
    base
        Further SPEC keys for every build, such as extension=./my_extension.
    set
        NAME=VALUE, a setting for every server. Repeatable.
    rounds
        Measure exactly this many rounds.
    budget
        Measure for about this long, instead of --rounds; 2min by default.
    margin
        The smallest gain that justifies a conversion; 2% by default.
    timeout
        The time limit for one statement; 10min by default.
    ignore_rows
        Do not require the sizes to return the same rows.
    out
        The run's directory; by default a new one in ./pagelab-runs.
    """
    from pagelab.report import advice_tables, format_advice

    with progress_display():
        advice = pagelab.advise(
            directory,
            workloads=workload or (),
            candidates=candidate or (),
            memory=memory,
            database=database,
            base=base,
            set=dict(map(parse_setting, set or ())),
            rounds=rounds,
            budget=budget,
            margin=margin,
            timeout=timeout,
            ignore_rows=ignore_rows,
            out=out,
        )
    if command := advice.recommendation.command:
        runnable = shlex.join([*own_command(), *shlex.split(command)[1:]])
        advice = replace(advice, recommendation=replace(advice.recommendation, command=runnable))
    format = "json" if json else format
    if format:
        sys.stdout.write(format_advice(advice, format))
    else:
        show_tables(advice_tables(advice))
        if advice.recommendation.command:
            show_text(f"\n    {advice.recommendation.command}")
    if advice.run is None:
        return 0
    sys.stdout.flush()
    write_atomically(advice.run.directory / REPORT_NAME, format_advice(advice, "html"))
    show_notice(f"\nThe report is {advice.run.directory / REPORT_NAME}")
    return PagelabError.exit_status if advice.run.failures else 0
