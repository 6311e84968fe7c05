"""`pagelab advise`."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pagelab
from pagelab.base.files import write_atomically
from pagelab.cli.lab_options import NO_MEASURING_OPTIONS, MeasuringOptions
from pagelab.cli.show import JsonFlag, own_command, progress_display, show_notice, show_tables, show_text
from pagelab.errors import PagelabError

REPORT_NAME = "advice.html"


def advise(
    directory: str,
    /,
    *,
    workload: list[str] | None = None,
    candidate: list[str] | None = None,
    wal: Path | None = None,
    window: str | None = None,
    memory: str | None = None,
    measuring: MeasuringOptions = NO_MEASURING_OPTIONS,
    out: Path | None = None,
    format: Literal["text", "markdown", "html", "json"] | None = None,
    json: JsonFlag = False,
) -> int:
    """Find out which block size suits a cluster's data and queries. The cluster is only read.

    Args:
        directory: A running server's connection string, a base backup (plain or tar), or a stopped cluster.
        workload: The server's log, your queries or a pgbench script, to measure on copies. Repeatable.
        candidate: A size to consider, such as 16k. Repeatable. Default: 4k, 8k, 32k and wal-block=4k.
        wal: The cluster's pg_wal or WAL archive, to forecast its WAL at each size.
        window: How long to watch a running server. Default: 15s.
        memory: Each copy's cache, such as 256MB or 10% of the data. Default: by the cluster's settings.
        format: The output format. html is one self-contained page.
        out: The run's directory; by default a new one in ./pagelab-runs.
    """
    from pagelab.report import advice_commands, advice_tables, format_advice

    with progress_display():
        advice = pagelab.advise(
            directory,
            workloads=workload or (),
            candidates=candidate or (),
            memory=memory,
            wal=wal,
            window=window,
            out=out,
            **measuring.arguments(),
        )
    if command := advice.recommendation.command:
        runnable = shlex.join([*own_command(), *shlex.split(command)[1:]])
        advice = replace(advice, recommendation=replace(advice.recommendation, command=runnable))
    format = "json" if json else format
    if format:
        sys.stdout.write(format_advice(advice, format))
    else:
        show_tables(advice_tables(advice))
        if commands := advice_commands(advice):
            show_text("".join(f"\n    {command}" for command in commands))
    if advice.run is None:
        return 0
    sys.stdout.flush()
    write_atomically(advice.run.directory / REPORT_NAME, format_advice(advice, "html"))
    show_notice(f"\nThe report is {advice.run.directory / REPORT_NAME}")
    return PagelabError.exit_status if advice.run.failures else 0
