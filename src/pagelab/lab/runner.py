"""The lab's public functions. Each makes a study, finds its directory, and runs or resumes it."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from pagelab.base.in_use import holding
from pagelab.build import parse_spec
from pagelab.dispatch.data_directories import data_directory_behind
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import Run
from pagelab.lab.analysis.run_summary import stored_study, summarise
from pagelab.lab.commits.bisection import pinned_history, run_bisection
from pagelab.lab.commits.summary import summarise_bisection
from pagelab.lab.experiment import run_experiment
from pagelab.lab.rounds.remote.scheduler import connect
from pagelab.lab.runs.store import holds_run, new_run_name, open_run
from pagelab.lab.study.model import Study, make_study, read_study
from pagelab.lab.study.patch_series import pinned_series
from pagelab.lab.study.working_tree import working_tree_variants
from pagelab.progress import Progress, reporting_to

RUNS_DIRECTORY = "pagelab-runs"


def compare(
    *variants: str,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Run:
    """Compare SPECs, the first being the baseline. `options` are the keys of a study file.

    Without SPECs, compare the git working tree that holds the current directory with its merge base.
    """
    with reporting_to(progress):
        if not variants and not options.get("bisect") and not options.get("series"):
            variants = working_tree_variants(Path.cwd())
        return _run(make_study({"variants": variants, **options}), out, scheduler)


def series(spec: str, *patches: str | Path, **options: Any) -> Run:
    """Compare each patch with the one before and with the base. `options` are those of `compare`."""
    if not patches:
        raise Refused(
            "the series has no patch",
            hint="Give a SPEC, then patch files or a range: pagelab series 8k v3/*.patch",
        )
    return compare(spec, series=patches, **options)


def bisect(repository: str | Path, good: str, bad: str, **options: Any) -> Run:
    """Find the commits that made `bad` slower than `good`. `options` are those of `compare`."""
    return compare(bisect={"repository": repository, "good": good, "bad": bad}, **options)


def run_study(
    path: str | Path,
    *,
    out: str | Path | None = None,
    scheduler: str | None = None,
    profile: bool = False,
    budget: str | float | None = None,
    rounds: int | None = None,
    progress: Progress | None = None,
) -> Run:
    """Run a study file, or resume the run in a directory. `budget` or `rounds` replaces the file's."""
    with reporting_to(progress):
        length = {} if budget is None and rounds is None else {"budget": budget, "rounds": rounds}
        if Path(path).is_dir():
            if length:
                raise Refused(
                    "the length of a run cannot be changed",
                    detail="Adding rounds until a result looks certain would make its intervals too narrow.",
                    hint="Start a new run. `pagelab report RUN --json` has the command that repeats it.",
                )
            with open_run(Path(path)) as store:
                study, out = make_study(stored_study(store)), out or path
        else:
            study = read_study(path, **length)
        return _run(study.model_copy(update={"profile": study.profile or profile}), out, scheduler)


def read_run(directory: str | Path) -> Run:
    with open_run(Path(directory).absolute()) as store:
        return summarise_bisection(store) if stored_study(store).get("bisect") else summarise(store)


@holding()
def _run(study: Study, out: str | Path | None, address: str | None) -> Run:
    directory = Path(out or Path(RUNS_DIRECTORY, new_run_name())).absolute()
    study = _pinned(study)
    _check_directory(directory, study)
    try:
        with contextlib.nullcontext() if address is None else connect(address) as scheduler:
            return (run_bisection if study.bisect else run_experiment)(study, directory, scheduler)
    except KeyboardInterrupt as interrupt:
        if holds_run(directory):
            command = ["pagelab", "run", str(directory), *(["--scheduler", address] if address else [])]
            interrupt.add_note(f"The finished rounds are kept. To resume: {shlex.join(command)}")
        raise


def _pinned(study: Study) -> Study:
    """Resolve branches to commits and a cluster to its data directory, as both may change later."""
    if not Path(study.directory).is_dir():
        raise Refused(
            f'the study\'s directory "{study.directory}" is gone',
            hint="Restore it. The study's paths are relative to it.",
        )
    with contextlib.chdir(study.directory):
        if study.from_cluster:
            study = study.model_copy(update={"from_cluster": data_directory_behind(study.from_cluster)})
        if study.bisect:
            return study.model_copy(update={"bisect": pinned_history(study.bisect)})
        if study.series:
            base = parse_spec(study.base, study.variants[0])
            return study.model_copy(update={"series": pinned_series(study.series, base)})
    return study


def _check_directory(directory: Path, study: Study) -> None:
    if holds_run(directory):
        with open_run(directory, writing=True) as store:
            # Profiles can be added to any run.
            if store.has_begun() and make_study(stored_study(store) | {"profile": study.profile}) != study:
                raise store.differs("study")
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise Refused(f'"{directory}" is neither a run nor empty', hint="Choose another --out.")
