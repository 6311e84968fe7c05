"""Measure one commit against the reference, and remove its build and its data afterwards."""

import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab.base.files import digest_of, remove_tree
from pagelab.base.home import cache_directory
from pagelab.base.in_use import claimed, holding
from pagelab.build import remove_build
from pagelab.errors import Refused, ServerFailed
from pagelab.lab.analysis.result_types import Failure, Run
from pagelab.lab.commits.failures import COMMIT_FAILURES, reason_to_skip
from pagelab.lab.commits.history.store import REFERENCE, Entry, StoredHistory, run_directory
from pagelab.lab.experiment import run_experiment, set_up
from pagelab.lab.rounds.preparation import open_workspace
from pagelab.lab.rounds.server_group import WorkloadFailed
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import MAX_ROUNDS, MIN_ROUNDS, Study
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build, list_builds

DEFAULT_ROUNDS = 10  # Counts of instructions need only the least number.


class CommitMeasurer:
    def __init__(self, stored: StoredHistory, study: Study, directory: Path) -> None:
        self._stored, self._study, self._directory = stored, study, directory
        self._reference = stored.commits[0]

    def prepare_reference(self) -> None:
        """Build the reference and load its data. Both stay held, and so survive the commits' clean-up."""
        try:
            with open_workspace() as workspace:
                ready = set_up(self._study_of(self._spec(self._reference, REFERENCE)), workspace)
                for workload in ready.workloads:
                    if not workload.dataset.cluster:  # A copy of the user's cluster is never cached.
                        workspace.load(ready.variants, workload, ready.tunings[workload.label].given)
        except WorkloadFailed as failure:
            raise self._at_the_reference(failure.cause, failure.log) from None
        except COMMIT_FAILURES as error:
            message = f"at the reference, {self._reference.short}, {error.message}"
            raise type(error)(message, detail=error.detail, hint=error.hint) from None

    def measure(self, entry: Entry) -> None:
        """Measure a commit or skip it, and store that. A run that was interrupted starts over."""
        name = self._unused_name(entry)
        directory = run_directory(self._directory, name)
        remove_tree(directory)
        with self._temporary_build(entry):
            try:
                run = self._compare(entry, directory)
            except COMMIT_FAILURES as error:
                entry.state, entry.reason = "skipped", reason_to_skip(error)
                remove_tree(directory)
            else:
                self._check_reference(run.failures)
                entry.state, entry.run = "measured" if run.results else "skipped", name
                entry.reason = "\n".join(f"{each.label} failed: {each.cause}" for each in run.failures)
                for result in run.results:
                    change = f"{result.change_percent:+.2f}%"
                    report_progress(Notice(f"{entry.short}, {result.measured_label}: {change}"))
        if entry.state == "skipped":
            report_progress(Notice(f"Skipping {entry.short}: {entry.reason}"))

    def remove_own_builds(self) -> None:
        """Remove the builds that this history made. One that is in use is left for the next time."""
        for commit in list(self._stored.own_builds):
            with suppress(Refused):
                for build in _builds_of(commit):
                    remove_build(build.name)
                self._stored.own_builds.remove(commit)
        self._stored.save(self._directory)

    @contextmanager
    def _temporary_build(self, entry: Entry) -> Iterator[None]:
        """Remove the commit's build and data when the block ends, unless the user had built it before.

        The history is saved then too, with what the block has found.
        """
        data = Path(cache_directory(), "data")
        data_before, is_own = set(data.glob("*")), not _builds_of(entry.commit)
        if is_own:
            self._stored.own_builds.append(entry.commit)  # After a kill, the next run removes it.
            self._stored.save(self._directory)
        try:
            with holding():
                yield
        finally:
            self.remove_own_builds()
            for record in data.glob("*/contents.json") if is_own else ():
                if record.parent not in data_before:
                    _discard_data(record)

    def _compare(self, entry: Entry, directory: Path) -> Run:
        study = self._study_of(self._spec(self._reference, REFERENCE), self._spec(entry, entry.short))
        # Each commit gets new code layouts, also of the reference, so that their errors are independent.
        seed = int(digest_of([self._stored.seed, entry.commit]), 16)
        rounds = None if study.budget else study.rounds or self._default_rounds()

        def plan(store: RunStore) -> int:
            """Never stop because of a result, which would bias it."""
            seconds = store.round_seconds()
            if not study.budget or len(seconds) < MIN_ROUNDS:
                return rounds or MIN_ROUNDS
            return min(int(study.budget / statistics.fmean(seconds)), MAX_ROUNDS)

        return run_experiment(
            study.model_copy(update={"seed": seed, "rounds": rounds}), directory, None, plan=plan
        )

    def _default_rounds(self) -> int:
        only_counts = set(self._study.measure) == {"instructions"} and not self._study.metric
        return MIN_ROUNDS if only_counts else DEFAULT_ROUNDS

    def _unused_name(self, entry: Entry) -> str:
        """A commit that comes back after a rewrite may find its name inherited by another."""
        used, name = {each.run for each in (*self._stored.commits, *self._stored.dropped)}, entry.short
        while name in used:
            name += "+"
        return name

    def _check_reference(self, failures: tuple[Failure, ...]) -> None:
        for failure in failures:
            if failure.variant == REFERENCE:
                raise self._at_the_reference(f"{failure.label} failed: {failure.cause}", failure.log)

    def _at_the_reference(self, cause: str, log: str) -> ServerFailed:
        hint = "No commit can be measured without the reference. Mend that, and run the command again."
        return ServerFailed(f"at the reference, {self._reference.short}, {cause}", detail=log, hint=hint)

    def _spec(self, entry: Entry, label: str) -> str:
        return f"source={self._stored.repository}@{entry.commit},name={label}"

    def _study_of(self, *variants: str) -> Study:
        return self._study.model_copy(update={"variants": variants})


def _builds_of(commit: str) -> list[Build]:
    return [build for build in list_builds() if f"@{commit}" in build.spec]


def _discard_data(record: Path) -> None:
    """Delete a loaded cluster from the cache, unless a running pagelab holds it."""
    with claimed(record.parent) as is_unused:
        if is_unused:
            record.unlink(missing_ok=True)  # Without its record, a half-deleted cluster is never used.
            shutil.rmtree(record.parent, ignore_errors=True)
            record.parent.with_suffix(".lock").unlink(missing_ok=True)
