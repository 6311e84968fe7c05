"""`pagelab compare`, `pagelab run` and `pagelab report`: three ways to the same tables."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import pagelab
from pagelab.cli.show import JsonFlag, progress_display, show_notice, show_table, show_text
from pagelab.errors import Refused

if TYPE_CHECKING:
    from pagelab.lab.outcomes import Run

FormatOption = Annotated[
    Literal["text", "markdown", "csv", "json"] | None, Parameter(help="text is fit for a mailing list.")
]
OutOption = Annotated[
    Path | None,
    Parameter(help="The run's directory; by default a new one in ./pagelab-runs. An unfinished run goes on."),
]
FailOption = Annotated[bool, Parameter(help="Exit with status 3 if any verdict is slower.")]

_FAILED, _SLOWER = 1, 3


def compare(
    *specs: str,
    workload: list[str] | None = None,
    setup: Path | None = None,
    from_cluster: Path | None = None,
    database: str | None = None,
    base: str | None = None,
    set: list[str] | None = None,
    metric: str | None = None,
    scale: float | None = None,
    rounds: int | None = None,
    budget: str | None = None,
    margin: str | None = None,
    timeout: str | None = None,
    ignore_rows: bool = False,
    seed: int | None = None,
    out: OutOption = None,
    fail_on_slower: FailOption = False,
    format: FormatOption = None,
    json: JsonFlag = False,
) -> int:
    """Is it slower, by how much, and can I trust that?

    Parameters
    ----------
    specs
        Two or more variants; the first is the baseline. For example: 8k 8k,patch=fix.patch
    workload
        A name or suite from `pagelab workloads`, or your own file. Repeatable; quick by default.
    setup
        A psql script or a dump that makes the data for your own workloads.
    from_cluster
        A stopped cluster or base backup for your own workloads. Only copies of it are used.
    database
        Which of its databases, if there are several.
    base
        A SPEC that every variant starts from.
    set
        NAME=VALUE, a setting for every variant. Repeatable.
    metric
        Compare this column of your workload's result instead of its time.
    scale
        How much data: a multiple of the usual, or the scale factor of pgbench and TPC-H.
    rounds
        Measure exactly this many rounds.
    budget
        Or measure for about this long: 2min by default, 25s when only settings differ.
    margin
        The smallest change that matters; 2% by default.
    timeout
        The time limit for one statement; 10min by default.
    ignore_rows
        Do not require the sides to return the same rows.
    seed
        Repeat the link orders and turn orders of an earlier run.
    """
    with progress_display() as progress:
        finished = pagelab.compare(
            *specs,
            workloads=workload,
            setup=setup,
            from_cluster=from_cluster,
            database=database,
            base=base,
            set=dict(map(_setting, set or ())),
            metric=metric,
            scale=scale,
            rounds=rounds,
            budget=budget,
            margin=margin,
            timeout=timeout,
            ignore_rows=ignore_rows,
            seed=seed,
            out=out,
            progress=progress,
        )
    return _conclude(finished, "json" if json else format, fail_on_slower)


def run(
    study: Path,
    /,
    *,
    out: OutOption = None,
    fail_on_slower: FailOption = False,
    format: FormatOption = None,
    json: JsonFlag = False,
) -> int:
    """Run a study file, or finish an interrupted run.

    Parameters
    ----------
    study
        A TOML file with the options of `pagelab compare`, or the directory of a run.
    """
    with progress_display() as progress:
        finished = pagelab.run_study(study, out=out, progress=progress)
    return _conclude(finished, "json" if json else format, fail_on_slower)


def report(directory: Path, /, *, format: FormatOption = None, json: JsonFlag = False) -> None:
    """Show a stored run again.

    Parameters
    ----------
    directory
        The run's directory.
    """
    _show(pagelab.read_run(directory), "json" if json else format)


def _setting(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise Refused(f'--set "{text}" has no value', hint="Write it like --set work_mem=64MB.")
    return name.strip(), value.strip()


def _conclude(finished: "Run", format: FormatOption, fail_on_slower: bool) -> int:
    _show(finished, format)
    sys.stdout.flush()
    show_notice(f"\nThe run is in {finished.directory}")
    if fail_on_slower and any(result.verdict == "slower" for result in finished.results):
        return _SLOWER
    return _FAILED if finished.failures else 0


def _show(shown: "Run", format: FormatOption) -> None:
    from pagelab.report.comparison import format_run, run_tables  # Not for --help, which must be quick.

    if format:
        sys.stdout.write(format_run(shown, format))
        return
    for position, table in enumerate(run_tables(shown)):
        if position:
            show_text("")
        show_table(table)
