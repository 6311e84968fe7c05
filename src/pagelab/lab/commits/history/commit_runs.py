"""Read what a history needs from the run of one commit."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit

from pagelab.lab.analysis.run_reader import readings_of
from pagelab.lab.analysis.statistics import FALSE_ALARM_RATE, Estimate
from pagelab.lab.runs.store import open_run
from pagelab.lab.study.measures import Measure, measures_of


class Series(NamedTuple):
    workload: str
    case: str
    measure: Measure


class Reading(NamedTuple):
    estimate: Estimate
    log_ratio: float
    error: float  # The standard error of the logarithm.
    rounds: int
    reference_value: float
    value: float


class CommitRun(NamedTuple):
    readings: dict[Series, Reading]
    rounds: int
    seconds: float
    warnings: list[str]
    circumstances: dict[str, Any]  # These should be the same for all commits.


def read_commit_run(directory: Path) -> CommitRun:
    with open_run(directory) as store:
        facts, readings = store.facts, {}
        warnings = list(facts.warnings.values())
        for label, workload in facts.workloads.items():
            if label in facts.failures:
                continue
            rounds = store.rounds_of(label)
            notes = [*facts.tunings[label].warnings, *facts.surveys[label].warnings]
            for measure in measures_of(workload):
                seen = readings_of(store, label, measure, rounds)
                # A bias is the same in every round, so it is added to the errors later and not here.
                ratios = seen.ratios(0, 1)
                found = ratios._replace(bias_percent=0).estimate(1, facts.study["margin"])
                if ratios.zero_side or found.low <= -100:
                    notes.append(f"Its {measure.name} is left out: it is zero on one side, or varies wildly.")
                    continue
                low, centre, high = (math.log1p(each / 100) for each in (found.low, found.change, found.high))
                error = (high - low) / 2 / float(stdtrit(len(rounds) - 1, 1 - FALSE_ALARM_RATE / 2))
                readings[Series(workload.name, workload.case, measure)] = Reading(
                    ratios.estimate(1, facts.study["margin"]),
                    centre,
                    error,
                    len(rounds),
                    *map(seen.value, (0, 1)),
                )
            warnings += [f"{label}: {note}" for note in notes]
        seconds = store.round_seconds()
        circumstances = {"processor": facts.environment["cpu"], "compiler": facts.variants[0]["compiler"]}
        return CommitRun(readings, len(seconds), sum(seconds), warnings, circumstances)
