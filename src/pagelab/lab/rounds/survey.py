"""Run a workload untimed before measuring it, to learn its results, plan, counters and duration."""

import random
import re
from collections.abc import Callable
from dataclasses import replace

from pagelab.lab.analysis.changes import is_repeated, notable_counters
from pagelab.lab.data.datasets import Template
from pagelab.lab.load.answers import ROWS_DIFFER, Answers, compare_answers
from pagelab.lab.rounds.server_group import Job, ServerGroup, WorkloadFailed, failures_of
from pagelab.lab.runs.facts import Observation, Survey

_MOST_RECOUNTS = 3
_VARYING_PARTS_NAMED = 3
_MOST_BASELINE_RUNS = 8
_SEEDS_TO_CONFIRM = (0.1, 0.2)
_ORDER_HINT = (
    "Its tables may hold their rows in another order. That changes the result of string_agg() or LIMIT, and "
    "which row gets which random() number in the setup. If so, add ORDER BY to that query or aggregate. "
)


def survey_job(
    servers: ServerGroup, job: Job, load_again: Callable[[], Template], *, ignore_rows: bool
) -> Survey:
    """Survey a workload on every side. `load_again` loads the baseline's data a second time."""
    observations = _observe(servers, job)
    workload = job.workload
    warnings = _check_settings(servers, job, observations)
    warnings += [] if ignore_rows or workload.log else _check_answers(servers, job, load_again)
    for variant, observation in zip(servers.variants, observations, strict=True):
        if workload.expect_plan not in observation.plan:
            warnings.append(
                f'The plan on "{variant.label}" has no {workload.expect_plan}: {observation.plan}.'
            )
    has_one_plan = len({observation.plan for observation in observations}) == 1
    if not has_one_plan:
        warnings.append("The plans differ, so part of the change may come from the plan.")
    if workload.kind == "sql" and not all(observation.is_repeatable for observation in observations):
        warnings.append(
            "A repeat fails or does different work, so the workload ran once a round, without a warm-up."
        )
    if any(template.is_from_earlier_edit for template in job.templates):
        warnings.append(
            "The data was loaded before the last edit, with the same pages as the baseline's. "
            "If that edit changes what the setup stores, commit it and give source=REPO@HEAD."
        )
    # A patch may change what initdb writes into the configuration, and that would travel with the data.
    configurations = {(template.directory / "postgresql.conf").read_bytes() for template in job.templates}
    can_rotate = (
        has_one_plan
        and len(set(map(_active_lines, configurations))) == 1
        and all(job.templates[0].holds_the_same_as(other) for other in job.templates[1:])
    )
    recounts = _recount(servers, job, observations)
    return Survey(observations=observations, can_rotate=can_rotate, warnings=warnings, recounts=recounts)


def _active_lines(configuration: bytes) -> tuple[bytes, ...]:
    return tuple(re.findall(rb"(?m)^[ \t]*[^#\s].*", configuration))


def _observe(servers: ServerGroup, job: Job) -> list[Observation]:
    observations = []
    for position in range(len(servers.variants)):
        with servers.running(job, random.Random(0), writes=True, only=position) as [side], failures_of(side):
            observations.append(side.client.observe())
    return observations


def _recount(servers: ServerGroup, job: Job, observations: list[Observation]) -> list[list[dict[str, float]]]:
    """Measure again the counters that differ between variants, to prove them exact or bound their noise."""
    counts = [[observation.counters for observation in observations]]
    names = {name for old in counts[0] for new in counts[0] for name in notable_counters(old, new)}
    while names and len(counts) <= _MOST_RECOUNTS:
        counts.append([observation.counters for observation in _observe(servers, job)])
        names = {name for name in names for side in zip(*counts, strict=True) if not is_repeated(name, side)}
    return counts[1:]


def _check_settings(servers: ServerGroup, job: Job, observations: list[Observation]) -> list[str]:
    warnings = []
    for variant, observation in zip(servers.variants, observations, strict=True):
        for name in observation.overridden_settings:
            asked = {each.spec.settings.get(name) for each in servers.variants}
            # A log's SET is what the application does, so the verdict holds for that application.
            if (len(asked) > 1 or name in job.workload.point) and not job.workload.log:
                raise WorkloadFailed(
                    variant.label,
                    f"a SET in the workload overrides {name}, which this run compares. Remove the SET",
                )
        if names := ", ".join(observation.overridden_settings):
            warnings.append(f'On "{variant.label}", a SET in the workload overrides {names}.')
    return warnings


def _check_answers(servers: ServerGroup, job: Job, load_again: Callable[[], Template]) -> list[str]:
    """Fail unless every side returns and writes the same as the baseline, where its own runs agree."""
    tables: set[str] = set()  # Those that any side has written to.

    def answer(position: int, on: Job = job, seed: float = 0) -> Answers:
        with servers.running(on, random.Random(0), writes=True, only=position) as [side], failures_of(side):
            answers = side.client.answer(tables, seed)
        tables.update(name for name, each in answers.items() if each.is_table)
        return answers

    sides = [answer(position) for position in range(len(servers.variants))]
    baseline, *others = [each if tables <= each.keys() else answer(at) for at, each in enumerate(sides)]
    baseline_runs = [baseline]
    varying: dict[str, None] = {}
    for position, answers in enumerate(others, 1):
        seeds = list(_SEEDS_TO_CONFIRM)
        while (found := compare_answers(baseline_runs, answers)).difference:
            # A difference may come from the clock, in the workload or in the setup. It may also come from
            # random(), whose numbers reach other rows where the rows lie in another order. Other seeds come
            # last, so that random values are still compared if the clock explains the difference.
            if (runs := len(baseline_runs)) < _MOST_BASELINE_RUNS:
                on = replace(job, templates=[load_again(), *job.templates[1:]]) if runs == 2 else job
                baseline_runs.append(answer(0, on, seed=max(runs - 2, 0) / 100))
            elif found.may_be_chance and seeds:
                answers = answer(position, seed=seeds.pop())
            else:
                has_same_pages = job.templates[0].holds_the_same_as(job.templates[position])
                raise WorkloadFailed(
                    servers.variants[position].label,
                    f"{ROWS_DIFFER}: {found.difference}. {'' if has_same_pages else _ORDER_HINT}"
                    "If the difference is expected, add --ignore-rows",
                )
        varying |= dict.fromkeys(found.varying)
    if not varying or job.workload.builtin:  # pgbench's own scripts are known to record the time.
        return []
    named = ", ".join(list(varying)[:_VARYING_PARTS_NAMED])
    more = f" and {len(varying) - _VARYING_PARTS_NAMED} more" if len(varying) > _VARYING_PARTS_NAMED else ""
    return [
        f"The sides' rows agree, except for what also varies between runs of the baseline: {named}{more}."
    ]
