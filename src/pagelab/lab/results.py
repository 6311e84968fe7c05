"""What a stored run says. This is all computed from its raw samples, each time it is read."""

import math
import statistics
from pathlib import Path
from typing import Any

from pagelab.errors import Refused
from pagelab.lab.outcomes import Failure, Measured, Result, Run
from pagelab.lab.sides.base import Sample
from pagelab.lab.statistics import estimate, paired_log_ratio
from pagelab.lab.store import RUN_VERSION, Round, RunStore, open_run

_LEAST_ROUNDS_FOR_AN_INTERVAL = 2
_PERCENTILES = {"latency_p50_seconds": 0.5, "latency_p99_seconds": 0.99, "latency_p999_seconds": 0.999}
_SAMPLES_BEYOND_A_PERCENTILE = 10


def read_run(directory: str | Path) -> Run:
    with open_run(Path(directory).absolute()) as store:
        return summarise(store)


def stored_study(store: RunStore) -> dict[str, Any]:
    study: dict[str, Any] | None = store.get("study")
    if study is None:
        raise Refused(f'the run in "{store.directory}" was stopped before it began', hint="Start it again.")
    return study


def summarise(store: RunStore) -> Run:
    study = stored_study(store)
    variants, workloads, failed = store.get("variants"), store.get("workloads"), store.get("failures", {})
    round_seconds = store.round_seconds()
    is_complete = store.get("is_complete", False)
    warnings = list(store.get("warnings", {}).values())
    if not is_complete:
        warnings.append(
            f"This run is unfinished after {len(round_seconds)} rounds; `pagelab run` on it goes on."
        )
    measured = {label: store.rounds_of(label) for label in workloads if label not in failed}
    comparisons = len(measured) * (len(variants) - 1)
    results = [
        _result(store, label, rounds, position, comparisons)
        for label, rounds in measured.items()
        for position in range(1, len(variants))
        if len(rounds) >= _LEAST_ROUNDS_FOR_AN_INTERVAL
    ]
    return Run(
        format_version=RUN_VERSION,
        directory=store.directory,
        is_complete=is_complete,
        rounds=len(round_seconds),
        seconds=sum(round_seconds),
        margin_percent=study["margin"],
        results=tuple(results),
        failures=tuple(
            Failure(workload["name"], workload["case"], **failed[label])
            for label, workload in workloads.items()
            if label in failed
        ),
        warnings=tuple(warnings),
        variants=tuple(variants),
        environment=store.get("environment"),
        study=study | {"seed": store.get("seed")},
    )


def _result(store: RunStore, label: str, rounds: list[Round], position: int, comparisons: int) -> Result:
    workload, survey = store.get("workloads")[label], store.get("surveys")[label]
    tuning = store.get("tunings")[label]
    labels = [variant["label"] for variant in store.get("variants")]
    is_throughput = workload["kind"] == "pgbench"
    ratio = _throughput_log_ratio if is_throughput else _operation_log_ratio
    ratios = [ratio(sides[0], sides[position]) for sides in rounds]
    found = estimate(ratios, comparisons, store.get("study")["margin"], keep_outliers=is_throughput)

    def measured(side: int, value: float) -> Measured:
        observation = survey["observations"][side]
        load = _load([sample for sides in rounds for sample in sides[side]]) if is_throughput else {}
        return Measured(value, observation["counters"], load, observation["plan"], tuning["effective"][side])

    # The two times are set around their common level by the paired change, so that they agree with it.
    # Separate averages would drift apart with the machine.
    typical = (
        _per_transaction if is_throughput else lambda samples: statistics.median(s.value for s in samples)
    )
    level = statistics.geometric_mean(typical(sides[side]) for sides in rounds for side in (0, position))
    half_change = math.sqrt(1 + found.change / 100)
    return Result(
        workload=workload["name"],
        case=workload["case"],
        variant=labels[position],
        baseline=labels[0],
        point={},
        change_percent=found.change,
        low_percent=found.low,
        high_percent=found.high,
        verdict=found.verdict,
        rounds=len(rounds),
        seconds_needed=found.rounds_needed and found.rounds_needed * statistics.fmean(store.round_seconds()),
        unit=workload["metric"] or "seconds",
        on_baseline=measured(0, level / half_change),
        on_variant=measured(position, level * half_change),
        counted_over=workload["clients"] * workload["transactions"] if is_throughput else 1,
        warnings=(*tuning["warnings"], *survey["warnings"]),
    )


def _operation_log_ratio(baseline: list[Sample], variant: list[Sample]) -> float:
    return paired_log_ratio([sample.value for sample in baseline], [sample.value for sample in variant])


def _throughput_log_ratio(baseline: list[Sample], variant: list[Sample]) -> float:
    """Total time over total work: here a rare stall is part of the answer."""
    return math.log(_per_transaction(variant) / _per_transaction(baseline))


def _per_transaction(samples: list[Sample]) -> float:
    return sum(sample.value for sample in samples) / sum(sample.work for sample in samples)


def _load(samples: list[Sample]) -> dict[str, float]:
    latencies = sorted(latency for sample in samples for latency in sample.latencies)
    return {"transactions_per_second": 1 / _per_transaction(samples)} | {
        name: latencies[int(len(latencies) * share)]
        for name, share in _PERCENTILES.items()
        if len(latencies) * (1 - share) >= _SAMPLES_BEYOND_A_PERCENTILE
    }
