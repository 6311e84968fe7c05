"""`pagelab compare`, `series`, `bisect`, `run` and `report`: five ways to the same tables."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import pagelab
from pagelab.cli.lab_options import (
    NO_RUN_OPTIONS,
    NO_STUDY_OPTIONS,
    FormatOption,
    PictureOption,
    RunOptions,
    StudyOptions,
    show_run,
)
from pagelab.cli.show import JsonFlag, progress_display

SweepOption = Annotated[
    list[str] | None,
    Parameter(help="A setting or workload parameter: work_mem=4MB..1GB or width=64,72. Two make a grid."),
]


def compare(
    *specs: str,
    what: StudyOptions = NO_STUDY_OPTIONS,
    sweep: SweepOption = None,
    series: list[str] | None = None,
    how: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Is it slower, by how much, and can I trust that?

    Parameters
    ----------
    specs
        Two or more variants; the first is the baseline. For example: 8k 8k,patch=fix.patch
    series
        Also measure these patches on the baseline, as `pagelab series` does. Repeatable.
    """
    with progress_display():
        finished = pagelab.compare(*specs, sweep=sweep, series=series, **what.arguments(), **how.arguments())
    return how.conclude(finished)


def series(
    spec: str,
    /,
    *patches: str,
    what: StudyOptions = NO_STUDY_OPTIONS,
    sweep: SweepOption = None,
    how: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Which patches earn their complexity? Each is compared with the one before and with the base.

    Parameters
    ----------
    spec
        The build that the series applies to, such as 8k or source=REPO@REV.
    patches
        Patch files, mboxes or directories, in order; or one revision range, as REPO@master..my-branch.
    """
    with progress_display():
        finished = pagelab.series(spec, *patches, sweep=sweep, **what.arguments(), **how.arguments())
    return how.conclude(finished)


def bisect(
    repository: Path,
    good: str,
    bad: str,
    /,
    *,
    what: StudyOptions = NO_STUDY_OPTIONS,
    how: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Find the commits that made it slower.

    Parameters
    ----------
    repository
        A git clone of PostgreSQL. It is only read.
    good
        A commit that is fast.
    bad
        A later one that is slow.
    """
    with progress_display():
        finished = pagelab.bisect(repository, good, bad, **what.arguments(), **how.arguments())
    return how.conclude(finished)


def run(
    study: Path, /, *, budget: str | None = None, rounds: int | None = None, how: RunOptions = NO_RUN_OPTIONS
) -> int:
    """Run a study file, or finish an interrupted run.

    Parameters
    ----------
    study
        A TOML file with the options of `pagelab compare`, or the directory of a run.
    budget
        Measure for about this long, whatever the file says.
    rounds
        Or measure exactly this many rounds.
    """
    with progress_display():
        finished = pagelab.run_study(study, budget=budget, rounds=rounds, **how.arguments())
    return how.conclude(finished)


def report(
    directory: Path, /, *, format: FormatOption = None, json: JsonFlag = False, picture: PictureOption = None
) -> None:
    """Show a stored run again.

    Parameters
    ----------
    directory
        The run's directory.
    """
    stored = pagelab.read_run(directory)
    if picture:
        pagelab.save_picture(stored, picture)
    show_run(stored, "json" if json else format)
