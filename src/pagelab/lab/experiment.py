"""Run one comparison: check all that can be refused, record what is being compared, measure, profile."""

import contextlib
import datetime
import secrets
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from pagelab.lab.analysis.result_types import Run, SeriesStep
from pagelab.lab.analysis.run_summary import summarise
from pagelab.lab.analysis.suspects import add_profiles, announce_missing_perf
from pagelab.lab.data.user_cluster import CONFIGURATION_NOTE
from pagelab.lab.rounds.loop import LocalPlayer
from pagelab.lab.rounds.machine import Presence, describe_machine
from pagelab.lab.rounds.measurement import Measurement, Plan
from pagelab.lab.rounds.preparation import Workspace, open_workspace
from pagelab.lab.rounds.remote.coordinator import RemotePlayer
from pagelab.lab.rounds.remote.scheduler import Scheduler
from pagelab.lab.rounds.servers import Bench
from pagelab.lab.runs.store import RunStore, open_run
from pagelab.lab.study.model import Study
from pagelab.lab.study.settings import Tuning
from pagelab.lab.study.sweeps import Sweep, forecast_counters
from pagelab.lab.study.variants import (
    Variant,
    binary_warnings,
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


def set_up(study: Study, workspace: Workspace, only: Collection[str] = ()) -> Experiment:
    """`only` names the workloads to keep, if not all."""
    sweep = Sweep(study)
    cluster = check_copyable(Path(study.from_cluster)) if study.from_cluster else None
    specs, series = with_series(parse_variants(study, cluster), study)
    sweep.check_variants(specs)
    if study.profile:
        announce_missing_perf()
    variants = prepare_variants(specs)
    workloads = [each for each in sweep.with_forecast_points(variants) if not only or each.label in only]
    tunings = workspace.tune(variants, workloads, sweep.check_settings)
    return Experiment(study, variants, series, sweep, workloads, tunings, workspace)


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
        presence = Presence()
        with presence.announced(), open_run(directory, writing=True) as store:
            _record(store, experiment)
            if not store.get("is_complete"):
                _measure(experiment, store, scheduler, presence, plan)
            elif not study.profile:
                report_progress(Notice(f'The run in "{directory}" is already finished; showing it again.'))
            if study.profile:
                bench = Bench(experiment.variants, workspace.scratch, study.timeout)
                add_profiles(store, bench, workspace, experiment.workloads)
            return summarise(store)


def opening_facts(study: Study, workspace: Workspace) -> dict[str, object]:
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {
        "study": study.model_dump(mode="json"),
        "seed": secrets.randbits(32) if study.seed is None else study.seed,
        "environment": describe_machine(workspace.scratch) | {"started": started},
    }


def _measure(
    experiment: Experiment,
    store: RunStore,
    scheduler: Scheduler | None,
    presence: Presence,
    plan: Plan | None,
) -> None:
    study, workspace = experiment.study, experiment.workspace
    bench = Bench(experiment.variants, workspace.scratch, study.timeout)
    measurement = Measurement(study, store, bench)
    if not scheduler:
        measurement.note_other_runs(presence.others())
    tasks = measurement.prepare(experiment.workloads, experiment.tunings, workspace)
    if scheduler:
        player = RemotePlayer(scheduler, study, bench.variants, workspace, store, measurement.warn)
        with contextlib.closing(player):
            measurement.run(tasks, player, plan)
    else:
        measurement.run(tasks, LocalPlayer(bench, store.get("seed"), presence), plan)


def _record(store: RunStore, experiment: Experiment) -> None:
    """Rounds of different binaries, statements or data must never be pooled."""
    study, variants, series, sweep, workloads, tunings, workspace = experiment
    identical_on_resuming = {
        "binaries": [variant.install.identity for variant in variants],
        "workloads": {workload.label: asdict(workload) for workload in workloads},
        **workspace.data_digests(workloads),
    }
    if store.has_begun():
        store.require_same(**identical_on_resuming)
        if study.profile:
            store.add_entry("study", "profile", True)
        return
    store.clear()  # An earlier attempt that measured nothing.
    warnings = binary_warnings(variants) + [CONFIGURATION_NOTE] * bool(study.from_cluster)
    forecasts = {
        workload.label: [
            forecast_counters(workload, variant, settings)
            for variant, settings in zip(variants, tunings[workload.label].effective, strict=True)
        ]
        for workload in workloads
    }
    store.put(
        **identical_on_resuming,
        **opening_facts(study, workspace),
        variants=[describe_variant(variant) for variant in variants],
        series=[asdict(step) for step in series],
        sweeps=[asdict(axis) for axis in sweep.axes(workloads)],
        forecasts=forecasts,
        tunings={label: asdict(tuning) for label, tuning in tunings.items()},
        warnings={warning: warning for warning in warnings},
    )
