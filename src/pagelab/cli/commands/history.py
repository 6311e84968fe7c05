"""`pagelab history`, and what `pagelab run` and `pagelab report` do with the directory of a history."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import pagelab
from pagelab.cli.gate import SLOWER_EXIT_STATUS
from pagelab.cli.lab_options import NO_STUDY_OPTIONS, FormatOption, RunOptions, StudyOptions
from pagelab.cli.show import JsonFlag, progress_display, show_notice
from pagelab.errors import PagelabError, Refused

if TYPE_CHECKING:
    from pagelab.lab import History


def history(
    repository: Path,
    commits: Annotated[str, Parameter(name="RANGE")],
    /,
    *,
    out: Path | None = None,
    every: int | None = None,
    no_narrowing: bool = False,
    retry_skipped: bool = False,
    study: StudyOptions = NO_STUDY_OPTIONS,
    fail_on_slower: bool = False,
    format: FormatOption = None,
    json: JsonFlag = False,
) -> int:
    """Measure a branch's commits against one reference, and find the steps and the slow drift.

    --rounds and --budget are for each commit. The default is 10 rounds, and 3 for instructions alone.

    Args:
        repository: A git clone of PostgreSQL. It is only read.
        commits: REFERENCE..BRANCH, such as REL_18_0..master.
        out: The history's directory. One that exists is resumed, and takes up the branch's new commits.
        every: Measure only every Nth commit, then those that narrow a step to its commit.
        no_narrowing: With --every, name a step by its range, and measure nothing inside that.
        retry_skipped: Try again the commits that did not build or run.
        fail_on_slower: Exit with status 3 if any step or drift is for the worse.
    """
    with progress_display():
        found = pagelab.history(
            repository,
            commits,
            out=out,
            every=every,
            narrow=False if no_narrowing else True if every else None,
            retry_skipped=retry_skipped,
            **study.arguments(),
        )
    return _conclude(found, "json" if json else format, fail_on_slower)


def is_history(path: Path) -> bool:
    from pagelab.lab import holds_history  # The lab is slow to import, and --help does without it.

    return holds_history(path)


def resume_history(directory: Path, running: RunOptions, **others: object) -> int:
    """Do `pagelab run` for a history. `others` are its options that a history does not take."""
    own = ("format", "json", "fail_on_slower")
    _refuse_options(others | {name: value for name, value in vars(running).items() if name not in own})
    with progress_display():
        found = pagelab.update_history(directory)
    return _conclude(found, "json" if running.json else running.format, running.fail_on_slower)


def report_history(directory: Path, format: FormatOption, *, fail_on_slower: bool, **others: object) -> int:
    """Do `pagelab report` for a history. `others` are its options that a history does not take."""
    _refuse_options(others)
    found = pagelab.read_history(directory)
    sys.stdout.write(pagelab.format_history(found, format or "text"))
    return _gate(found) if fail_on_slower else 0


def _refuse_options(options: dict[str, object]) -> None:
    for name in (name for name, value in options.items() if value):
        hint = "--format html draws it, and `pagelab history --help` has its options."
        raise Refused(f"--{name.replace('_', '-')} does not apply to a stored history", hint=hint)


def _conclude(found: "History", format: FormatOption, fail_on_slower: bool) -> int:
    sys.stdout.write(pagelab.format_history(found, format or "text"))
    sys.stdout.flush()
    show_notice(f"\nThe history is in {found.directory}")
    if fail_on_slower:
        return _gate(found)
    return PagelabError.exit_status if found.commits[1:] and not found.trends else 0


def _gate(found: "History") -> int:
    if any(each.is_worse for each in (*found.steps, *found.drifts)):
        return SLOWER_EXIT_STATUS
    is_measured = found.is_complete and (found.trends or not found.commits[1:])
    return 0 if is_measured else PagelabError.exit_status
