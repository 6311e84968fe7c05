"""Look at a workload once, untimed, before measuring it: its results, its plan, its counters, its length."""

import random
import re
from dataclasses import dataclass
from typing import Any

from pagelab.lab.bench import Bench, Job, WorkloadFailed, blamed_on
from pagelab.lab.sides.base import Observation


@dataclass(frozen=True)
class Survey:
    observations: list[Observation]
    can_rotate: bool
    warnings: list[str]

    @property
    def writes(self) -> bool:
        return any(observation.writes for observation in self.observations)

    @property
    def is_repeatable(self) -> bool:
        return all(observation.is_repeatable for observation in self.observations)

    @property
    def turn_seconds(self) -> float:
        """One operation on every side."""
        return sum(observation.seconds for observation in self.observations)


def stored_survey(fields: dict[str, Any]) -> Survey:
    observations = [Observation(**each) for each in fields["observations"]]
    return Survey(observations, fields["can_rotate"], fields["warnings"])


def survey_job(bench: Bench, job: Job, *, ignore_rows: bool) -> Survey:
    observations = [_observe(bench, job, position) for position in range(len(bench.variants))]
    workload = job.workload
    warnings = [] if ignore_rows else _check_rows(bench, job, observations)
    for variant, observation in zip(bench.variants, observations, strict=True):
        if workload.expect_plan not in observation.plan:
            warnings.append(
                f'The plan on "{variant.label}" has no {workload.expect_plan}: {observation.plan}.'
            )
        if names := ", ".join(observation.overridden_settings):
            warnings.append(
                f'On "{variant.label}", a SET in the workload, database or role overrides {names}.'
            )
    has_one_plan = len({observation.plan for observation in observations}) == 1
    if not has_one_plan:
        warnings.append("The plans differ, so this compares plans as well as variants.")
    if workload.kind == "sql" and not all(observation.is_repeatable for observation in observations):
        warnings.append("A second run fails or does other work, so it ran once a round, without a warm-up.")
    if workload.kind == "pgbench" and not (workload.builtin or workload.check):
        warnings.append("It ran as a pgbench script, so its rows and plans were not compared.")
    # A patch may change what initdb writes into the configuration, and that would travel with the data.
    configurations = {(template.directory / "postgresql.conf").read_bytes() for template in job.templates}
    can_rotate = (
        has_one_plan
        and len(set(map(_active_lines, configurations))) == 1
        and all(job.templates[0].holds_the_same_as(other) for other in job.templates[1:])
    )
    return Survey(observations, can_rotate, warnings)


def _active_lines(configuration: bytes) -> tuple[bytes, ...]:
    return tuple(re.findall(rb"(?m)^[ \t]*[^#\s].*", configuration))


def _observe(bench: Bench, job: Job, position: int) -> Observation:
    with bench.sides(job, random.Random(0), writes=True, only=position) as [side], blamed_on(side):
        return side.observe()


def _check_rows(bench: Bench, job: Job, observations: list[Observation]) -> list[str]:
    baseline = observations[0]
    for variant, observation in zip(bench.variants, observations, strict=True):
        if observation.rows != baseline.rows:
            if _observe(bench, job, 0).rows != baseline.rows:
                return ["Its results change from run to run, so they were not compared between the sides."]
            raise WorkloadFailed(
                variant.label,
                f"it returns different rows from the baseline: {observation.rows_summary} against "
                f"{baseline.rows_summary}. If that is expected, add --ignore-rows",
            )
    return []
