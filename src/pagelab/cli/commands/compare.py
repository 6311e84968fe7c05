"""`pagelab compare`, `series`, `bisect`, `run` and `report`, which all show the same tables."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import pagelab
from pagelab.cli.bundle_options import NO_BUNDLE_OPTIONS, BundleOptions
from pagelab.cli.commands.history import is_history, report_history, resume_history
from pagelab.cli.gate import exit_status
from pagelab.cli.lab_options import (
    NO_RUN_OPTIONS,
    NO_STUDY_OPTIONS,
    FailOnSlowerFlag,
    FailOnUnsureFlag,
    FormatOption,
    PictureOption,
    RunOptions,
    StudyOptions,
    show_run,
)
from pagelab.cli.show import JsonFlag, progress_display, show_notice
from pagelab.errors import Refused

_SWEEP_HELP = "Vary a setting or workload parameter: work_mem=4MB..1GB or width=64,72. Two make a grid."
SweepOption = Annotated[list[str] | None, Parameter(help=_SWEEP_HELP)]
_PRIMARY_HELP = "Comparisons that the others must not widen: 'sort 4k', or a measure or point. Repeatable."
PrimaryOption = Annotated[list[str] | None, Parameter(help=_PRIMARY_HELP)]


def compare(
    *specs: str,
    study: StudyOptions = NO_STUDY_OPTIONS,
    sweep: SweepOption = None,
    series: list[str] | None = None,
    primary: PrimaryOption = None,
    running: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Measure whether a patch, build or setting is slower, and by how much, with confidence intervals.

    Args:
        specs: Two or more variants; the first is the baseline. For example: 8k 8k,patch=fix.patch
        series: Also measure these patches on the baseline, as `pagelab series` does. Repeatable.
    """
    with progress_display():
        finished = pagelab.compare(
            *specs, sweep=sweep, series=series, primary=primary, **study.arguments(), **running.arguments()
        )
    return running.conclude(finished)


def series(
    spec: str,
    /,
    *patches: str,
    study: StudyOptions = NO_STUDY_OPTIONS,
    sweep: SweepOption = None,
    primary: PrimaryOption = None,
    running: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Measure what each patch of a series costs or gains, against the patch before it and the base.

    Args:
        spec: The build that the series applies to, such as 8k or source=REPO@REV.
        patches: Patch files, mboxes or directories in order, or a revision range: REPO@master..my-branch.
    """
    with progress_display():
        finished = pagelab.series(
            spec, *patches, sweep=sweep, primary=primary, **study.arguments(), **running.arguments()
        )
    return running.conclude(finished)


def bisect(
    repository: Path,
    good: str,
    bad: str,
    /,
    *,
    study: StudyOptions = NO_STUDY_OPTIONS,
    running: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Find the commits that made a workload slower.

    Each comparison starts with --rounds rounds, and takes at most --budget, which is 5min by default here.

    Args:
        repository: A git clone of PostgreSQL. It is only read.
        good: A commit that is fast.
        bad: A later commit that is slow.
    """
    with progress_display():
        finished = pagelab.bisect(repository, good, bad, **study.arguments(), **running.arguments())
    return running.conclude(finished)


def run(
    study: Path,
    /,
    *,
    budget: str | None = None,
    rounds: int | None = None,
    repeating: BundleOptions = NO_BUNDLE_OPTIONS,
    running: RunOptions = NO_RUN_OPTIONS,
) -> int:
    """Run a study file, repeat a bundle, or finish an interrupted run.

    Args:
        study: A TOML file with the options of `pagelab compare`, a bundle, or the directory of a run.
        budget: Measure for about this long, whatever the file says.
        rounds: Measure exactly this many rounds, instead of --budget.
    """
    from pagelab.lab import is_bundle

    if is_history(study):
        repeating.refuse_if_given(study)
        return resume_history(study, running, budget=budget, rounds=rounds)
    options = running.arguments()
    if is_bundle(study):
        repetition = repeating.confirmed(study, budget=budget, rounds=rounds, profile=options.pop("profile"))
        with progress_display():
            finished = repetition.run(**options)
    else:
        repeating.refuse_if_given(study)
        with progress_display():
            finished = pagelab.run_study(study, budget=budget, rounds=rounds, **options)
    return running.conclude(finished)


def report(
    directory: Path,
    /,
    *,
    format: FormatOption = None,
    json: JsonFlag = False,
    picture: PictureOption = None,
    fail_on_slower: FailOnSlowerFlag = False,
    fail_on_unsure: FailOnUnsureFlag = False,
    bundle: Path | None = None,
    upstream: str | None = None,
    allow: list[str] | None = None,
) -> int:
    """Show a stored run again, or write it as a bundle that others can repeat.

    Args:
        directory: The run's directory.
        bundle: Also write this attachment, such as result.tar.gz. It has no data; `pagelab run` repeats it.
        upstream: A commit or branch that the bundle's readers have. Later commits go in as patches.
        allow: A file of the bundle that may go in although it seems private. Repeatable.
    """
    from pagelab.report import bundle_contents

    if (upstream or allow) and not bundle:
        raise Refused("--upstream and --allow are for a bundle", hint="Add --bundle FILE.")
    if is_history(directory):
        others = {"picture": picture, "bundle": bundle, "fail_on_unsure": fail_on_unsure}
        return report_history(directory, "json" if json else format, fail_on_slower=fail_on_slower, **others)
    stored = pagelab.read_run(directory)
    if picture:
        pagelab.save_picture(stored, picture)
    written = bundle and pagelab.write_bundle(directory, bundle, upstream=upstream or "", allow=allow or ())
    show_run(stored, "json" if json else format)
    sys.stdout.flush()
    if written:
        show_notice(f"\n{bundle_contents(written)}")
    if not (fail_on_slower or fail_on_unsure):
        return 0
    return exit_status(stored, fail_on_slower=fail_on_slower, fail_on_unsure=fail_on_unsure)
