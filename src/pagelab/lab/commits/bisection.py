"""Bisect the commits of a repository. Each comparison is stored as a run of its own, under steps/.

The search depends only on those runs, so it resumes by starting over and reusing the finished ones.
"""

import contextlib
import math
from collections import Counter
from pathlib import Path

from pagelab.base.files import digest_of
from pagelab.build import Revision, find_commit, is_ancestor, revisions
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import Run
from pagelab.lab.analysis.run_summary import worsenings
from pagelab.lab.analysis.statistics import Estimate
from pagelab.lab.commits.failures import COMMIT_FAILURES, reason_to_skip
from pagelab.lab.commits.search import (
    FIRST_ROUNDS,
    CommitRange,
    Purpose,
    SearchResult,
    StoppingRule,
    UnusableCommit,
    search,
)
from pagelab.lab.commits.summary import read_step, step_directory, summarise_bisection
from pagelab.lab.experiment import opening_facts, run_experiment, set_up
from pagelab.lab.rounds.preparation import open_workspace
from pagelab.lab.rounds.remote.scheduler import Scheduler
from pagelab.lab.runs.facts import StoredCommit
from pagelab.lab.runs.store import RunStore, holds_run, open_run
from pagelab.lab.study.measures import measures_of
from pagelab.lab.study.model import MAX_ROUNDS, BisectEnds, Study
from pagelab.lab.study.workload_files import resolve_workloads
from pagelab.progress import Notice, report_progress, steps_prefixed

DEFAULT_BUDGET_SECONDS = 300  # Each comparison gets this budget.


def pinned_history(history: BisectEnds) -> BisectEnds:
    repository = Path(history.repository).expanduser().absolute()
    good, bad = (find_commit(repository, name) for name in (history.good, history.bad))
    if good == bad or not is_ancestor(repository, good, bad):
        raise Refused(
            f'"{history.good}" is not an ancestor of "{history.bad}"',
            hint="Give the older, faster commit first. For two branches, start from their `git merge-base`.",
        )
    return BisectEnds(repository=str(repository), good=good, bad=bad)


def run_bisection(study: Study, directory: Path, scheduler: Scheduler | None) -> Run:
    with contextlib.chdir(study.directory):
        commits, workloads = _Commits(study), resolve_workloads(study)
        if not holds_run(directory):  # Check first, so that a refusal leaves no run directory.
            commits.check_ends()
        with open_run(directory, writing=True) as store:
            with open_workspace() as workspace:
                facts = opening_facts(study, workloads, workspace)
            facts.commits = [StoredCommit(**each._asdict()) for each in commits.chain]
            store.start_or_resume(facts)
            store.facts.study = facts.study
            store.save_facts()
            budget = math.inf if study.rounds else study.budget or DEFAULT_BUDGET_SECONDS
            findings = search(
                CommitRange(0, len(commits.chain) - 1, tuple(each.label for each in workloads)),
                _Steps(commits, store, scheduler),
                StoppingRule(study.rounds or FIRST_ROUNDS, study.margin, budget),
            )
            store.facts.warnings, store.facts.is_complete = _undecided_warnings(findings, commits.chain), True
            store.save_facts()
            return summarise_bisection(store)


def _undecided_warnings(findings: SearchResult, chain: list[Revision]) -> dict[str, str]:
    texts = (
        f"From {chain[old].short} to {chain[new].short}, {label} changed by {found.change:+.1f}% and perhaps "
        f"by {found.high:+.1f}% when the rounds ran out. Those commits were not searched."
        for (old, new, (label,)), found in findings.undecided
    )
    return {text: text for text in texts}


class _Commits:
    """The commits from the good one to the bad one, along first parents."""

    def __init__(self, study: Study) -> None:
        assert study.bisect is not None
        self._study = study
        self._repository, good, bad = Path(study.bisect.repository), study.bisect.good, study.bisect.bad
        after = revisions(self._repository, f"{good}..{bad}")
        # If the good commit came in by a merge, the first parents before that merge do not have it.
        while not is_ancestor(self._repository, good, after[0].commit):
            del after[0]
        self.chain = [*revisions(self._repository, "--max-count=1", good), *after]
        self._usable: set[int] = set()
        if self.chain[0].tree == self.chain[-1].tree:
            raise Refused("the good and the bad commit have the same files", hint="Check the two names.")

    def study_of(self, *positions: int, **changes: object) -> Study:
        chosen = [self.chain[position] for position in positions]
        variants = tuple(f"source={self._repository}@{each.commit},name={each.short}" for each in chosen)
        plain = {"variants": variants, "bisect": None, "profile": False}
        return self._study.model_copy(update=plain | changes)

    @property
    def wants_profiles(self) -> bool:
        return self._study.profile

    def check(self, position: int) -> None:
        """Raise an error unless this commit builds and starts, on a new cluster of its own."""
        if position not in self._usable:
            revision = self.chain[position]
            report_progress(Notice(f"Trying {revision.short} {revision.subject}"))
            with open_workspace() as workspace:
                set_up(self.study_of(position), workspace)
            self._usable.add(position)

    def check_ends(self) -> None:
        for name, position in (("good", 0), ("bad", len(self.chain) - 1)):
            try:
                self.check(position)
            except COMMIT_FAILURES as error:
                message = f"at the {name} commit, {self.chain[position].short}, {error.message}"
                raise type(error)(message, detail=error.detail, hint=error.hint) from None


class _Steps:
    def __init__(self, commits: _Commits, store: RunStore, scheduler: Scheduler | None) -> None:
        self._commits, self._store, self._scheduler = commits, store, scheduler

    def compare(
        self, span: CommitRange, rule: StoppingRule, purpose: Purpose, middle: int | None
    ) -> dict[str, Estimate]:
        chain = self._commits.chain
        old, new = chain[span.old], chain[span.new]
        if middle is not None and chain[middle].commit in self._store.facts.skipped:
            raise UnusableCommit
        if old.tree == new.tree:
            return {}
        name = f"{purpose}-{old.short}-{new.short}"
        is_new = name not in self._store.facts.steps
        wants_profiles = purpose == "confirm" and self._commits.wants_profiles
        if is_new and middle is not None:
            self._check(middle)
        if is_new or wants_profiles:
            self._measure(name, span, rule, wants_profiles)
            self._store.facts.steps[name] = {"purpose": purpose, "old": old.commit, "new": new.commit}
            self._store.save_facts()
        run = read_step(self._store, name)
        for failure in run.failures:
            if middle is not None and failure.variant == chain[middle].short:
                raise self._skip(middle, f"{failure.label} failed: {failure.cause}")
        for result in run.results:
            interval = f"{result.low_percent:+.1f} to {result.high_percent:+.1f}"
            change = f"{result.change_percent:+.1f}% ({interval}) in {result.rounds} rounds"
            report_progress(Notice(f"{old.short}..{new.short}, {result.measured_label}: {change}"))
        return {
            label: rule.most_suspect(each.worsening for each in run.results if each.label == label)
            for label in dict.fromkeys(result.label for result in run.results)
        }

    def _measure(self, name: str, span: CommitRange, rule: StoppingRule, wants_profiles: bool) -> None:
        def plan(step: RunStore) -> int:
            measures = Counter(
                (each.name, each.case) for each in step.facts.workloads.values() for _ in measures_of(each)
            )
            comparisons = rule.comparisons * max(measures.values())
            self._store.facts.has_steps, step.facts.comparisons = True, comparisons
            self._store.save_facts()
            step.save_facts()
            return rule.rounds_wanted(
                lambda rounds: worsenings(step, rounds, comparisons), step.round_seconds()
            )

        study = self._commits.study_of(
            span.old,
            span.new,
            rounds=min(rule.first_rounds << (rule.looks - 1), MAX_ROUNDS),
            budget=None,
            profile=wants_profiles,
            seed=int(digest_of([self._store.facts.seed, name]), 16),  # Each step gets new code layouts.
        )
        directory = step_directory(self._store, name)
        with steps_prefixed(f"{name}: "):
            run_experiment(study, directory, self._scheduler, only=span.workloads, plan=plan)

    def _check(self, position: int) -> None:
        try:
            self._commits.check(position)
        except COMMIT_FAILURES as error:
            raise self._skip(position, reason_to_skip(error)) from None

    def _skip(self, position: int, reason: str) -> UnusableCommit:
        revision = self._commits.chain[position]
        self._store.facts.skipped[revision.commit] = reason
        self._store.save_facts()
        report_progress(Notice(f"Skipping {revision.short}: {reason}"))
        return UnusableCommit()
