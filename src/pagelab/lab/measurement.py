"""The measuring part of a run: load, survey, rounds. A workload that fails drops out; the rest go on."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from pagelab.errors import ServerFailed
from pagelab.lab.bench import Bench, Job, WorkloadFailed
from pagelab.lab.datasets import Templates
from pagelab.lab.machine import Presence
from pagelab.lab.rounds import Pace, choose_pace, measure
from pagelab.lab.settings import Tuning
from pagelab.lab.sides.base import Observation
from pagelab.lab.store import RunStore
from pagelab.lab.study import MAX_ROUNDS, MIN_ROUNDS, Study
from pagelab.lab.survey import Survey, survey_job
from pagelab.lab.workload import Workload
from pagelab.progress import Notice, Progress, Step
from pagelab.units import format_seconds

# Without layouts to average over, far fewer rounds give an answer.
DEFAULT_BUDGET_SECONDS, DEFAULT_BUDGET_SECONDS_FOR_ONE_BINARY = 120, 25


class Measurement:
    def __init__(
        self, study: Study, store: RunStore, bench: Bench, presence: Presence, progress: Progress
    ) -> None:
        self._study, self._store, self._bench = study, store, bench
        self._presence, self._progress = presence, progress
        self._layouts_differ = len({variant.install.identity for variant in bench.variants}) > 1
        default = DEFAULT_BUDGET_SECONDS if self._layouts_differ else DEFAULT_BUDGET_SECONDS_FOR_ONE_BINARY
        self._budget_seconds = study.budget or default
        self._jobs: dict[str, Job] = {}
        self._surveys: dict[str, Survey] = {}
        self._said: set[str] = set()

    def run(self, workloads: list[Workload], tunings: dict[str, Tuning], templates: Templates) -> None:
        self._look_for_other_runs()
        failed = self._store.get("failures", {})
        remaining = [workload for workload in workloads if workload.label not in failed]
        for done, workload in enumerate(remaining):
            with self._may_fail(workload.label):
                self._progress(Step(f"Preparing {workload.label}", done, len(remaining)))
                self._prepare(workload, tunings[workload.label], templates)
        self._run_rounds(self._paces())
        self._store.put(is_complete=True)

    def _prepare(self, workload: Workload, tuning: Tuning, templates: Templates) -> None:
        loaded = []
        for variant, settings in zip(self._bench.variants, tuning.given, strict=True):
            try:
                loaded.append(templates.loaded(workload.dataset, variant, settings))
            except ServerFailed as error:
                raise WorkloadFailed(variant.label, error.message, error.detail) from None
        label = workload.label
        job = Job(workload, tuning.given, loaded)
        if stored := self._store.get("surveys", {}).get(label):
            survey = Survey(
                **stored | {"observations": [Observation(**each) for each in stored["observations"]]}
            )
        else:
            self._bench.on_waiting = lambda seconds: self._check_length(
                label, seconds * len(loaded), "so far"
            )
            survey = survey_job(self._bench, job, ignore_rows=self._study.ignore_rows)
            self._bench.on_waiting = lambda _: None
            self._store.add_entry("surveys", label, asdict(survey))
        self._check_length(label, survey.turn_seconds, "in all")
        self._jobs[label], self._surveys[label] = job, survey

    def _check_length(self, label: str, turn_seconds: float, so_far: str) -> None:
        least_seconds = 2 * turn_seconds * MIN_ROUNDS  # A warm-up and a timed turn.
        if not self._study.rounds and least_seconds > self._budget_seconds:
            self._warn(
                f"too long: {label}",
                f"{label} is too long for a budget of {format_seconds(self._budget_seconds)}: one operation "
                f"on each side takes {format_seconds(turn_seconds)} {so_far}, so even {MIN_ROUNDS} rounds "
                f"take {format_seconds(least_seconds)} or more. Use less data, or raise --budget.",
            )

    def _paces(self) -> dict[str, Pace]:
        """Kept with the run, so that its rounds stay alike when it is resumed."""
        budget = float("inf") if self._study.rounds else self._budget_seconds
        paces = {
            label: choose_pace(survey, len(self._surveys), budget, layouts_differ=self._layouts_differ)
            for label, survey in self._surveys.items()
        }
        paces |= {label: Pace(*turns) for label, turns in self._store.get("paces", {}).items()}
        self._store.put(paces=paces)
        return paces

    def _run_rounds(self, paces: dict[str, Pace]) -> None:
        seconds = self._store.round_seconds()
        while self._jobs and len(seconds) < (planned := self._planned_rounds(seconds)):
            number = len(seconds)
            started = time.monotonic()
            # Each round has its own seed, so a resumed run goes on as it would have.
            rng = random.Random(f"{self._store.get('seed')} {number}")
            self._bench.relink(rng)
            samples = {}
            for done, label in enumerate(rng.sample(list(self._jobs), len(self._jobs))):
                self._show(number + done / max(len(self._jobs), done + 1), planned, seconds)
                with self._may_fail(label):
                    samples[label] = measure(
                        self._bench, self._jobs[label], self._surveys[label], paces[label], number, rng
                    )
            self._look_for_other_runs()
            seconds.append(time.monotonic() - started)
            self._store.add_round(number, seconds[-1], samples)

    def _planned_rounds(self, seconds: list[float]) -> int:
        """Decided by the clock alone. Stopping when a result looks good would fake results."""
        if self._study.rounds or len(seconds) < MIN_ROUNDS:
            return self._study.rounds or MIN_ROUNDS
        if sum(seconds) >= self._budget_seconds:  # The machine has slowed down since.
            return len(seconds)
        return min(
            max(int(self._budget_seconds / statistics.median(seconds[:MIN_ROUNDS])), MIN_ROUNDS), MAX_ROUNDS
        )

    def _show(self, rounds_done: float, planned: int, seconds: list[float]) -> None:
        if not self._study.rounds and len(seconds) < MIN_ROUNDS:
            step = Step(
                "Measuring", sum(seconds), self._budget_seconds, max(self._budget_seconds - sum(seconds), 0)
            )
        else:
            left = (planned - rounds_done) * statistics.fmean(seconds) if seconds else None
            step = Step(f"Measuring {planned} rounds", rounds_done, planned, left)
        self._progress(step)

    def _look_for_other_runs(self) -> None:
        if others := ", ".join(map(str, self._presence.others())):
            self._warn(
                "other run",
                f"Another pagelab run (process {others}) was measuring on this machine at the same time, "
                "which adds noise to both.",
            )

    def _warn(self, topic: str, text: str) -> None:
        """Said once, at once; the latest wording becomes a footnote."""
        if topic not in self._said:
            self._said.add(topic)
            self._progress(Notice(text))
        if self._store.get("warnings").get(topic) != text:
            self._store.add_entry("warnings", topic, text)

    @contextmanager
    def _may_fail(self, label: str) -> Iterator[None]:
        try:
            yield
        except WorkloadFailed as failure:
            self._jobs.pop(label, None)
            self._store.add_entry(
                "failures", label, {"variant": failure.variant, "cause": failure.cause, "log": failure.log}
            )
            self._progress(Notice(f'{label} failed on "{failure.variant}": {failure.cause}'))
