"""The words for a run's variants, numbers and verdicts, shared by all its forms."""

import re
import string
from collections.abc import Callable, Iterable

from pagelab.base.units import format_number, format_seconds, format_size
from pagelab.lab import RISE_AND_FALL, Cliff, Failure, Result, Run, label_of, with_measure
from pagelab.report.runs.counters import COUNTERS
from pagelab.report.tables.table import Styled

STYLES = {"slower": "bold red", "faster": "bold green", "same": "", "unsure": "yellow"}
FORECAST_POINT = (
    "This point was added because the forecast expects the number of merge passes to change here."
)

_NOT_PRIMARY = (
    "This comparison is not primary. Those that are not are corrected as a group of their own, with a "
    "further 5% chance of a false alarm among them."
)
_FORMATS: dict[str, Callable[[float], str]] = {"seconds": format_seconds, "bytes": format_size}
_LONGEST_HEADING = 12
_CAUSES_OF_A_CLIFF = 3


def short_names(run: Run) -> dict[str, str]:
    """Map labels to column headings: the labels if all are short, or else letters. Patches get numbers."""
    numbers = {step.variant: f"patch {number}" for number, step in enumerate(run.series, 1)}
    labels = [variant["label"] for variant in run.variants if variant["label"] not in numbers]
    are_short = all(len(label) <= _LONGEST_HEADING and label not in numbers.values() for label in labels)
    return dict(zip(labels, labels if are_short else string.ascii_uppercase, strict=False)) | numbers


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - len("...")] + "..."


def signed(percent: float, decimals: int = 1) -> str:
    percent = round(percent, decimals) or 0.0  # This turns -0.0 into 0.0.
    return (
        f"{percent:+.{decimals}f}" if abs(percent) < 100 else f"{percent:+.0f}" if percent < 1e6 else "+inf"
    )


def interval_text(low_percent: float, high_percent: float, decimals: int = 1) -> str:
    return f"{signed(low_percent, decimals)} to {signed(high_percent, decimals)}"


def change_and_interval(result: Result) -> tuple[str, str]:
    decimals = 2 if result.is_counted else 1
    return f"{signed(result.change_percent, decimals)}%", interval_text(
        result.low_percent, result.high_percent, decimals
    )


def verdict_text(result: Result) -> str:
    if result.fails_more:
        return "unsure, failures differ"
    if result.seconds_needed:
        return f"unsure, needs {_as_budget(result.seconds_needed)}"
    if result.verdict == "same" and result.low_percent * result.high_percent > 0:
        return f"{result.direction}, within the margin"
    return verdict_word(result)


def verdict_word(result: Result) -> str:
    return result.direction if result.tone in ("slower", "faster") else result.verdict


def has_other_measures(run: Run) -> bool:
    return any(result.measure != "time" for result in run.results)


def once_for_all_measures(results: Iterable[Result]) -> list[Result]:
    """Keep one result for each workload and pair. Its counters and plans are those of the others too."""
    kept: dict[tuple[str, str, str], Result] = {}
    for result in results:
        kept.setdefault((result.full_label, result.baseline, result.variant), result)
    return list(kept.values())


def _as_budget(seconds: float) -> str:
    minutes = seconds / 60
    return f"{minutes / 60:.0f}h" if minutes > 120 else f"{max(minutes, 1):.0f}min"


def log_beyond_cause(failure: Failure) -> str:
    """Return the server's log without what the cause already says, and without repeats from other clients."""
    kept = []
    for entry in dict.fromkeys(re.split(r"\n(?!\t)", failure.log)):
        error = re.fullmatch(r"ERROR: +(.*?)(?: at character \d+)?", entry)
        if not (error and error[1] in failure.cause):
            kept.append(entry.replace("\n\t", "\n"))
    return "\n".join(kept)


def shown_as(result: Result) -> Callable[[float], str]:
    return format_number if result.is_metric else _FORMATS.get(result.unit, format_number)


def common_warnings(run: Run) -> list[str]:
    """Return the warnings that every result has, so that they are printed only once."""
    first = run.results[0].warnings if len(run.results) > 1 else ()
    return [warning for warning in first if all(warning in result.warnings for result in run.results)]


def result_notes(result: Result, common: list[str]) -> list[str]:
    notes = [warning for warning in result.warnings if warning not in common]
    if result.is_metric:
        rise = RISE_AND_FALL[result.quantity][0]
        notes.append(f'These are values of the column "{result.unit}", and a higher value counts as {rise}.')
    return notes if result.is_primary else [*notes, _NOT_PRIMARY]


def styled_change(percent: float) -> Styled:
    return Styled(f"{signed(percent)}%", STYLES["slower" if percent > 0 else "faster"])


def run_description(run: Run) -> str:
    """Return one line with the PostgreSQL versions, the length of the run and its machines."""
    versions = " and ".join(dict.fromkeys(variant["version"] for variant in run.variants))
    machines = [host.environment for host in run.hosts] or [run.environment]
    where = "; ".join(dict.fromkeys(f"{machine['cpu']}, {machine['cores']} cores" for machine in machines))
    hosts = ", ".join(f"{host.name} ({host.rounds})" for host in run.hosts)
    rounds = (
        f"{run.rounds} round{'s' * (run.rounds != 1)} in {format_seconds(round(run.seconds) or run.seconds)}"
    )
    parts = [versions and f"PostgreSQL {versions}", f"{rounds} on {hosts}" if hosts else rounds, where]
    return "; ".join(filter(None, parts))


def confidence_note(run: Run) -> str:
    kind = "comparison" if all(result.is_primary for result in run.results) else "primary comparison"
    corrections = []
    if len(run.results) > 1 or run.comparisons != 1:
        count = "multiple" if run.commits else run.comparisons
        corrections.append(f"{count} {kind}{'' if count == 1 else 's'}")
    if run.looks:
        corrections.append(f"{run.looks} early {'look' if run.looks == 1 else 'looks'}")
    start = "The interval is a 95% confidence interval"
    if len(run.results) != 1:
        start = "Intervals are 95% confidence intervals"
    return f"{start}, corrected for {' and '.join(corrections)}." if corrections else f"{start}."


def sign_note(run: Run) -> str:
    are_times = all(result.quantity == "time" for result in run.results)
    return "Positive is slower." if are_times else "Positive means that the variant's figure is higher."


def legend(run: Run) -> list[str]:
    if not run.results:
        return []
    notes = [
        f"{sign_note(run)} A change below the margin of {run.margin_percent:g}% is too small to matter. "
        f"{confidence_note(run)} The change comes from paired measurements, so it can differ from the ratio "
        f"of the two {'figures' if has_other_measures(run) else 'times'}."
    ]
    if early := sum(result.is_decided_early for result in run.results):
        which = (
            "Every result was" if early == len(run.results) else f"{early} of {len(run.results)} results were"
        )
        notes.append(f"{which} decided before the budget was spent. With --rounds, nothing stops early.")
    if needed := {_as_budget(result.seconds_needed) for result in run.results if result.seconds_needed}:
        budget = f"--budget {needed.pop()}" if len(needed) == 1 else '--budget set to the time after "needs"'
        notes.append(f"To decide an unsure verdict, run again with {budget}.")
    return notes


def cliff_place(cliff: Cliff) -> str:
    """Name the workload and the other sweep's value at a cliff, such as `sort width=64`."""
    others = {name: value for name, value in cliff.before.items() if name != cliff.axis}
    return with_measure(label_of(cliff.workload, cliff.case, others), cliff.measure)


def cliff_figure(cliff: Cliff) -> str:
    return "time" if cliff.measure == "time" else "figure"


def cliff_causes(cliff: Cliff) -> list[str]:
    causes = ["the plan changes"] if cliff.plan_changed else []
    for moved in cliff.counters[:_CAUSES_OF_A_CLIFF]:
        name, show = COUNTERS[moved.name]
        text = f"{name} {show(moved.variant_before)} to {show(moved.variant_after)}"
        if cliff.kind == "change" and moved.baseline_before is not None and moved.baseline_after is not None:
            text += f" (baseline {show(moved.baseline_before)} to {show(moved.baseline_after)})"
        causes.append(text)
    return causes
