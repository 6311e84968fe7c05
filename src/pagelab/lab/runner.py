"""Run a study: check all that can be refused, record what is being compared, then measure."""

import contextlib
import datetime
import json
import secrets
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pagelab.account import server_account
from pagelab.control import control_path
from pagelab.errors import Refused
from pagelab.files import file_sha256, scratch_directory
from pagelab.home import cache_directory
from pagelab.lab.bench import Bench
from pagelab.lab.catalog import resolve_workloads
from pagelab.lab.datasets import Templates
from pagelab.lab.machine import Presence, describe_machine
from pagelab.lab.measurement import Measurement
from pagelab.lab.outcomes import Run
from pagelab.lab.results import stored_study, summarise
from pagelab.lab.settings import Tuner, Tuning
from pagelab.lab.store import RunStore, holds_run, open_run
from pagelab.lab.study import Study, make_study, read_study
from pagelab.lab.user_cluster import IGNORED_CONFIGURATION, check_cluster, check_fits
from pagelab.lab.variants import Variant, binary_warnings, describe_variant, parse_variants, prepare_variants
from pagelab.lab.workload import Workload
from pagelab.postgres.copies import restore_copy
from pagelab.progress import Notice, Progress, Step, silent

RUNS_DIRECTORY = "pagelab-runs"


def compare(
    *variants: str, out: str | Path | None = None, progress: Progress = silent, **options: Any
) -> Run:
    """Compare SPECs, the first being the baseline. `options` are the keys of a study file."""
    return _run(make_study({"variants": variants, **options}), out, progress)


def run_study(path: str | Path, *, out: str | Path | None = None, progress: Progress = silent) -> Run:
    """Run a study file; or, given a run's directory, finish that run."""
    if not Path(path).is_dir():
        return _run(read_study(path), out, progress)
    with open_run(Path(path)) as store:
        study = make_study(stored_study(store))
    return _run(study, out or path, progress)


def _run(study: Study, out: str | Path | None, progress: Progress) -> Run:
    directory = Path(
        out or Path(RUNS_DIRECTORY, f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    )
    directory = directory.absolute()
    if holds_run(directory):
        with open_run(directory, writing=True) as store:
            if store.has_samples():
                _require_same("study", store, study.model_dump(mode="json"))
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise Refused(f'"{directory}" is neither a run nor empty', hint="Choose another --out.")

    workspace = Path(cache_directory(), "work")
    server_account().require_reach(
        workspace, "the cache in", "Set PAGELAB_CACHE to a place that it can reach."
    )
    presence = Presence()
    with contextlib.chdir(study.directory):
        workloads = resolve_workloads(study)
        cluster = check_cluster(Path(study.from_cluster)) if study.from_cluster else None
        variants = prepare_variants(parse_variants(study, cluster), progress)
        with presence.announced(), scratch_directory(workspace) as scratch:
            templates = Templates(scratch)
            tunings = _tune(variants, workloads, templates, scratch, progress)
            with open_run(directory, writing=True) as store:
                _record(store, study, variants, workloads, tunings, templates, scratch)
                if store.get("is_complete"):
                    progress(Notice(f'The run in "{directory}" is already finished; showing it again.'))
                    return summarise(store)
                bench = Bench(variants, scratch, study.timeout)
                try:
                    Measurement(study, store, bench, presence, progress).run(workloads, tunings, templates)
                except KeyboardInterrupt as interrupt:
                    kept = len(store.round_seconds())
                    interrupt.add_note(
                        f"{kept} rounds are kept. To go on: pagelab run {shlex.quote(str(directory))}"
                    )
                    raise
                return summarise(store)


def _tune(
    variants: list[Variant],
    workloads: list[Workload],
    templates: Templates,
    scratch: Path,
    progress: Progress,
) -> dict[str, Tuning]:
    progress(Step("Checking the settings"))
    clusters = []
    for variant in variants:
        clusters.append(scratch / f"empty-{variant.install.identity}")
        restore_copy(templates.empty(variant), clusters[-1], server_account())
        for cluster in {workload.dataset.cluster for workload in workloads} - {""}:
            check_fits(Path(cluster), variant, clusters[-1])
    tuner = Tuner(variants, clusters)
    return {workload.label: tuner.tune(workload) for workload in workloads}


def _record(
    store: RunStore,
    study: Study,
    variants: list[Variant],
    workloads: list[Workload],
    tunings: dict[str, Tuning],
    templates: Templates,
    scratch: Path,
) -> None:
    """Rounds of different binaries, statements or data must never be pooled."""
    identical_on_resuming = {
        "binaries": [variant.install.identity for variant in variants],
        "cluster": study.from_cluster and file_sha256(Path(control_path(study.from_cluster))),
        "workloads": {workload.label: asdict(workload) for workload in workloads},
        "setup_file": [templates.setup_file(workload.dataset.setup_file)[1] for workload in workloads],
    }
    if store.has_samples():
        for name, value in identical_on_resuming.items():
            _require_same(name, store, value)
        return
    store.clear()  # An earlier attempt that measured nothing.
    warnings = binary_warnings(variants) + [IGNORED_CONFIGURATION] * bool(study.from_cluster)
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    store.put(
        **identical_on_resuming,
        study=study.model_dump(mode="json"),
        seed=secrets.randbits(32) if study.seed is None else study.seed,
        variants=[describe_variant(variant) for variant in variants],
        tunings={label: asdict(tuning) for label, tuning in tunings.items()},
        environment=describe_machine(scratch) | {"started": started},
        warnings={warning: warning for warning in warnings},
    )


def _require_same(name: str, store: RunStore, value: object) -> None:
    stored = store.get(name)
    if stored is not None and stored != json.loads(json.dumps(value)):
        raise Refused(
            f'the run in "{store.directory}" differs from this one in its {name.replace("_", " ")}',
            detail="Its rounds cannot be pooled with new ones.",
            hint="Choose another --out. `pagelab report` still shows that run.",
        )
