"""The public functions of a history: start one, bring it up to date with its branch, or read it."""

import contextlib
import shlex
from pathlib import Path
from typing import Any, NoReturn

from pagelab.base.files import remove_tree
from pagelab.base.in_use import holding
from pagelab.base.scratch import locked
from pagelab.dispatch.data_directories import data_directory_behind
from pagelab.errors import Refused
from pagelab.lab.commits.history.branch import list_commits, narrowing, scheduled, take_up
from pagelab.lab.commits.history.measuring import CommitMeasurer
from pagelab.lab.commits.history.results import History
from pagelab.lab.commits.history.store import StoredHistory, holds_history, load_history, run_directory
from pagelab.lab.commits.history.summary import HistoryReader
from pagelab.lab.experiment import opening_facts
from pagelab.lab.rounds.preparation import open_workspace
from pagelab.lab.runner import RUNS_DIRECTORY
from pagelab.lab.runs.facts import Facts
from pagelab.lab.runs.store import new_run_name
from pagelab.lab.study.model import Study, make_study
from pagelab.lab.study.workload_files import resolve_workloads
from pagelab.progress import Notice, Progress, report_progress, reporting_to, steps_prefixed

_NOT_FOR_A_HISTORY = ("variants", "series", "bisect", "sweep", "primary", "profile")
_OPTIONS_WITH_PATHS = ("workloads", "setup", "from_cluster", "base")
_STAND_INS = ("name=reference", "name=commit")  # A study needs variants. Each commit's run has its own.
_MAY_CHANGE = ("variants", "directory", "rounds", "budget", "margin", "timeout", "seed")
_LOCK = "lock"


def history(
    repository: str | Path,
    commits: str,
    *,
    out: str | Path | None = None,
    every: int | None = None,
    narrow: bool | None = None,
    retry_skipped: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> History:
    """Measure a range of commits against its start, or bring the history in `out` up to date.

    `options` are those of `compare`. A history that exists keeps those that are not given.
    """
    directory = Path(out or Path(RUNS_DIRECTORY, new_run_name())).absolute()
    if every is not None and (type(every) is not int or every < 1):
        raise Refused(
            f"--every must be a whole number above zero, not {every}", hint="1 measures every commit."
        )
    with reporting_to(progress), holding(), contextlib.ExitStack() as stack:
        earlier = _locked_history(directory, stack) if holds_history(directory) else None
        study = _study_from(options, earlier)
        repository = Path(repository).expanduser().absolute()
        stack.enter_context(contextlib.chdir(study.directory))
        stored = _updated(earlier, directory, repository, commits, study)
        stored.every, stored.narrows = every or stored.every, stored.narrows if narrow is None else narrow
        measurer = CommitMeasurer(stored, study, directory)
        is_prepared = not earlier
        if is_prepared:  # This comes first, so that a refusal leaves no directory.
            measurer.prepare_reference()
            if _locked_history(directory, stack):
                _refuse_second_writer(directory)
        if retry_skipped:
            _forget_skips(stored, directory)
        try:
            return _follow(stored, directory, measurer, is_prepared)
        except KeyboardInterrupt as interrupt:
            command = shlex.join(["pagelab", "run", str(directory)])
            interrupt.add_note(f"The measured commits are kept. To resume: {command}")
            raise


def update_history(directory: str | Path, *, progress: Progress | None = None) -> History:
    """Resume a history with its own range and options, and take up the new commits of its branch."""
    stored = load_history(Path(directory))
    return history(stored.repository, stored.range, out=directory, progress=progress)


def read_history(directory: str | Path) -> History:
    directory = Path(directory).absolute()
    return HistoryReader(load_history(directory), directory).summary()


def _follow(stored: StoredHistory, directory: Path, measurer: CommitMeasurer, is_prepared: bool) -> History:
    reader, stored.is_complete = HistoryReader(stored, directory), False
    measurer.remove_own_builds()
    while True:
        if waiting := list(scheduled(stored.commits, stored.every)):
            position, purpose = waiting[0], f"{len(waiting)} to go"
        elif stored.narrows and (position := _next_suspect(stored, reader)):
            purpose = "narrowing a step"
        else:
            break
        if not is_prepared:
            measurer.prepare_reference()
            is_prepared = True
        entry = stored.commits[position]
        with steps_prefixed(f"{entry.short} ({purpose}): "):
            measurer.measure(entry)
    stored.is_complete = True
    stored.save(directory)
    return reader.summary()


def _next_suspect(stored: StoredHistory, reader: HistoryReader) -> int:
    steps = (step for found in reader.shifts().values() for step in found.steps)
    suspects = ((first, last, (shift.old + shift.new) // 2) for shift, first, last in steps)
    return narrowing(stored.commits, suspects) or 0


def _locked_history(directory: Path, stack: contextlib.ExitStack) -> StoredHistory | None:
    """Lock out other writers until `stack` closes, and return what the directory then holds."""
    stack.enter_context(locked(directory / _LOCK, lambda: _refuse_second_writer(directory)))
    return load_history(directory) if holds_history(directory) else None


def _refuse_second_writer(directory: Path) -> NoReturn:
    hint = "Wait for it, or choose another --out."
    raise Refused(f'another pagelab is measuring into "{directory}"', hint=hint)


def _study_from(options: dict[str, Any], earlier: StoredHistory | None) -> Study:
    given = {
        key: value for key, value in options.items() if not (value is None or value is False or value == {})
    }
    for key in _NOT_FOR_A_HISTORY:
        if given.get(key):
            hint = "Use --base to say how each commit is built. `pagelab compare` can profile a step."
            raise Refused(f"a history takes no {key}", hint=hint)
    kept = dict(earlier.study) if earlier and (earlier.has_begun or not given) else {}
    if given.keys() & {"rounds", "budget"}:
        kept |= {"rounds": None, "budget": None}
    if given.keys() & _OPTIONS_WITH_PATHS:
        kept |= {"directory": None}
    study = make_study(kept | given | {"variants": _STAND_INS}, "this history")
    if not Path(study.directory).is_dir():
        hint = "Restore it. The history's paths are relative to it."
        raise Refused(f'the history\'s directory "{study.directory}" is gone', hint=hint)
    with contextlib.chdir(study.directory):
        cluster = study.from_cluster and data_directory_behind(study.from_cluster)
    return study.model_copy(update={"from_cluster": cluster})


def _updated(
    earlier: StoredHistory | None, directory: Path, repository: Path, commits: str, study: Study
) -> StoredHistory:
    """Return the history with the commits that the branch has now. With nothing measured, it starts over."""
    if not (earlier or _is_empty(directory)):
        raise Refused(f'"{directory}" is neither a history nor empty', hint="Choose another --out.")
    begun = earlier if earlier and earlier.has_begun else None
    chain = list_commits(repository, commits, begun)
    with open_workspace() as workspace:
        facts = opening_facts(study, resolve_workloads(study), workspace)
    if begun:
        _check_same_inputs(begun, study, facts, directory)
    stored = begun or StoredHistory(
        **{name: getattr(facts, name) for name in ("study", "seed", "environment", "workloads")},
        **{name: getattr(facts, name) for name in ("cluster", "setup_file")},
        repository="",
        range="",
        every=earlier.every if earlier else 1,
        narrows=earlier.narrows if earlier else True,
        own_builds=earlier.own_builds if earlier else [],
    )
    stored.repository, stored.range, stored.study = str(repository), commits, facts.study
    if gone := take_up(stored, chain):
        report_progress(Notice(f"The branch was rewritten, and has lost {gone} of the history's commits."))
    return stored


def _is_empty(directory: Path) -> bool:
    return not directory.exists() or (
        directory.is_dir() and {each.name for each in directory.iterdir()} <= {_LOCK}
    )


def _check_same_inputs(stored: StoredHistory, study: Study, facts: Facts, directory: Path) -> None:
    was = make_study(stored.study)
    options = [name for name, value in study if name not in _MAY_CHANGE and value != getattr(was, name)]
    if differing := f"options ({', '.join(options)})" if options else stored.differing_input(facts):
        raise Refused(
            f'the history in "{directory}" differs from this one in its {differing}',
            detail="Its commits cannot be drawn in one trend with new ones.",
            hint="Choose another --out, or go on as it began: `pagelab run` on its directory.",
        )


def _forget_skips(stored: StoredHistory, directory: Path) -> None:
    for entry in stored.commits:
        if entry.state == "skipped":
            if entry.run:
                remove_tree(run_directory(directory, entry.run))
            entry.state, entry.reason, entry.run = "untested", "", ""
