"""Each workload's SQL and settings, as a reader needs them to repeat it. Data and passwords are left out."""

import re
from collections.abc import Iterable
from contextlib import suppress

from pagelab.errors import Corrupt
from pagelab.lab.analysis.result_types import WorkloadText
from pagelab.lab.bundle.kept_files import read_kept, store_with_inputs
from pagelab.lab.bundle.privacy import data_in, shown_setting, without_secrets
from pagelab.lab.runs.facts import StoredWorkload
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.workload import label_of

_GENERATORS = {"pgbench": "pgbench's tables", "tpch": "TPC-H's tables"}


def workload_texts(run: RunStore) -> tuple[WorkloadText, ...]:
    """Describe each workload once. One of a sweep is described at its first point."""
    with store_with_inputs(run) as store:
        first: dict[str, str] = {}
        for label, workload in store.facts.workloads.items():
            first.setdefault(label_of(workload.name, workload.case), label)
        return tuple(_text(store, label) for label in first.values())


def _text(store: RunStore, label: str) -> WorkloadText:
    workload = store.facts.workloads[label]
    script, notes = _setup_file(store, workload)
    if workload.kind == "pgbench":
        weights = [f"-- weight {weight}\n" for weight in workload.weights] or [""] * len(workload.run)
        scripts = (weight + text.strip() for weight, text in zip(weights, workload.run, strict=True))
        run = _shown("\n".join(scripts))
    else:
        run = "" if workload.dataset.generator == "tpch" and _is_tpch_query(workload) else _sql(workload.run)
    tuning = store.facts.tunings.get(label)
    settings = [
        {name: effective[name] for name in ["shared_buffers"] if name in effective} | given
        for given, effective in (zip(tuning.given, tuning.effective, strict=True) if tuning else ())
    ]
    return WorkloadText(
        label=label_of(workload.name, workload.case, workload.point),
        notes=(*_notes(workload), *notes),
        setup=script or _sql(workload.dataset.setup),
        before=_sql(workload.before),
        run=run,
        settings=tuple(
            {name: shown_setting(name, value) for name, value in each.items()} for each in settings
        ),
    )


def _notes(workload: StoredWorkload) -> Iterable[str]:
    dataset = workload.dataset
    if dataset.generator:
        yield f"The data is {_GENERATORS[dataset.generator]} at scale {dataset.scale:g}."
    if dataset.cluster:
        yield "The data is a copy of a cluster."
    if dataset.generator == "tpch" and _is_tpch_query(workload):
        yield f"It runs query {workload.case.partition(',')[0][1:]} of TPC-H."
    if workload.kind == "log":
        yield "It replays a statement log, which is not shown."
    if workload.kind == "replay":
        yield "The server crashes after the run, and the replay of its WAL is measured."
    if workload.kind == "pgbench":
        options = [f"--builtin={workload.builtin}"] * bool(workload.builtin and not workload.run)
        options += [f"--client={1 if workload.is_counted else workload.clients}"]
        options += [f"--protocol={workload.protocol}"] * bool(workload.protocol)
        options += ["--connect"] * workload.connect + [f"--rate={workload.rate:g}"] * bool(workload.rate)
        options += [f"--max-tries={workload.max_tries}"] * (workload.max_tries > 1)
        options += [f"-D{name}={shown_setting(name, value)}" for name, value in workload.variables.items()]
        yield f"It is run by pgbench {' '.join(options)}"


def _is_tpch_query(workload: StoredWorkload) -> bool:
    """Their texts have a licence of their own, and every reader knows them by number."""
    return bool(re.match(r"q\d+\b", workload.case))


def _setup_file(store: RunStore, workload: StoredWorkload) -> tuple[str, list[str]]:
    inputs = store.facts.inputs
    if not workload.dataset.setup_file:
        return "", []
    if inputs and inputs.setup:
        with suppress(Corrupt):
            return _shown(read_kept(store.directory, inputs.setup).decode().strip()), []
    reason = f", because it {inputs.why_no_setup}" if inputs and inputs.why_no_setup else ""
    return "", [f"The data comes from a setup file that is not shown{reason}."]


def _sql(statements: list[str]) -> str:
    text = "\n".join(f"{statement};" for statement in statements)
    # A stored COPY has only the digest of its data, so the rows of INSERTs are all that can be here.
    return _shown(text, re.sub(r"(?im)^copy\b", "", text))


def _shown(text: str, judged: str | None = None) -> str:
    kind = data_in(text if judged is None else judged)
    return f"-- This is not shown, because it {kind}." if kind else without_secrets(text)
