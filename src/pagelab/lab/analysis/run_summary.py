"""Compute the results of a stored run from its raw samples, each time that it is read."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pagelab.errors import Refused
from pagelab.lab.analysis.changes import counter_changes, mean_counters
from pagelab.lab.analysis.cliffs import Trace, find_cliffs
from pagelab.lab.analysis.looks import Look, can_look, is_decided, share_of_errors
from pagelab.lab.analysis.readings import Readings
from pagelab.lab.analysis.result_types import Axis, Failure, Host, Measured, Result, Run, SeriesStep
from pagelab.lab.analysis.statistics import Estimate
from pagelab.lab.analysis.transactions import Transactions, with_transactions
from pagelab.lab.meters.profiling.profile import Suspect, compare_profiles
from pagelab.lab.runs.samples import WAL, Round
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.measures import Measure, measures_of
from pagelab.lab.study.model import make_study
from pagelab.lab.study.primary import is_selected, names_of
from pagelab.lab.study.repeat_command import command_for

_LEAST_ROUNDS_FOR_AN_INTERVAL = 2
_WAL_AFTER_A_CHECKPOINT = (
    "WAL is counted just after a checkpoint, when the first change to each page logs the whole page. That is "
    "not typical of a running server; --steady counts it over whole checkpoint cycles."
)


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
        comparisons=store.facts.comparisons or (reader.family_sizes[True] if results else 0),
        looks=max(map(len, store.facts.looks.values()), default=0),
    )


def look_at(store: RunStore, labels: Iterable[str]) -> dict[str, Look]:
    """Check whether these workloads are decided. One that has not yet run enough is not looked at."""
    reader, margin_percent, looks = _Reader(store), store.facts.study["margin"], {}
    for label in labels:
        rounds = store.rounds_of(label)
        if can_look(rounds, is_load=store.facts.workloads[label].kind == "pgbench"):
            traces = reader.traces_of(label, rounds, share_of_errors(0, is_at_a_look=True))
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
                ratios = _readings(store, label, measure, seen).ratios(0, 1)
                found = ratios.estimate(comparisons, store.facts.study["margin"])
                yield found.mirrored() if measure.quantity == "score" else found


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
        self._pairs = list(self._pairs_of_variants())
        self._measured = [label for label in self._workloads if label not in self._failed]
        self.family_sizes = Counter(  # The key says whether the comparisons are the primary ones.
            self._is_primary(label, variant, measure)
            for label in self._measured
            for _, variant in self._pairs
            for measure in measures_of(self._workloads[label])
        )

    def failures(self) -> Iterator[Failure]:
        for label, workload in self._workloads.items():
            if failed := self._failed.get(label):
                yield Failure(workload.name, workload.case, **dict(failed), point=workload.point)

    def traces(self) -> Iterator[Trace]:
        for label in self._measured:
            share = share_of_errors(
                len(self._facts.looks.get(label, ())), is_at_a_look=label in self._facts.decided
            )
            yield from self.traces_of(label, self._store.rounds_of(label), share)

    def traces_of(self, label: str, rounds: list[Round], error_share: float) -> Iterator[Trace]:
        """Yield a trace for each pair and measure. Its interval uses `error_share` of the usual 5%."""
        profiled = self._store.profile_of(label)
        for pair in self._pairs if len(rounds) >= _LEAST_ROUNDS_FOR_AN_INTERVAL else ():
            traces = self._traces_of_pair(label, rounds, *pair, error_share)
            if profiled and all(str(position) in profiled["sides"] for position in pair):
                profile = compare_profiles(profiled, *pair)
                at = next((at for at, each in enumerate(traces) if each.result.unit == "seconds"), 0)
                result = replace(traces[at].result, suspects=profile.suspects, profile=profile)
                traces[at] = traces[at]._replace(result=result)
            yield from traces

    def _pairs_of_variants(self) -> Iterator[tuple[int, int]]:
        """Pair each variant with the baseline, and each patch of a series also with the one before it."""
        previous = {step.variant: self._labels.index(step.previous) for step in self.series}
        for position, label in enumerate(self._labels[1:], 1):
            for baseline in dict.fromkeys([previous.get(label, 0), 0]):
                yield baseline, position

    def _is_primary(self, label: str, variant: int, measure: Measure) -> bool:
        workload, selectors = self._workloads[label], self._facts.study.get("primary")
        names = names_of(workload.name, workload.case, workload.point, self._labels[variant], measure.name)
        return not selectors or any(is_selected(selector, names) for selector in selectors)

    def _comparisons(self, label: str, variant: int, measure: Measure) -> int:
        """Return how many comparisons an interval is corrected for: the primary ones, or the others."""
        # A step of a bisection stores the number of comparisons in its whole search.
        return self._facts.comparisons or self.family_sizes[self._is_primary(label, variant, measure)]

    def _traces_of_pair(
        self, label: str, rounds: list[Round], baseline: int, variant: int, error_share: float
    ) -> list[Trace]:
        workload = self._workloads[label]
        measures = measures_of(workload)
        comparisons = self._comparisons(label, variant, measures[0])
        shared = self._unjudged(label, len(rounds), baseline, variant, comparisons)
        traces = []
        for measure in measures:
            readings = _readings(self._store, label, measure, rounds)
            ratios = readings.ratios(baseline, variant)
            corrected_for = self._comparisons(label, variant, measure) / error_share
            found = ratios.estimate(corrected_for, self._margin_percent)
            result = replace(
                shared,
                change_percent=found.change,
                low_percent=found.low,
                high_percent=found.high,
                verdict=found.verdict,
                seconds_needed=found.rounds_needed and found.rounds_needed * self._round_seconds,
                unit=measure.unit,
                on_baseline=replace(shared.on_baseline, value=readings.value(baseline)),
                on_variant=replace(shared.on_variant, value=readings.value(variant)),
                measure=measure.name,
                quantity=measure.quantity,
                is_metric=measure.is_metric,
                is_primary=self._is_primary(label, variant, measure),
            )
            if workload.kind == "pgbench":
                old, new = (
                    Transactions([sides[side] for sides in rounds], result.counted_over)
                    for side in (baseline, variant)
                )
                result = with_transactions(result, old, new, corrected_for, self._margin_percent)
            if measure.reading == WAL and not self._facts.study.get("steady"):
                result = replace(result, warnings=(*result.warnings, _WAL_AFTER_A_CHECKPOINT))
            # Programs read `slower` and `faster` as the verdicts of a lone --metric COLUMN.
            is_lone_metric = len(measures) == 1 and workload.metrics == [measure.name]
            if result.verdict in ("slower", "faster") and not is_lone_metric:
                result = replace(result, verdict=result.direction)
            traces.append(Trace(result, ratios, readings.by_round(baseline), error_share))
        return traces

    def _unjudged(self, label: str, rounds: int, baseline: int, variant: int, comparisons: int) -> Result:
        """Return what the results of all measures of a pair have in common."""
        workload, survey, tuning = (
            self._workloads[label],
            self._facts.surveys[label],
            self._facts.tunings[label],
        )

        def counts(side: int) -> list[dict[str, float]]:
            return [survey.observations[side].counters, *(each[side] for each in survey.recounts or ())]

        def measured(side: int) -> Measured:
            seen = survey.observations[side]
            return Measured(
                value=0,
                counters=mean_counters(counts(side)),
                load={},
                plan=seen.plan,
                settings=tuning.effective[side] | seen.database_settings,
                forecast=self._facts.forecasts[label][side] if self._facts.forecasts else {},
            )

        # The first release counted only once, which is not exact where several clients compete.
        is_counted = workload.clients == 1 or survey.recounts is not None
        return Result(
            workload=workload.name,
            case=workload.case,
            variant=self._labels[variant],
            baseline=self._labels[baseline],
            point=workload.point,
            change_percent=0,
            low_percent=0,
            high_percent=0,
            verdict="unsure",
            rounds=rounds,
            seconds_needed=None,
            unit="",
            on_baseline=measured(baseline),
            on_variant=measured(variant),
            counted_over=workload.clients * workload.transactions if workload.kind == "pgbench" else 1,
            warnings=(*tuning.warnings, *survey.warnings),
            is_forecast_point=workload.is_forecast_point,
            changes=tuple(
                counter_changes(counts(baseline), counts(variant), comparisons) if is_counted else ()
            ),
            is_decided_early=label in self._facts.decided,
        )


def _readings(store: RunStore, label: str, measure: Measure, rounds: list[Round]) -> Readings:
    return Readings(measure, rounds, store.facts.workloads[label].kind == "pgbench", store.version)
