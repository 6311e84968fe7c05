"""Load the data, survey the workloads and run the rounds. If a workload fails, the others continue."""

import functools
import itertools
import statistics
from collections.abc import Callable

from pagelab.base.units import format_seconds
from pagelab.lab.analysis.count_looks import next_look
from pagelab.lab.analysis.looks import moments_passed
from pagelab.lab.analysis.run_summary import look_at
from pagelab.lab.rounds.preparation import Workspace
from pagelab.lab.rounds.round import OnProgress, RoundRunner, Task, TurnCounts, choose_turn_counts
from pagelab.lab.rounds.server_group import Job, ServerGroup, WorkloadFailed
from pagelab.lab.rounds.survey import survey_job
from pagelab.lab.runs.facts import StoredFailure, Survey
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import MAX_ROUNDS, MIN_ROUNDS, Study
from pagelab.lab.study.settings import Tuning
from pagelab.lab.study.workload import Workload
from pagelab.progress import Notice, Step, report_progress

# Without layouts to average over, far fewer rounds give an answer.
DEFAULT_BUDGET_SECONDS, DEFAULT_BUDGET_SECONDS_FOR_ONE_BINARY = 120, 25
_PAIRS_IN_A_DEFAULT_BUDGET = 7  # `quick` has this many pairs of a workload and a variant.

Plan = Callable[[RunStore], int]  # It returns the total number of rounds wanted, given those so far.


class Measurement:
    def __init__(self, study: Study, store: RunStore, servers: ServerGroup) -> None:
        self._study, self._store, self._servers = study, store, servers
        self._facts = store.facts
        self._layouts_differ = len({variant.install.identity for variant in servers.variants}) > 1
        self._budget_seconds = study.budget or self._default_budget_seconds()
        self._announced: set[str] = set()

    def prepare(
        self, workloads: list[Workload], tunings: dict[str, Tuning], workspace: Workspace
    ) -> dict[str, Task]:
        ended = {*self._facts.failures, *self._facts.decided}
        remaining = [workload for workload in workloads if workload.label not in ended]
        surveyed: dict[str, tuple[Job, Survey]] = {}
        for done, workload in enumerate(remaining):
            report_progress(Step(f"Preparing {workload.label}", done, len(remaining)))
            try:
                job = workspace.load(self._servers.variants, workload, tunings[workload.label].given)
                surveyed[workload.label] = job, self._survey(job, workspace)
            except WorkloadFailed as failure:
                self._fail(workload.label, failure)
        turn_counts = self._turn_counts(surveyed)
        return {label: Task(job, survey, turn_counts[label]) for label, (job, survey) in surveyed.items()}

    def run(self, tasks: dict[str, Task], runner: RoundRunner, plan: Plan | None = None) -> None:
        """Run the rounds of `plan`, or else of --rounds, or else of the budget. Only that can end early."""
        may_end_early, plan = not (plan or self._study.rounds), plan or self._rounds_within_budget
        while missing := self._missing(planned := plan(self._store)):
            if may_end_early:
                self._drop_decided(tasks)
            if not tasks:
                break
            finished = runner.run_round(missing, tasks, self._display(planned))
            for label in finished.failures.keys() & tasks.keys():
                self._fail(label, finished.failures[label])
                del tasks[label]
            self.note_other_runs(finished.other_runs, finished.host)
            # Another host may have begun this round before a workload was decided.
            samples = {label: each for label, each in finished.samples.items() if label in tasks}
            records = {label: each for label, each in finished.records.items() if label in tasks}
            self._store.add_round(finished.number, finished.seconds, samples, finished.host, records)
        self._facts.is_complete = True
        self._store.save_facts()

    def note_other_runs(self, processes: list[int], host: str = "") -> None:
        if processes:
            self.warn(
                f"other run {host}".strip(),
                f"Another pagelab run (process {', '.join(map(str, processes))}) was measuring on "
                f"{host or 'this machine'} at the same time, which adds noise to both.",
            )

    def warn(self, topic: str, text: str) -> None:
        """Report a warning when its topic first comes up, and store its latest text as a footnote."""
        if topic not in self._announced:
            self._announced.add(topic)
            report_progress(Notice(text))
        self._facts.warnings[topic] = text
        self._store.save_facts()

    def _default_budget_seconds(self) -> float:
        usual = DEFAULT_BUDGET_SECONDS if self._layouts_differ else DEFAULT_BUDGET_SECONDS_FOR_ONE_BINARY
        if not (self._study.sweep or self._study.series):
            return usual
        pairs = len(self._facts.workloads) * (len(self._servers.variants) - 1)
        return usual * max(pairs / _PAIRS_IN_A_DEFAULT_BUDGET, 1)

    def _survey(self, job: Job, workspace: Workspace) -> Survey:
        label = job.workload.label
        if not (survey := self._facts.surveys.get(label)):
            sides = len(job.templates)
            self._servers.on_waiting = lambda seconds: self._check_length(label, seconds * sides, "so far")
            try:
                load_again = functools.partial(workspace.load_again, self._servers.variants[0], job)
                survey = survey_job(self._servers, job, load_again, ignore_rows=self._study.ignore_rows)
            finally:
                self._servers.on_waiting = lambda _: None
            self._facts.surveys[label] = survey
            self._store.save_facts()
        self._check_length(label, survey.turn_seconds, "in all")
        return survey

    def _check_length(self, label: str, turn_seconds: float, so_far: str) -> None:
        least_seconds = 2 * turn_seconds * MIN_ROUNDS  # A round has at least a warm-up and a timed turn.
        if not self._study.rounds and least_seconds > self._budget_seconds:
            self.warn(
                f"too long: {label}",
                f"{label} is too long for a budget of {format_seconds(self._budget_seconds)}: one operation "
                f"on each side takes {format_seconds(turn_seconds)} {so_far}, so even {MIN_ROUNDS} rounds "
                f"take {format_seconds(least_seconds)} or more. Use less data, or raise --budget.",
            )

    def _turn_counts(self, surveyed: dict[str, tuple[Job, Survey]]) -> dict[str, TurnCounts]:
        """Choose the turn counts and store them, so that a resumed run has rounds of the same length."""
        budget = float("inf") if self._study.rounds else self._budget_seconds
        turn_counts = {
            label: choose_turn_counts(job, survey, len(surveyed), budget, layouts_differ=self._layouts_differ)
            for label, (job, survey) in surveyed.items()
        }
        turn_counts |= {label: TurnCounts(*pair) for label, pair in self._facts.turn_counts.items()}
        self._facts.turn_counts = {
            label: (turns.warm_up_turns, turns.timed_turns) for label, turns in turn_counts.items()
        }
        self._store.save_facts()
        return turn_counts

    def _drop_decided(self, tasks: dict[str, Task]) -> None:
        """If a planned moment has come, look at the results, and stop measuring the decided workloads."""
        moments = moments_passed(sum(self._store.round_seconds()), self._budget_seconds)
        rounds, is_moment = len(self._store.round_seconds()), moments > self._facts.moments_passed

        def is_due(label: str) -> bool:
            if not tasks[label].job.workload.is_counted:
                return is_moment
            return rounds == next_look(rounds) and rounds not in self._facts.looks.get(label, ())

        if not (is_moment or any(map(is_due, tasks))):
            return
        looks = look_at(self._store, filter(is_due, tasks))
        for label, look in looks.items():
            self._facts.looks.setdefault(label, []).append(look.rounds)
            if look.is_decided:
                self._facts.decided.append(label)
                del tasks[label]
        self._facts.moments_passed = moments
        self._store.save_facts()
        for label, look in looks.items():
            if look.is_decided:
                report_progress(Notice(f"{label} is decided after {look.rounds} rounds."))

    def _missing(self, planned: int) -> list[int]:
        """Return the numbers of the rounds still to run. On several hosts, rounds end in any order."""
        done = self._store.round_numbers()
        unused = (number for number in itertools.count() if number not in done)
        return list(itertools.islice(unused, max(planned - len(done), 0)))

    def _rounds_within_budget(self, store: RunStore) -> int:
        """Return how many rounds fit the budget. They get shorter as workloads are decided."""
        seconds = store.round_seconds()
        if self._study.rounds or len(seconds) < MIN_ROUNDS:
            return self._study.rounds or MIN_ROUNDS
        seconds_left = max(self._budget_seconds - sum(seconds), 0)
        return min(len(seconds) + int(seconds_left / statistics.median(seconds[-MIN_ROUNDS:])), MAX_ROUNDS)

    def _display(self, planned: int) -> OnProgress:
        seconds = self._store.round_seconds()

        def show(share: float, hosts: int) -> None:
            if not self._study.rounds:
                budget = self._budget_seconds
                spent = min(sum(seconds) + share * sum(seconds[-1:]), budget)
                report_progress(Step("Measuring", spent, budget, (budget - spent) / hosts))
            else:
                done = len(seconds) + share
                left = (planned - done) * statistics.fmean(seconds) / hosts if seconds else None
                report_progress(Step(f"Measuring {planned} rounds", done, planned, left))

        return show

    def _fail(self, label: str, failure: WorkloadFailed) -> None:
        self._facts.failures[label] = StoredFailure(
            variant=failure.variant, cause=failure.cause, log=failure.log
        )
        self._store.save_facts()
        report_progress(Notice(f'{label} failed on "{failure.variant}" and is skipped. The report says why.'))
