"""Compute a history's trends, steps and drift from the runs of its commits, each time that it is read."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pagelab.lab.analysis.count_looks import RESOLUTION_PERCENT
from pagelab.lab.analysis.result_types import RISE_AND_FALL, Commit
from pagelab.lab.commits.history.branch import split_range
from pagelab.lab.commits.history.commit_runs import CommitRun, Reading, Series, read_commit_run
from pagelab.lab.commits.history.noise import Level
from pagelab.lab.commits.history.results import Drift, History, HistoryStep, Trend, TrendPoint
from pagelab.lab.commits.history.shifts import Shift, Shifts, find_shifts
from pagelab.lab.commits.history.store import HISTORY_VERSION, StoredHistory, run_directory
from pagelab.lab.commits.summary import merge_note
from pagelab.lab.runs.samples import INSTRUCTIONS
from pagelab.lab.study.model import Study
from pagelab.lab.study.repeat_command import command_for


class HistoryReader:
    """It reads each commit's run once, so it can be asked again after every new commit."""

    def __init__(self, stored: StoredHistory, directory: Path) -> None:
        self._stored, self._directory = stored, directory
        self._read: dict[str, CommitRun] = {}

    def shifts(self) -> dict[Series, Shifts]:
        by_series = self._readings()
        return {
            series: _find(series, readings, self._stored.study["margin"], len(by_series))
            for series, readings in by_series.items()
        }

    def summary(self) -> History:
        stored, commits, runs = self._stored, self._stored.commits, self._runs()
        by_series, shifts = self._readings(), self.shifts()
        jumps = [(series, jump) for series, found in shifts.items() for jump in found.steps]
        steps = [
            HistoryStep(
                **_finding(series, shift),
                commit=commits[shift.new].commit,
                subject=commits[shift.new].subject,
                parent=commits[shift.old].commit,
                suspects=tuple(each.commit for each in commits[first : last + 1]),
            )
            for series, (shift, first, last) in sorted(jumps, key=lambda pair: pair[1].shift.new)
        ]
        drifts = [
            Drift(
                **_finding(series, shift),
                since=commits[shift.old].commit,
                until=commits[shift.new].commit,
                commits=shift.new - shift.old,
            )
            for series, found in shifts.items()
            for shift in found.drifts
        ]
        return History(
            format_version=HISTORY_VERSION,
            directory=self._directory,
            is_complete=stored.is_complete,
            repository=stored.repository,
            range=stored.range,
            reference=commits[0].commit,
            every=stored.every,
            margin_percent=stored.study["margin"],
            rounds=sum(run.rounds for run in runs.values()),
            seconds=sum(run.seconds for run in runs.values()),
            steps=tuple(steps),
            drifts=tuple(drifts),
            trends=tuple(self._trend(series, by_series[series], shifts[series]) for series in by_series),
            commits=tuple(Commit(each.commit, each.subject, each.state, each.reason) for each in commits),
            warnings=tuple(self._warnings(runs, steps)),
            environment=stored.environment,
            study={key: value for key, value in stored.study.items() if key != "variants"}
            | {"seed": stored.seed},
            command=self._command(),
        )

    def _runs(self) -> dict[int, CommitRun]:
        names = {
            at: each.run for at, each in enumerate(self._stored.commits) if at and each.state == "measured"
        }
        for name in set(names.values()) - self._read.keys():
            self._read[name] = read_commit_run(run_directory(self._directory, name))
        return {position: self._read[name] for position, name in names.items()}

    def _readings(self) -> dict[Series, dict[int, Reading]]:
        by_series: dict[Series, dict[int, Reading]] = {}
        for position, run in self._runs().items():
            for series, reading in run.readings.items():
                by_series.setdefault(series, {})[position] = reading
        return by_series

    def _trend(self, series: Series, readings: dict[int, Reading], found: Shifts) -> Trend:
        commits, measure = self._stored.commits, series.measure
        points = tuple(
            TrendPoint(
                commit=commits[position].commit,
                position=position,
                change_percent=reading.estimate.change,
                low_percent=reading.estimate.low,
                high_percent=reading.estimate.high,
                fitted_percent=fitted,
                rounds=reading.rounds,
                value=reading.value,
                reference_value=reading.reference_value,
                run=run_directory(self._directory, commits[position].run),
            )
            for (position, reading), fitted in zip(readings.items(), found.fitted[1:], strict=True)
        )
        return Trend(*series[:2], measure.name, measure.unit, measure.quantity, points, found.fitted[0])

    def _warnings(self, runs: dict[int, CommitRun], steps: list[HistoryStep]) -> Iterator[str]:
        stored, commits = self._stored, self._stored.commits
        alike: dict[str, dict[int, str]] = {}  # Warnings that differ only in hashes and numbers are one.
        for position, run in runs.items():
            for text in (*run.warnings, *commits[position].reason.splitlines()):
                alike.setdefault(re.sub(r"[0-9a-f]{12}|\d[\d, ]*", "", text), {})[position] = text
        for texts in alike.values():
            (position, text), *more = texts.items()
            yield f"At {commits[position].short}{f' and {len(more)} more' * bool(more)}: {text}"
        for name in next((run.circumstances for run in runs.values()), {}):
            if len(values := dict.fromkeys(str(run.circumstances[name]) for run in runs.values())) > 1:
                yield f"The {name} changed between commits, which can make a step: {'; '.join(values)}."
        for each in commits:
            if each.is_merge and any(step.commit == each.commit for step in steps):
                yield merge_note(each.short)
        if not stored.is_complete:
            yield "This history is unfinished; `pagelab run` on its directory resumes it."

    def _command(self) -> str:
        stored = self._stored
        study = Study.model_validate(stored.study | {"variants": (), "seed": stored.seed})
        span = f"{stored.commits[0].short}..{split_range(stored.range)[1]}"
        own = ["--every", str(stored.every)] * (stored.every > 1) + ["--no-narrowing"] * (not stored.narrows)
        options = shlex.split(command_for(study))[2:]
        return shlex.join(["pagelab", "history", stored.repository, span, *own, *options])


def _find(series: Series, readings: dict[int, Reading], margin_percent: float, series_count: int) -> Shifts:
    measure = series.measure
    is_counted = measure.reading == INSTRUCTIONS
    return find_shifts(
        [Level(position, each.log_ratio, each.error, each.rounds) for position, each in readings.items()],
        margin_percent,
        series_count=series_count,
        least_error=RESOLUTION_PERCENT / 100 * is_counted,
        # A count or a size that goes up and down between commits really does so.
        may_scatter=not is_counted and measure.quantity != "size",
    )


def _finding(series: Series, shift: Shift) -> dict[str, Any]:
    return {
        "workload": series.workload,
        "case": series.case,
        "measure": series.measure.name,
        "change_percent": shift.change,
        "low_percent": shift.low,
        "high_percent": shift.high,
        "verdict": RISE_AND_FALL[series.measure.quantity][shift.change < 0],
    }
