"""Compute the results of a stored run from its raw samples, each time that it is read."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pagelab.errors import Refused
from pagelab.lab.analysis.changes import counter_changes, mean_counters
from pagelab.lab.analysis.cliffs import Trace, find_cliffs
from pagelab.lab.analysis.result_types import Axis, Failure, Host, Measured, Result, Run, SeriesStep
from pagelab.lab.analysis.statistics import Ratios, estimate, paired_log_ratio
from pagelab.lab.analysis.transactions import Transactions, seconds_per_transaction, with_transactions
from pagelab.lab.meters.profiling.profile import Suspect, compare_profiles
from pagelab.lab.runs.facts import RUN_VERSION
from pagelab.lab.runs.samples import Round, Sample
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import make_study
from pagelab.lab.study.repeat_command import command_for

_LEAST_ROUNDS_FOR_AN_INTERVAL = 2


def stored_study(store: RunStore) -> dict[str, Any]:
    if not store.facts.study:
        raise Refused(f'the run in "{store.directory}" was stopped before it began', hint="Start it again.")
    return store.facts.study


def bare_run(store: RunStore) -> Run:
    """Return the parts that comparisons and bisections have in common, without any result."""
    facts = store.facts
    study = stored_study(store) | {"seed": facts.seed}
    round_seconds = store.round_seconds()
    return Run(
        format_version=RUN_VERSION,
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
        command=command_for(make_study(study)),
    )


def summarise(store: RunStore) -> Run:
    run, reader = bare_run(store), _Reader(store)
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
        comparisons=store.facts.comparisons or len(results),
    )


def ratios_so_far(store: RunStore) -> dict[str, Ratios]:
    """Return the ratios of the second variant to the first, for each workload that has not failed."""
    return {
        label: _ratios(store.rounds_of(label), 0, 1, workload.kind == "pgbench")
        for label, workload in store.facts.workloads.items()
        if label not in store.facts.failures
    }


def chief_suspects(results: tuple[Result, ...]) -> tuple[Suspect, ...]:
    profiled = [result for result in results if result.profile]
    return max(profiled, key=lambda result: result.change_percent).suspects if profiled else ()


def host_warnings(hosts: tuple[Host, ...]) -> list[str]:
    processors = sorted({host.environment["cpu"] for host in hosts})
    mixed = f"The hosts have different processors ({'; '.join(processors)}), so each change is an average."
    return [mixed] if len(processors) > 1 else []


class _Reader:
    def __init__(self, store: RunStore) -> None:
        self._store, self._facts = store, store.facts
        self._workloads, self._failed = store.facts.workloads, store.facts.failures
        self._labels = [variant["label"] for variant in store.facts.variants]
        self._margin_percent = store.facts.study["margin"]
        self._round_seconds = statistics.fmean(store.round_seconds() or [0])
        self.series = tuple(SeriesStep(**dict(step)) for step in store.facts.series)

    def failures(self) -> Iterator[Failure]:
        for label, workload in self._workloads.items():
            if failed := self._failed.get(label):
                yield Failure(workload.name, workload.case, **dict(failed), point=workload.point)

    def traces(self) -> Iterator[Trace]:
        measured = [label for label in self._workloads if label not in self._failed]
        pairs = list(self._pairs())
        # A step of a bisection stores the number of comparisons in its whole search.
        comparisons = self._facts.comparisons or len(measured) * len(pairs)
        for label in measured:
            rounds = self._store.rounds_of(label)
            profiled = self._store.profile_of(label)
            for pair in pairs if len(rounds) >= _LEAST_ROUNDS_FOR_AN_INTERVAL else ():
                trace = self._trace(label, rounds, *pair, comparisons)
                if profiled and all(str(position) in profiled["sides"] for position in pair):
                    profile = compare_profiles(profiled, *pair)
                    trace = trace._replace(
                        result=replace(trace.result, suspects=profile.suspects, profile=profile)
                    )
                yield trace

    def _pairs(self) -> Iterator[tuple[int, int]]:
        """Pair each variant with the baseline, and each patch of a series also with the one before it."""
        previous = {step.variant: self._labels.index(step.previous) for step in self.series}
        for position, label in enumerate(self._labels[1:], 1):
            for baseline in dict.fromkeys([previous.get(label, 0), 0]):
                yield baseline, position

    def _trace(self, label: str, rounds: list[Round], baseline: int, variant: int, comparisons: int) -> Trace:
        workload, survey, tuning = (
            self._workloads[label],
            self._facts.surveys[label],
            self._facts.tunings[label],
        )
        is_throughput = workload.kind == "pgbench"
        ratios = _ratios(rounds, baseline, variant, is_throughput).by_round
        found = estimate(ratios, comparisons, self._margin_percent, keep_outliers=is_throughput)
        typical = seconds_per_transaction if is_throughput else _median

        def counts(side: int) -> list[dict[str, float]]:
            return [survey.observations[side].counters, *(each[side] for each in survey.recounts or ())]

        def measured(side: int) -> Measured:
            seen = survey.observations[side]
            return Measured(
                value=typical([sample for sides in rounds for sample in sides[side]]),
                counters=mean_counters(counts(side)),
                load={},
                plan=seen.plan,
                settings=tuning.effective[side] | seen.database_settings,
                forecast=self._facts.forecasts[label][side] if self._facts.forecasts else {},
            )

        # The first release counted only once, which is not exact where several clients compete.
        is_counted = workload.clients == 1 or survey.recounts is not None
        result = Result(
            workload=workload.name,
            case=workload.case,
            variant=self._labels[variant],
            baseline=self._labels[baseline],
            point=workload.point,
            change_percent=found.change,
            low_percent=found.low,
            high_percent=found.high,
            verdict=found.verdict,
            rounds=len(rounds),
            seconds_needed=found.rounds_needed and found.rounds_needed * self._round_seconds,
            unit=workload.metric or "seconds",
            on_baseline=measured(baseline),
            on_variant=measured(variant),
            counted_over=workload.clients * workload.transactions if is_throughput else 1,
            warnings=(*tuning.warnings, *survey.warnings),
            is_forecast_point=workload.is_forecast_point,
            changes=tuple(
                counter_changes(counts(baseline), counts(variant), comparisons) if is_counted else ()
            ),
        )
        if is_throughput:
            old, new = (
                Transactions([sides[side] for sides in rounds], result.counted_over)
                for side in (baseline, variant)
            )
            result = with_transactions(result, old, new, comparisons, self._margin_percent)
        return Trace(result, ratios, [math.log(typical(sides[baseline])) for sides in rounds])


def _ratios(rounds: list[Round], baseline: int, variant: int, is_throughput: bool) -> Ratios:
    ratio = _throughput_log_ratio if is_throughput else _operation_log_ratio
    return Ratios([ratio(sides[baseline], sides[variant]) for sides in rounds], is_throughput)


def _operation_log_ratio(baseline: list[Sample], variant: list[Sample]) -> float:
    return paired_log_ratio([sample.value for sample in baseline], [sample.value for sample in variant])


def _throughput_log_ratio(baseline: list[Sample], variant: list[Sample]) -> float:
    return math.log(seconds_per_transaction(variant) / seconds_per_transaction(baseline))


def _median(samples: list[Sample]) -> float:
    return statistics.median(sample.value for sample in samples)
