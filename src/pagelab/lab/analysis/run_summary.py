"""Compute the results of a stored run from its raw samples, each time that it is read."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pagelab.errors import Refused
from pagelab.lab.analysis.cliffs import find_cliffs
from pagelab.lab.analysis.count_looks import share_of_count_errors
from pagelab.lab.analysis.looks import Look, can_look, is_decided, share_of_errors
from pagelab.lab.analysis.original import original_of
from pagelab.lab.analysis.result_types import Axis, Host, Result, Run
from pagelab.lab.analysis.run_reader import RunReader, readings_of
from pagelab.lab.analysis.statistics import Estimate
from pagelab.lab.analysis.workload_texts import workload_texts
from pagelab.lab.meters.profiling.profile import Suspect
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.measures import measures_of
from pagelab.lab.study.model import make_study
from pagelab.lab.study.repeat_command import command_for
from pagelab.lab.study.workload import LOAD_KINDS


def stored_study(store: RunStore) -> dict[str, Any]:
    if not store.facts.study:
        raise Refused(f'the run in "{store.directory}" was stopped before it began', hint="Start it again.")
    return store.facts.study


def bare_run(store: RunStore) -> Run:
    """Return the parts that comparisons and bisections have in common, without any result."""
    facts = store.facts
    study = stored_study(store) | {"seed": facts.seed}
    round_seconds, original = store.round_seconds(), original_of(store)
    command = command_for(make_study(study))
    if original:  # Its paths are relative to the unpacked bundle.
        command = f"env -C {shlex.quote(str(study['directory']))} {command}"
    return Run(
        format_version=store.version,
        directory=store.directory,
        is_complete=facts.is_complete,
        rounds=len(round_seconds),
        seconds=sum(round_seconds),
        margin_percent=study["margin"],
        results=(),
        failures=(),
        warnings=(*facts.warnings.values(), *facts.profile_warnings),
        variants=tuple(facts.variants),
        environment=facts.environment,
        study=study,
        command=command,
        workloads=workload_texts(store),
        original=original,
    )


def summarise(store: RunStore) -> Run:
    run, reader = bare_run(store), RunReader(store)
    traces = list(reader.traces())
    results = tuple(trace.result for trace in traces)
    axes = tuple(Axis(**dict(axis)) for axis in store.facts.sweeps)
    hosts = tuple(
        Host(name, rounds, store.facts.hosts[name]) for name, rounds in store.rounds_by_host().items()
    )
    unfinished = f"This run is unfinished after {run.rounds} rounds. Resume it with `pagelab run`."
    return replace(
        run,
        results=results,
        failures=tuple(reader.failures()),
        warnings=(*run.warnings, *host_warnings(hosts), *([] if run.is_complete else [unfinished])),
        sweeps=axes,
        cliffs=find_cliffs(traces, axes, run.margin_percent),
        series=reader.series,
        hosts=hosts,
        suspects=chief_suspects(results),
        comparisons=store.facts.comparisons or (reader.family_sizes[True] if results else 0),
        looks=max(map(len, store.facts.looks.values()), default=0),
    )


def look_at(store: RunStore, labels: Iterable[str]) -> dict[str, Look]:
    """Check whether these workloads are decided. One that has not yet run enough is not looked at."""
    reader, margin_percent, looks = RunReader(store), store.facts.study["margin"], {}
    for label in labels:
        rounds, workload = store.rounds_of(label), store.facts.workloads[label]
        if workload.is_counted or can_look(rounds, is_load=workload.kind in LOAD_KINDS and not workload.rate):
            share = (
                share_of_count_errors(len(rounds))
                if workload.is_counted
                else share_of_errors(0, is_at_a_look=True)
            )
            traces = reader.traces_of(label, rounds, share)
            found = [
                Estimate(result.change_percent, result.low_percent, result.high_percent, result.tone, None)
                for result, *_ in traces
            ]
            looks[label] = Look(len(rounds), all(is_decided(each, margin_percent) for each in found))
    return looks


def worsenings(store: RunStore, rounds: int, comparisons: int) -> Iterator[Estimate]:
    """Judge the second variant in the first `rounds` rounds, by every measure. Positive is worse."""
    for label, workload in store.facts.workloads.items():
        if label not in store.facts.failures:
            seen = store.rounds_of(label)[:rounds]
            for measure in measures_of(workload):
                ratios = readings_of(store, label, measure, seen).ratios(0, 1)
                found = ratios.estimate(comparisons, store.facts.study["margin"])
                yield found.mirrored() if measure.quantity == "score" else found


def chief_suspects(results: tuple[Result, ...]) -> tuple[Suspect, ...]:
    profiled = [result for result in results if result.profile]
    return max(profiled, key=lambda result: result.change_percent).suspects if profiled else ()


def host_warnings(hosts: tuple[Host, ...]) -> list[str]:
    processors = sorted({host.environment["cpu"] for host in hosts})
    mixed = f"The hosts have different processors ({'; '.join(processors)}), so each change is an average."
    return [mixed] if len(processors) > 1 else []
