"""The rule that chooses a block size: stay, unless another size is faster by more than the margin."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pagelab.advice.alternatives import Alternative
from pagelab.advice.candidates import BlockSizes
from pagelab.lab import ROWS_DIFFER, Result, Run


@dataclass(frozen=True)
class Decision:
    sizes: BlockSizes
    reasons: tuple[str, ...]
    what_would_decide: str = ""  # Empty if the question is settled.
    alternative: Alternative | None = None


def decide(
    run: Run, baseline: BlockSizes, candidates: Sequence[BlockSizes], alternatives: Sequence[Alternative] = ()
) -> Decision:
    """Choose a size. A candidate wins if it is faster on some workload and shown to be no slower on any.

    A setting that gains as much as the best size is chosen instead of it.
    """
    margin, baseline_label = run.margin_percent, baseline.label(baseline)
    labels = [*(sizes.label(baseline) for sizes in candidates), *(each.label for each in alternatives)]
    by_label = {label: [result for result in run.results if result.variant == label] for label in labels}
    results = {sizes: by_label[sizes.label(baseline)] for sizes in candidates}
    reasons = [_evidence(label, found) for label, found in by_label.items() if found]
    if run.failures:
        failed = [f"{each.label} failed on {each.variant}." for each in run.failures]
        next_step = _after_failures(run, baseline, results)
        return Decision(baseline, ("No size can win while a workload fails.", *failed, *reasons), next_step)

    def gain_of(label: str) -> str:
        found = by_label[label]
        is_timed, gain = all(result.quantity == "time" for result in found), -_mean_change(found)
        summary = f"takes {gain:.1f}% less time" if is_timed else f"does {gain:.1f}% better"
        return f"{label} {summary} than {baseline_label}" + (
            ", as a geometric mean of the workloads." if len(found) > 1 else "."
        )

    gains = {sizes: _mean_change(found) for sizes, found in results.items() if _wins(found, margin)}
    best_gain = min(gains.values(), default=0)
    rivals = sorted(alternatives, key=lambda each: _mean_change(by_label[each.label]))
    rivals = [each for each in rivals if _mean_change(by_label[each.label]) <= best_gain + margin]
    cheap = next((each for each in rivals if _wins(by_label[each.label], margin)), None)
    # A size that is still open matters only if it could beat the best that is known.
    bar = _mean_change(by_label[cheap.label]) - margin if cheap else math.inf
    undecided = [
        result
        for found in results.values()
        if not gains and _is_undecided(found, margin) and min(each.worsening.low for each in found) < bar
        for result in found
    ]
    if undecided:
        summary = f"The measurements neither show nor rule out a gain beyond the margin of {margin:g}%."
        known = [gain_of(cheap.label)] if cheap else []
        return Decision(baseline, (summary, *known, *reasons), _next_step(undecided))
    if cheap:
        summary = f"{gain_of(cheap.label)} No other size gains more, and a setting needs no conversion."
        return Decision(baseline, (summary, *reasons), alternative=cheap)
    if not gains:
        return Decision(baseline, (f"No other size wins beyond the margin of {margin:g}%.", *reasons))
    # Among the winners within the margin of the best, prefer the size nearest to the present one.
    close = [sizes for sizes, gain in gains.items() if gain <= best_gain + margin]
    chosen = min(
        close, key=lambda sizes: (abs(math.log2(sizes.block_size / baseline.block_size)), gains[sizes])
    )
    if rival := next((each for each in rivals if _is_undecided(by_label[each.label], margin)), None):
        summary = (
            f"{gain_of(chosen.label(baseline))} But {rival.label} may gain as much, without a conversion."
        )
        return Decision(baseline, (summary, *reasons), _next_step(by_label[rival.label]))
    return Decision(chosen, (gain_of(chosen.label(baseline)), *reasons))


def _wins(results: list[Result], margin: float) -> bool:
    may_be_slower = any(each.worsening.high > margin or each.fails_more == each.variant for each in results)
    return any(result.tone == "faster" for result in results) and not may_be_slower


def _is_undecided(results: list[Result], margin: float) -> bool:
    """Return whether more measurements could still make this candidate win."""
    verdicts = {result.tone for result in results}
    may_gain = any(result.worsening.low < -margin for result in results)
    return verdicts == {"unsure"} or (may_gain and "slower" not in verdicts)


def _next_step(results: list[Result]) -> str:
    if failing := next((result for result in results if result.fails_more), None):
        return f"make fewer transactions of {failing.label} fail, for example with fewer clients"
    seconds = max(result.seconds_needed or 0 for result in results)
    return f"measure again with --budget {max(math.ceil(seconds / 60), 1)}min"


def _after_failures(run: Run, baseline: BlockSizes, results: dict[BlockSizes, list[Result]]) -> str:
    """Suggest the next step. A candidate is ruled out if it cannot run a workload, but not by other rows."""
    uncompared = [failure for failure in run.failures if failure.cause.startswith(ROWS_DIFFER)]
    failed_on = {failure.variant for failure in run.failures if failure not in uncompared}
    if baseline.label(baseline) in failed_on:
        return "fix the workload that fails, and measure again"
    left = [
        sizes.spec
        for sizes, found in results.items()
        if sizes.label(baseline) not in failed_on and all(result.tone != "slower" for result in found)
    ]
    if not left:
        return ""
    step = "measure again"
    if failed_on:
        step += " with " + " ".join(f"--candidate {spec}" for spec in left)
    if uncompared:
        step = f"make {uncompared[0].label} give the same rows at every size or add --ignore-rows, and {step}"
    return step


def _mean_change(results: list[Result]) -> float:
    """Return the geometric mean of the changes, in which a gain is negative."""
    ratios = [
        (1 + result.change_percent / 100) ** (-1 if result.quantity == "score" else 1) for result in results
    ]
    return 100 * (statistics.geometric_mean(ratios) - 1) if all(ratios) else -100


def _evidence(label: str, results: list[Result]) -> str:
    figures = "; ".join(
        f"{each.measured_label} {each.change_percent:+.1f}% "
        f"({each.low_percent:+.1f} to {each.high_percent:+.1f}, {each.verdict})"
        for each in results
    )
    return f"{label}: {figures}."
