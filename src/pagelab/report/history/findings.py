"""The words and tables for a history's steps and drift, shared by all its forms."""

from collections.abc import Iterator
from typing import NamedTuple

from pagelab.base.units import format_seconds
from pagelab.build import short_hash
from pagelab.lab import Drift, History, HistoryStep, Trend
from pagelab.report.runs.wording import STYLES, interval_text, shortened, signed
from pagelab.report.tables.table import Styled, Table

_MOST_SKIPS_LISTED = 10
_SHORTEST_SUBJECT = 16


class NumberedStep(NamedTuple):
    number: int
    step: HistoryStep
    position: int


def steps_of(history: History, trend: Trend) -> list[NumberedStep]:
    positions = {point.commit: point.position for point in trend.points}
    own = (step for step in history.steps if step.measured_label == trend.measured_label)
    return [NumberedStep(number, step, positions[step.commit]) for number, step in enumerate(own, 1)]


def drifts_of(history: History, trend: Trend) -> list[Drift]:
    return [drift for drift in history.drifts if drift.measured_label == trend.measured_label]


def decimals_of(history: History) -> int:
    return 2 if history.margin_percent < 1 else 1


def headline(history: History) -> str:
    steps = {0: "No step", 1: "1 step"}.get(len(history.steps), f"{len(history.steps)} steps")
    drifts = {0: "no drift", 1: "1 drift"}.get(len(history.drifts), f"{len(history.drifts)} drifts")
    span = f"{short_hash(history.reference)}..{short_hash(history.commits[-1].commit)}"
    return f"{steps} and {drifts}{'' if history.is_complete else ' so far'} in {span}"


def description(history: History) -> str:
    after, machine = history.commits[1:], history.environment
    return (
        f"{sum(each.state == 'measured' for each in after)} of {len(after)} commits measured; "
        f"{history.rounds} rounds in {format_seconds(round(history.seconds))}; "
        f"{machine['cpu']}, {machine['cores']} cores"
    )


def trend_title(history: History, trend: Trend) -> str:
    last = trend.points[-1]
    change = signed(last.fitted_percent, decimals_of(history))
    return f"{trend.measured_label}: {change}% at {short_hash(last.commit)}"


def findings_table(history: History, trend: Trend, width: int | None = None) -> Table:
    """List a trend's steps, then its drift. With a `width`, the subjects are cut to fit."""
    decimals, steps, drifts = decimals_of(history), steps_of(history, trend), drifts_of(history, trend)

    def figures(found: HistoryStep | Drift) -> list[str | Styled]:
        style = STYLES["slower" if found.is_worse else "faster"]
        change = Styled(f"{signed(found.change_percent, decimals)}%", style)
        return [change, interval_text(found.low_percent, found.high_percent, decimals)]

    rows = [
        [f"{number}{'*' * (len(step.suspects) > 1)}", short_hash(step.commit), *figures(step)]
        for number, step, _ in steps
    ]
    rows += [["drift", short_hash(drift.until), *figures(drift)] for drift in drifts]
    subjects = [step.subject for _, step, _ in steps]
    subjects += [f"{drift.commits} commits after {short_hash(drift.since)}" for drift in drifts]
    columns = ["step", "commit", "change", "interval"]
    if width:
        used = sum(
            max(map(len, column)) + 2 for column in zip(*Table(columns, rows).plain_rows(), strict=True)
        )
        subjects = [shortened(subject, max(width - used, _SHORTEST_SUBJECT)) for subject in subjects]
    rows = [[*row, subject] for row, subject in zip(rows, subjects, strict=True)]
    notes = [_doubt(history, number, step) for number, step, _ in steps if len(step.suspects) > 1]
    return Table([*columns, "subject"], rows, ["change", "interval"], footnotes=notes)


def notes(history: History) -> Iterator[str]:
    skipped = [each for each in history.commits if each.state == "skipped"]
    for each in skipped[:_MOST_SKIPS_LISTED]:
        yield f"Skipped {short_hash(each.commit)} ({each.subject}): {each.reason}"
    if len(skipped) > _MOST_SKIPS_LISTED:
        yield f"{len(skipped) - _MOST_SKIPS_LISTED} more commits were skipped. The JSON and the CSV list all."
    yield from (f"Note: {warning}" for warning in history.warnings)
    if history.trends:
        are_times = all(trend.quantity == "time" for trend in history.trends)
        yield (
            f"Each commit is compared with the reference, {short_hash(history.reference)}. Positive is "
            f"{'slower' if are_times else 'a higher figure'}. A step is a change of more than "
            f"{history.margin_percent:g}% at one commit. Drift is such a change over several commits, of "
            "which none stands out. Their intervals are 95% confidence intervals, corrected for the number "
            "of commits, workloads and measures."
        )


def _doubt(history: History, number: int, step: HistoryStep) -> str:
    states = [each.state for each in history.commits if each.commit in step.suspects]
    parts = [f"{states.count(state)} {state}" for state in ("untested", "skipped") if state in states]
    untried = f" ({' and '.join(parts)})" if parts else ""
    first, last = (short_hash(step.suspects[at]) for at in (0, -1))
    return f"* Step {number} may come from any of the {len(states)} commits from {first} to {last}{untried}."
