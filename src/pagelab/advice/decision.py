"""The one rule by which a size is chosen: stay, unless another wins beyond the margin."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pagelab.advice.candidates import Sizes
from pagelab.lab.outcomes import Result, Run


@dataclass(frozen=True)
class Decision:
    sizes: Sizes
    reasons: tuple[str, ...]


def decide(run: Run, baseline: Sizes, candidates: Sequence[Sizes]) -> Decision:
    """A candidate wins if it is faster on some workload, and shown to be no slower on every other."""
    results = {
        sizes: [result for result in run.results if result.variant == sizes.label(baseline)]
        for sizes in candidates
    }
    margin = run.margin_percent
    reasons = [_evidence(sizes.label(baseline), found, margin) for sizes, found in results.items() if found]
    if run.failures:
        failed = [
            f"{each.label} failed on {each.variant}: {each.cause.rstrip('.')}." for each in run.failures
        ]
        return Decision(baseline, ("No size can win while a workload fails.", *failed, *reasons))
    gains = {sizes: _mean_change(found) for sizes, found in results.items() if _wins(found, margin)}
    if not gains:
        return Decision(baseline, (f"No other size wins beyond the margin of {margin:g}%.", *reasons))
    # Of those that are as good as the best, the one that moves the fewest limits.
    close = [sizes for sizes, gain in gains.items() if gain <= min(gains.values()) + margin]
    chosen = min(
        close, key=lambda sizes: (abs(math.log2(sizes.block_size / baseline.block_size)), gains[sizes])
    )
    summary = (
        f"{chosen.label(baseline)} takes {-gains[chosen]:.1f}% less time than {baseline.label(baseline)}"
    )
    several = len(results[chosen]) > 1
    return Decision(chosen, (summary + ", as a geometric mean of the workloads" * several + ".", *reasons))


def _wins(results: list[Result], margin: float) -> bool:
    return any(result.verdict == "faster" for result in results) and not _may_be_slower(results, margin)


def _may_be_slower(results: list[Result], margin: float) -> list[Result]:
    return [result for result in results if result.high_percent > margin]


def _mean_change(results: list[Result]) -> float:
    return 100 * (statistics.geometric_mean(1 + result.change_percent / 100 for result in results) - 1)


def _evidence(label: str, results: list[Result], margin: float) -> str:
    figures = "; ".join(
        f"{each.label} {each.change_percent:+.1f}% ({each.low_percent:+.1f} to {each.high_percent:+.1f}, "
        f"{each.verdict})"
        for each in results
    )
    is_open = not _wins(results, margin) and all(result.verdict != "slower" for result in results)
    needed = max(result.seconds_needed or 0 for result in results)
    if is_open and needed and any(result.low_percent < -margin for result in results):
        return f"{label}: {figures}. A --budget of about {math.ceil(needed / 60)}min would tell."
    return f"{label}: {figures}."
