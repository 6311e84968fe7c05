"""Look at a workload, untimed, before measuring it: its results, its plan, its counters, its length."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pagelab.lab.analysis.changes import is_repeated, notable_counters
from pagelab.lab.data.datasets import Template
from pagelab.lab.load.answers import Answers, compare_answers
from pagelab.lab.load.side import Observation
from pagelab.lab.rounds.servers import Bench, Job, WorkloadFailed, blamed_on

_MOST_RECOUNTS = 3
_UNSTEADY_PARTS_NAMED = 3


@dataclass(frozen=True)
class Survey:
    observations: list[Observation]
    can_rotate: bool
    warnings: list[str]
    recounts: list[list[dict[str, float]]] = field(default_factory=list)  # Each has every side's counters.

    @property
    def writes(self) -> bool:
        return any(observation.writes for observation in self.observations)

    @property
    def is_repeatable(self) -> bool:
        return all(observation.is_repeatable for observation in self.observations)

    @property
    def turn_seconds(self) -> float:
        """The time of one operation on every side."""
        return sum(observation.seconds for observation in self.observations)


def stored_survey(fields: dict[str, Any]) -> Survey:
    """The first release also stored digests of the rows, which nothing needs after the survey."""
    observations = [
        Observation(**{key: value for key, value in each.items() if not key.startswith("rows")})
        for each in fields["observations"]
    ]
    return Survey(observations, fields["can_rotate"], fields["warnings"], fields.get("recounts", []))


def survey_job(bench: Bench, job: Job, load_again: Callable[[], Template], *, ignore_rows: bool) -> Survey:
    """`load_again` makes the baseline's data a second time."""
    observations = _observe(bench, job)
    workload = job.workload
    warnings = _check_settings(bench, job, observations)
    warnings += [] if ignore_rows else _check_answers(bench, job, load_again)
    for variant, observation in zip(bench.variants, observations, strict=True):
        if workload.expect_plan not in observation.plan:
            warnings.append(
                f'The plan on "{variant.label}" has no {workload.expect_plan}: {observation.plan}.'
            )
    has_one_plan = len({observation.plan for observation in observations}) == 1
    if not has_one_plan:
        warnings.append("The plans differ, so this compares plans as well as variants.")
    if workload.kind == "sql" and not all(observation.is_repeatable for observation in observations):
        warnings.append("A second run fails or does other work, so it ran once a round, without a warm-up.")
    # A patch may change what initdb writes into the configuration, and that would travel with the data.
    configurations = {(template.directory / "postgresql.conf").read_bytes() for template in job.templates}
    can_rotate = (
        has_one_plan
        and len(set(map(_active_lines, configurations))) == 1
        and all(job.templates[0].holds_the_same_as(other) for other in job.templates[1:])
    )
    return Survey(observations, can_rotate, warnings, _recount(bench, job, observations))


def _active_lines(configuration: bytes) -> tuple[bytes, ...]:
    return tuple(re.findall(rb"(?m)^[ \t]*[^#\s].*", configuration))


def _observe(bench: Bench, job: Job) -> list[Observation]:
    observations = []
    for position in range(len(bench.variants)):
        with bench.sides(job, random.Random(0), writes=True, only=position) as [side], blamed_on(side):
            observations.append(side.observe())
    return observations


def _recount(bench: Bench, job: Job, observations: list[Observation]) -> list[list[dict[str, float]]]:
    """Count again where the sides differ: once to see whether that is exact, and more for an interval."""
    counts = [[observation.counters for observation in observations]]
    names = {name for old in counts[0] for new in counts[0] for name in notable_counters(old, new)}
    while names and len(counts) <= _MOST_RECOUNTS:
        counts.append([observation.counters for observation in _observe(bench, job)])
        names = {name for name in names for side in zip(*counts, strict=True) if not is_repeated(name, side)}
    return counts[1:]


def _check_settings(bench: Bench, job: Job, observations: list[Observation]) -> list[str]:
    warnings = []
    for variant, observation in zip(bench.variants, observations, strict=True):
        for name in observation.overridden_settings:
            asked = {each.spec.settings.get(name) for each in bench.variants}
            if len(asked) > 1 or name in job.workload.point:
                raise WorkloadFailed(
                    variant.label,
                    f"a SET in the workload overrides {name}, which this run compares. Remove the SET",
                )
        if names := ", ".join(observation.overridden_settings):
            warnings.append(f'On "{variant.label}", a SET in the workload overrides {names}.')
    return warnings


def _check_answers(bench: Bench, job: Job, load_again: Callable[[], Template]) -> list[str]:
    """Fail unless every side returns and writes what the baseline does, as far as the baseline is steady."""
    tables: set[str] = set()  # Those that any side has written to.

    def answer(position: int, on: Job = job) -> Answers:
        with bench.sides(on, random.Random(0), writes=True, only=position) as [side], blamed_on(side):
            answers = side.answer(tables)
        tables.update(name for name, each in answers.items() if each.is_table)
        return answers

    sides = [answer(position) for position in range(len(bench.variants))]
    baseline, *others = [each if tables <= each.keys() else answer(at) for at, each in enumerate(sides)]
    baseline_runs = [baseline]
    unsteady: dict[str, None] = {}
    # A difference may come from the clock: in the workload, or in the setup that made each side's data.
    repeats = [
        lambda: answer(0),
        lambda: answer(0, replace(job, templates=[load_again(), *job.templates[1:]])),
    ]
    for variant, answers in zip(bench.variants[1:], others, strict=True):
        while (found := compare_answers(baseline_runs, answers)).difference:
            if not repeats:
                raise WorkloadFailed(
                    variant.label,
                    f"its rows differ from the baseline's: {found.difference}. "
                    "If that is expected, add --ignore-rows",
                )
            baseline_runs.append(repeats.pop(0)())
        unsteady |= dict.fromkeys(found.unsteady)
    if not unsteady or job.workload.builtin:  # pgbench's own scripts are known to record the time.
        return []
    named = ", ".join(list(unsteady)[:_UNSTEADY_PARTS_NAMED])
    more = f" and {len(unsteady) - _UNSTEADY_PARTS_NAMED} more" * (len(unsteady) > _UNSTEADY_PARTS_NAMED)
    return [
        f"The sides' rows agree, except for what also varies between runs of the baseline: {named}{more}."
    ]
