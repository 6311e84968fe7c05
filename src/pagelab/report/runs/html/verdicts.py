"""The top of the page: what was compared, the answer in a sentence, and a row for each verdict."""

import math
from collections import Counter
from typing import NamedTuple, get_args

from pagelab.lab import Result, Run, Verdict
from pagelab.report.runs.html.scales import Interval, Scale, change_scale, interval_of
from pagelab.report.runs.profiles import function_name, is_clear, signed_seconds
from pagelab.report.runs.wording import (
    FORECAST_POINT,
    common_warnings,
    interval_text,
    result_notes,
    shown_as,
    signed,
    verdict_word,
)

_LONGEST_TITLE = 70


class Headline(NamedTuple):
    tone: str
    text: str
    detail: str = ""


class Row(NamedTuple):
    result: Result
    interval: Interval
    notes: list[int]


class Verdicts(NamedTuple):
    scale: Scale
    rows: list[Row]
    notes: list[str]  # The notes are numbered from 1.
    general_notes: list[str]


def title(run: Run, names: dict[str, str]) -> str:
    if run.commits:
        return f"Bisection of {len(run.commits) - 1} commits"
    baseline, *others = names
    if run.series and len(run.series) == len(others):
        return f"A series of {_counted(len(others), 'patch', 'patches')} on {baseline}"
    whole = f"{', '.join(others)} against {baseline}"
    short = f"{', '.join(names[label] for label in others)} against {names[baseline]}"
    return whole if len(whole) <= _LONGEST_TITLE else short


def headline(run: Run, names: dict[str, str]) -> Headline:
    if run.culprits:
        worst = max(run.culprits, key=lambda culprit: abs(culprit.change_percent))
        harm = "slower" if all(result.quantity == "time" for result in run.results) else "worse"
        return Headline(
            "slower",
            f"{_counted(len(run.culprits), 'commit', 'commits')} made it {harm}",
            f"The largest step is {signed(worst.change_percent)}% on {worst.measured_label}: {worst.subject}",
        )
    results, subject = run.results, ""
    if run.series:  # A later patch may undo an earlier one, so the answer is that of them all.
        *earlier, last = (step.variant for step in run.series)
        results = tuple(each for each in results if not {each.variant, each.baseline} & set(earlier))
        names, subject = names | {last: "the whole series"}, " over the whole series"
    for verdict in ("slower", "faster"):
        if alike := [result for result in results if result.tone == verdict]:
            largest = max(alike, key=lambda result: (result.is_primary, abs(result.change_percent)))
            return _largest_change(largest, names)
    if not results:
        reason = "every workload failed" if run.failures and run.is_complete else "too few rounds have run"
        return Headline("failed" if run.failures else "unsure", f"There is no verdict: {reason}")
    if failing := next((result for result in results if result.fails_more), None):
        return Headline(
            "unsure", f"{names[failing.fails_more]} fails more transactions of {failing.full_label}"
        )
    if any(result.verdict == "unsure" for result in results):
        return Headline("unsure", f"No change is certain{subject}. More rounds are needed to rule one out")
    if run.failures:
        return Headline(
            "unsure", f"No workload that ran changed by more than {run.margin_percent:g}%{subject}"
        )
    return Headline("same", f"Nothing changed by more than {run.margin_percent:g}%{subject}")


def tally(run: Run) -> list[tuple[str, str, int]]:
    """Return the tone, the word and the count of each verdict that occurs."""
    results = sorted(run.results, key=lambda result: get_args(Verdict).index(result.tone))
    counts = Counter[tuple[str, str]]((result.tone, verdict_word(result)) for result in results)
    counts["failed", "failed"] = len(run.failures)
    return [(tone, word, count) for (tone, word), count in counts.items() if count]


def table(run: Run) -> Verdicts:
    scale = change_scale(run.results, run.margin_percent)
    everywhere = common_warnings(run)
    notes: dict[str, int] = {}
    rows = []
    for result in run.results:
        texts = result_notes(result, everywhere) + ([FORECAST_POINT] if result.is_forecast_point else [])
        numbers = sorted({notes.setdefault(text, len(notes) + 1) for text in texts})
        rows.append(Row(result, interval_of(result, scale), numbers))
    return Verdicts(scale, rows, list(notes), [*everywhere, *run.warnings])


def _largest_change(result: Result, names: dict[str, str]) -> Headline:
    amount = signed(abs(result.change_percent)).removeprefix("+")
    change = result.direction if math.isinf(result.change_percent) else f"{amount}% {result.direction}"
    variant, baseline, show = names[result.variant], names[result.baseline], shown_as(result)
    detail = (
        f"{show(result.on_variant.value)} against {show(result.on_baseline.value)}; the interval is "
        f"{interval_text(result.low_percent, result.high_percent)}%."
    )
    if result.profile and result.suspects:
        first = result.suspects[0 if result.change_percent > 0 else -1]
        if is_clear(first) and first.change_seconds * result.change_percent > 0:
            seconds = signed_seconds(first.change_seconds)
            detail += f" {function_name(first)} changed most, by {seconds} per {result.profile.per}."
    text = f"{result.measured_label} is {change} on {variant} than on {baseline}"
    return Headline(result.tone, text, detail)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"
