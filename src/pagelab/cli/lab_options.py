"""The options that `compare`, `series`, `bisect` and `run` share, and how they show their result."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from pagelab.cli.gate import exit_status
from pagelab.cli.show import JsonFlag, show_notice, show_tables
from pagelab.errors import Refused
from pagelab.report import check_picture_path, save_picture

if TYPE_CHECKING:
    from pagelab.lab import Run

FormatOption = Annotated[
    Literal["text", "markdown", "csv", "json", "html"] | None,
    Parameter(help="The output format: text suits a mailing list, and html is one self-contained page."),
]

PictureOption = Annotated[Path | None, Parameter(help="Also draw the result in this .png or .svg file.")]
FailOnSlowerFlag = Annotated[
    bool, Parameter(help="Exit with status 3 if any verdict is slower, larger or worse.")
]
FailOnUnsureFlag = Annotated[
    bool, Parameter(help="Exit with status 4 if any verdict is unsure. Status 3 wins if both apply.")
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class MeasuringOptions:
    """How to measure. `advise` takes these too.

    Args:
        database: The database that the workloads run in, if your cluster has several.
        log_line_prefix: That of a statement log in stderr format. Default: the cluster's, or a usual one.
        base: A SPEC that every variant starts from, such as extension=./my_extension.
        set: NAME=VALUE, a setting for every variant. Repeatable.
        steady: Measure servers as they run in production, with checkpoints, autovacuum and ageing data.
        rounds: Measure exactly this many rounds.
        budget: About how long to measure. Default: 2min; 25s for settings alone; more for sweeps and series.
        margin: The smallest change that matters; 2% by default, and 0.1% for instructions alone.
        timeout: The time limit for one statement; 10min by default.
        ignore_rows: Do not require the variants to return the same rows.
    """

    database: str | None = None
    log_line_prefix: str | None = None
    base: str | None = None
    set: list[str] | None = None
    steady: bool = False
    rounds: int | None = None
    budget: str | None = None
    margin: str | None = None
    timeout: str | None = None
    ignore_rows: bool = False

    def arguments(self) -> dict[str, Any]:
        """Return the options under the keys that a study file uses."""
        return asdict(self) | {"set": dict(map(_parse_setting, self.set or ()))}


@dataclass(frozen=True, kw_only=True)
class _WorkloadOptions:
    """What to measure.

    Args:
        workloads: A workload or suite from `pagelab workloads`, your own file, or a server's log. Repeatable.
        setup: A psql script or a dump that loads the data for your own workloads.
        from_cluster: A stopped cluster or base backup for your own workloads. Only copies of it are used.
        measure: What gets a verdict: time, cpu, instructions, wal or memory. Repeatable. Default: time.
        metric: Judge this column of your workload's result; COLUMN:higher if more is better. Repeatable.
        memory: Each server's cache, such as 256MB or 10% of the data. The kernel's cache is bypassed.
        scale: The amount of data: a multiple of the default, or the scale factor of pgbench and TPC-H.
        seed: The random seed. An earlier run's seed repeats its link orders and its order of measurements.
    """

    workloads: Annotated[list[str] | None, Parameter(name="--workload")] = None
    setup: Path | None = None
    from_cluster: Path | None = None
    measure: list[str] | None = None
    metric: list[str] | None = None
    memory: str | None = None
    scale: float | None = None
    seed: int | None = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StudyOptions(MeasuringOptions, _WorkloadOptions):
    """What to measure, and how."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where to measure, and what to do with the result.

    Args:
        profile: Afterwards, profile the workloads that changed with perf, and rank the functions.
        scheduler: The address of a Dask scheduler, whose workers then run the measurements.
        out: The run's directory; by default a new one in ./pagelab-runs. An unfinished run there is resumed.
    """

    profile: bool = False
    scheduler: str | None = None
    out: Path | None = None
    fail_on_slower: FailOnSlowerFlag = False
    fail_on_unsure: FailOnUnsureFlag = False
    format: FormatOption = None
    json: JsonFlag = False
    picture: PictureOption = None

    def arguments(self) -> dict[str, Any]:
        if self.picture:
            check_picture_path(self.picture)
        return {"profile": self.profile, "scheduler": self.scheduler, "out": self.out}

    def conclude(self, finished: "Run") -> int:
        show_run(finished, "json" if self.json else self.format)
        sys.stdout.flush()
        show_notice(f"\nThe run is in {finished.directory}")
        if self.picture:
            save_picture(finished, self.picture)
        return exit_status(finished, fail_on_slower=self.fail_on_slower, fail_on_unsure=self.fail_on_unsure)


NO_MEASURING_OPTIONS, NO_STUDY_OPTIONS, NO_RUN_OPTIONS = MeasuringOptions(), StudyOptions(), RunOptions()


def show_run(shown: "Run", format: FormatOption) -> None:
    from pagelab.report import format_run, run_tables

    if format or not sys.stdout.isatty():
        sys.stdout.write(format_run(shown, format or "text"))
    else:
        show_tables(run_tables(shown))


def _parse_setting(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise Refused(f'--set "{text}" has no value', hint="Write it like --set work_mem=64MB.")
    return name.strip(), value.strip()
