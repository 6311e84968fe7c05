"""The words for a run's variants, numbers and verdicts, shared by all its forms."""

import re
import string
from collections.abc import Callable

from pagelab.base.units import format_number, format_seconds
from pagelab.lab import Cliff, Failure, Result, Run, label_of
from pagelab.report.runs.counters import COUNTERS
from pagelab.report.tables.table import Styled

STYLES = {"slower": "bold red", "faster": "bold green", "same": "", "unsure": "yellow"}
FORECAST_POINT = "Added on either side of where the forecast expects a merge pass to appear."

_LONGEST_HEADING = 12
_CAUSES_OF_A_CLIFF = 3


def short_names(run: Run) -> dict[str, str]:
    """Labels as they are if all are short; else letters, which the title explains. Patches get numbers."""
    numbers = {step.variant: f"patch {number}" for number, step in enumerate(run.series, 1)}
    labels = [variant["label"] for variant in run.variants if variant["label"] not in numbers]
    are_short = all(len(label) <= _LONGEST_HEADING and label not in numbers.values() for label in labels)
    return dict(zip(labels, labels if are_short else string.ascii_uppercase, strict=False)) | numbers


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - len("...")] + "..."


def signed(percent: float) -> str:
    percent = round(percent, 1) or 0.0  # No -0.0.
    return f"{percent:+.1f}" if abs(percent) < 100 else f"{percent:+.0f}" if percent < 1e6 else "+inf"


def interval_text(low_percent: float, high_percent: float) -> str:
    return f"{signed(low_percent)} to {signed(high_percent)}"


def verdict_text(result: Result) -> str:
    if result.fails_more:
        return "unsure, failures differ"
    if result.seconds_needed:
        minutes = result.seconds_needed / 60
        return f"unsure, {minutes / 60:.0f} h" if minutes > 120 else f"unsure, {max(minutes, 1):.0f} min"
    if result.verdict == "same" and result.low_percent * result.high_percent > 0:
        return f"{'slower' if result.change_percent > 0 else 'faster'}, within the margin"
    return result.verdict


def log_beyond_cause(failure: Failure) -> str:
    """Return the server's log without what the cause already says, and without repeats from other clients."""
    kept = []
    for entry in dict.fromkeys(re.split(r"\n(?!\t)", failure.log)):
        error = re.fullmatch(r"ERROR: +(.*?)(?: at character \d+)?", entry)
        if not (error and error[1] in failure.cause):
            kept.append(entry.replace("\n\t", "\n"))
    return "\n".join(kept)


def shown_as(result: Result) -> Callable[[float], str]:
    return format_seconds if result.unit == "seconds" else format_number


def common_warnings(run: Run) -> list[str]:
    """Those that every result has, which are said once."""
    first = run.results[0].warnings if len(run.results) > 1 else ()
    return [warning for warning in first if all(warning in result.warnings for result in run.results)]


def own_notes(result: Result, common: list[str]) -> list[str]:
    metric = f'These are values of "{result.unit}", and more counts as slower.'
    return [warning for warning in result.warnings if warning not in common] + [metric] * (
        result.unit != "seconds"
    )


def styled_change(percent: float) -> Styled:
    return Styled(f"{signed(percent)}%", STYLES["slower" if percent > 0 else "faster"])


def setting_line(run: Run) -> str:
    """What was measured, for how long, and where."""
    versions = " and ".join(dict.fromkeys(variant["version"] for variant in run.variants))
    machines = [host.environment for host in run.hosts] or [run.environment]
    where = "; ".join(dict.fromkeys(f"{machine['cpu']}, {machine['cores']} cores" for machine in machines))
    hosts = ", ".join(f"{host.name} ({host.rounds})" for host in run.hosts)
    rounds = f"{run.rounds} rounds in {format_seconds(round(run.seconds) or run.seconds)}"
    return f"PostgreSQL {versions}; " * bool(versions) + rounds + f" on {hosts}" * bool(hosts) + f"; {where}"


def legend(run: Run) -> list[str]:
    if not run.results:
        return []
    intervals = "The intervals hold together at 95%"
    if run.commits:
        intervals = "The intervals of the whole range hold together at 95%, as do those of the commits"
    text = f"Positive is slower. {intervals}; the margin is {run.margin_percent:g}%."
    text += " Times are as measured, and the change comes from paired turns."
    if any(result.seconds_needed for result in run.results):
        text += " The time after unsure is about the --budget that would decide it."
    return [text]


def cliff_place(cliff: Cliff) -> str:
    """Such as `sort width=64`: the line that it lies on."""
    others = {name: value for name, value in cliff.before.items() if name != cliff.axis}
    return label_of(cliff.workload, cliff.case, others)


def cliff_causes(cliff: Cliff) -> list[str]:
    causes = ["the plan changes"] * cliff.plan_changed
    for moved in cliff.counters[:_CAUSES_OF_A_CLIFF]:
        name, show = COUNTERS[moved.name]
        text = f"{name} {show(moved.variant_before)} to {show(moved.variant_after)}"
        if cliff.kind == "change" and moved.baseline_before is not None and moved.baseline_after is not None:
            text += f" (baseline {show(moved.baseline_before)} to {show(moved.baseline_after)})"
        causes.append(text)
    return causes
