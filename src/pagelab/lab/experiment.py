"""Run one comparison: check the request, record what is compared, measure it, and profile it."""

import contextlib
import datetime
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import Refused
from pagelab.lab.analysis.add_profiles import add_profiles, announce_missing_perf
from pagelab.lab.analysis.result_types import Run, SeriesStep
from pagelab.lab.analysis.run_summary import summarise
from pagelab.lab.bundle.inputs import InputKeeper, describe_source
from pagelab.lab.data.user_cluster import CONFIGURATION_NOTE
from pagelab.lab.meters.instructions.choice import check_countable
from pagelab.lab.rounds.machine import RunMarker, describe_machine
from pagelab.lab.rounds.measurement import Measurement, Plan
from pagelab.lab.rounds.preparation import Workspace, open_workspace
from pagelab.lab.rounds.remote.coordinator import RemoteRoundRunner
from pagelab.lab.rounds.remote.scheduler import Scheduler
from pagelab.lab.rounds.round import LocalRoundRunner
from pagelab.lab.rounds.server_group import ServerGroup
from pagelab.lab.runs.facts import Facts, StoredAxis, StoredSeriesStep, StoredTuning, StoredWorkload
from pagelab.lab.runs.samples import INSTRUCTIONS
from pagelab.lab.runs.store import RunStore, open_run
from pagelab.lab.study.differences import binary_warnings
from pagelab.lab.study.measures import timed_and_counted
from pagelab.lab.study.model import Study
from pagelab.lab.study.primary import check_selectors
from pagelab.lab.study.settings import Tuning
from pagelab.lab.study.sweeps import Sweep, forecast_counters
from pagelab.lab.study.variants import (
    Variant,
    describe_variant,
    parse_variants,
    prepare_variants,
    with_series,
)
from pagelab.lab.study.workload import Workload
from pagelab.progress import Notice, report_progress
from pagelab.server import check_copyable


class Experiment(NamedTuple):
    """A study with its builds made and its settings checked."""

    study: Study
    variants: list[Variant]
    series: list[SeriesStep]
    sweep: Sweep
    workloads: list[Workload]
    tunings: dict[str, Tuning]
    workspace: Workspace
    keeper: InputKeeper


def set_up(study: Study, workspace: Workspace, only: Collection[str] = ()) -> Experiment:
    """Build the variants and check the settings. If `only` names workloads, the others are left out."""
    sweep = Sweep(study)
    cluster = check_copyable(Path(study.from_cluster)) if study.from_cluster else None
    specs, series = with_series(parse_variants(study, cluster), study)
    sweep.check_variants(specs)
    check_selectors(study.primary, sweep.workloads, list(specs)[1:])
    check_countable(sweep.workloads)
    if study.profile and set(study.measure) != {INSTRUCTIONS}:
        announce_missing_perf()
    keeper = InputKeeper(study, specs.values(), sweep.workloads)
    variants = prepare_variants(specs)
    keeper.confirm(variants)
    chosen = (each for each in sweep.with_forecast_points(variants) if not only or each.label in only)
    workloads = [part for each in chosen for part in timed_and_counted(each)]
    tunings = workspace.tune(variants, workloads, sweep.check_settings)
    return Experiment(study, variants, series, sweep, workloads, tunings, workspace, keeper)


def run_experiment(
    study: Study,
    directory: Path,
    scheduler: Scheduler | None,
    *,
    only: Collection[str] = (),
    plan: Plan | None = None,
    place: Path | None = None,
) -> Run:
    with contextlib.chdir(study.directory), open_workspace(place) as workspace:
        experiment = set_up(study, workspace, only)
        if scheduler and any(workload.log for workload in experiment.workloads):
            raise Refused(
                "a statement log is private, and is not sent to other machines", hint="Leave out --scheduler."
            )
        marker = RunMarker()
        with marker.announced(), open_run(directory, writing=True) as store:
            _record(store, experiment)
            if not store.facts.is_complete:
                _measure(experiment, store, scheduler, marker, plan)
            elif not study.profile:
                report_progress(Notice(f'The run in "{directory}" is already finished; showing it again.'))
            if study.profile:
                servers = ServerGroup(experiment.variants, workspace.scratch, study.timeout)
                add_profiles(store, servers, workspace, experiment.workloads)
            return summarise(store)


def opening_facts(study: Study, workloads: list[Workload], workspace: Workspace) -> Facts:
    """Return the facts that comparisons and bisections both start with."""
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Facts(
        study=study.model_dump(mode="json"),
        seed=secrets.randbits(32) if study.seed is None else study.seed,
        environment=describe_machine(workspace.scratch) | {"started": started},
        workloads={workload.label: StoredWorkload.of(workload) for workload in workloads},
        **workspace.data_digests(workloads),
    )


def _measure(
    experiment: Experiment, store: RunStore, scheduler: Scheduler | None, marker: RunMarker, plan: Plan | None
) -> None:
    study, workspace = experiment.study, experiment.workspace
    servers = ServerGroup(experiment.variants, workspace.scratch, study.timeout)
    measurement = Measurement(study, store, servers)
    if not scheduler:
        measurement.note_other_runs(marker.others())
    tasks = measurement.prepare(experiment.workloads, experiment.tunings, workspace)
    if scheduler:
        runner = RemoteRoundRunner(scheduler, study, servers.variants, workspace, store, measurement.warn)
        with contextlib.closing(runner):
            measurement.run(tasks, runner, plan)
    else:
        measurement.run(tasks, LocalRoundRunner(servers, store.facts.seed, marker), plan)


def _record(store: RunStore, experiment: Experiment) -> None:
    study, variants, series, sweep, workloads, tunings, workspace, keeper = experiment
    facts = opening_facts(study, workloads, workspace)
    facts.binaries = [variant.install.identity for variant in variants]
    facts.inputs = keeper.inputs
    facts.variants = [
        describe_variant(variant) | describe_source(kept)
        for variant, kept in zip(variants, keeper.inputs.builds, strict=True)
    ]
    facts.series = [StoredSeriesStep.of(step) for step in series]
    facts.sweeps = [StoredAxis.of(axis) for axis in sweep.axes(workloads)]
    for workload in workloads:
        tuning = facts.tunings[workload.label] = StoredTuning.of(tunings[workload.label])
        sides = zip(variants, tuning.effective, strict=True)
        facts.forecasts[workload.label] = [forecast_counters(workload, *side) for side in sides]
    has_cache = study.memory or "shared_buffers" in study.set
    lacking = "preloaded libraries" if has_cache else "shared_buffers or preloaded libraries"
    warnings = binary_warnings(variants) + (
        [CONFIGURATION_NOTE.format(lacking)] if study.from_cluster else []
    )
    facts.warnings = {warning: warning for warning in warnings}
    store.start_or_resume(facts)
    keeper.save(store)
    if study.profile:
        store.facts.study["profile"] = True
        store.save_facts()
