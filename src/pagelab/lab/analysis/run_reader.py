"""Turn the samples of a stored run into a result for each workload, pair of variants and measure."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pagelab.lab.analysis.changes import counter_changes, mean_counters
from pagelab.lab.analysis.cliffs import Trace
from pagelab.lab.analysis.copy_rates import with_copy_rates
from pagelab.lab.analysis.count_looks import share_of_count_errors
from pagelab.lab.analysis.loads import with_rate, with_records, with_transactions
from pagelab.lab.analysis.looks import share_of_errors
from pagelab.lab.analysis.readings import Readings
from pagelab.lab.analysis.replays import with_replay
from pagelab.lab.analysis.result_types import Failure, Measured, Result, SeriesStep
from pagelab.lab.analysis.transactions import Transactions
from pagelab.lab.load.record import LoadRecord
from pagelab.lab.meters.instructions.suspects import counted_suspects
from pagelab.lab.meters.profiling.profile import compare_profiles
from pagelab.lab.meters.profiling.recorded import Recorded
from pagelab.lab.runs.facts import StoredWorkload
from pagelab.lab.runs.samples import WAL, Round
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.measures import Measure, measures_of
from pagelab.lab.study.primary import is_selected, names_of
from pagelab.lab.study.workload import LOAD_KINDS

_LEAST_ROUNDS_FOR_AN_INTERVAL = 2
_WAL_AFTER_A_CHECKPOINT = (
    "WAL is counted just after a checkpoint, when the first change to each page logs the whole page. That is "
    "not typical of a running server; --steady counts it over whole checkpoint cycles."
)
_BACKGROUND_WAL = (
    "The load wrote nothing in its untimed run. So this WAL is the server's own, and is not judged."
)
_BLIND_COUNTS = (
    "A count of instructions is blind to caches, to a slow instruction, and to the kernel and all waiting."
)


class RunReader:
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
        listed = []
        for label, workload in self._workloads.items():
            if failed := self._failed.get(label):
                failure = Failure(workload.name, workload.case, **dict(failed), point=workload.point)
                if failure not in listed:  # Timing a workload and counting it mostly fail alike.
                    listed.append(failure)
                    yield failure

    def traces(self) -> Iterator[Trace]:
        for label in self._measured:
            rounds, looks = self._store.rounds_of(label), len(self._facts.looks.get(label, ()))
            if looks and self._workloads[label].is_counted:
                share = share_of_count_errors(len(rounds))
            else:
                share = share_of_errors(looks, is_at_a_look=label in self._facts.decided)
            yield from self.traces_of(label, rounds, share)

    def traces_of(self, label: str, rounds: list[Round], error_share: float) -> Iterator[Trace]:
        """Yield a trace for each pair and measure. Its interval uses `error_share` of the usual 5%."""
        profiled = self._store.profile_of(label)
        # A run that is still going may have added a round meanwhile.
        stored = self._store.records_of(label)[: len(rounds)]
        records = [list(map(LoadRecord.model_validate, side)) for side in zip(*stored, strict=True)]
        for pair in self._pairs if len(rounds) >= _LEAST_ROUNDS_FOR_AN_INTERVAL else ():
            traces = self._traces_of_pair(label, rounds, records, pair, error_share)
            if profiled and all(str(position) in profiled["sides"] for position in pair):
                at = next((at for at, each in enumerate(traces) if each.result.unit == "seconds"), 0)
                traces[at] = traces[at]._replace(result=_with_profile(traces[at].result, profiled, pair))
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
        self,
        label: str,
        rounds: list[Round],
        records: list[list[LoadRecord]],
        pair: tuple[int, int],
        error_share: float,
    ) -> list[Trace]:
        workload, (baseline, variant) = self._workloads[label], pair
        measures = measures_of(workload)
        comparisons = self._comparisons(label, variant, measures[0])
        shared = self._unjudged(label, len(rounds), baseline, variant, comparisons)
        loads, traces = [], []
        if records:
            shared = with_records(shared, records[baseline], records[variant], comparisons / error_share)
            shared = with_replay(shared, records[baseline], records[variant], self._margin_percent)
            loads = [Transactions.of_records(records[side]) for side in pair]
        elif workload.kind == "pgbench" and not workload.is_counted:
            loads = [
                Transactions.of_bursts([sides[side] for sides in rounds], shared.counted_over)
                for side in pair
            ]
        for measure in measures:
            readings = readings_of(self._store, label, measure, rounds)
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
            result = with_copy_rates(
                replace(result, warnings=(*result.warnings, *_caveats(workload, measure)))
            )
            if loads:
                result = with_transactions(result, loads[0], loads[1], corrected_for, self._margin_percent)
            if measure.reading == WAL and workload.steady and not self._facts.surveys[label].writes:
                warnings = (*result.warnings, _BACKGROUND_WAL)
                result = replace(result, verdict="unsure", seconds_needed=None, warnings=warnings)
            if workload.rate:
                result = with_rate(result, workload.rate)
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
        has_changes = workload.clients == 1 or survey.recounts is not None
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
                counter_changes(counts(baseline), counts(variant), comparisons) if has_changes else ()
            ),
            is_decided_early=label in self._facts.decided,
            protocol=workload.protocol,
            is_steady=workload.steady,
        )


def _caveats(workload: StoredWorkload, measure: Measure) -> Iterator[str]:
    if measure.reading == WAL and not workload.steady:
        yield _WAL_AFTER_A_CHECKPOINT
    if workload.is_counted:
        yield _BLIND_COUNTS


def _with_profile(result: Result, profiled: Recorded, pair: tuple[int, int]) -> Result:
    if result.is_counted:
        return replace(result, counted_suspects=counted_suspects(profiled, *pair))
    profile = compare_profiles(profiled, *pair)
    return replace(result, suspects=profile.suspects, profile=profile)


def readings_of(store: RunStore, label: str, measure: Measure, rounds: list[Round]) -> Readings:
    return Readings(measure, rounds, store.facts.workloads[label].kind in LOAD_KINDS, store.version)
