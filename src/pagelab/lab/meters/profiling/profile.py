"""Compare two sides' samples, to find the functions and instructions whose time per operation changed."""

import math
import operator
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from pagelab.lab.meters.profiling.recorded import KERNEL_MARK, Recorded, RecordedInstruction, RecordedSide

_SUSPECTS_EACH_WAY, _LISTINGS_EACH_WAY = 10, 3
_QUANTILE = 0.975
_TRIMMED_SHARE, _LEAST_PASSES_TO_TRIM = 0.25, 5  # The share is cut from both ends.


@dataclass(frozen=True)
class Instruction:
    address: str
    text: str
    seconds: float
    file: str
    line: int
    source: str
    inlined_from: str


@dataclass(frozen=True)
class Division:
    """A division instruction that the other side lacks. Its time includes that of the next instruction."""

    side: Literal["baseline", "variant"]
    instruction: Instruction


@dataclass(frozen=True)
class Suspect:
    """A function whose time changed. Times are its own CPU time, per operation or pgbench transaction."""

    function: str
    module: str
    baseline_seconds: float
    variant_seconds: float
    change_seconds: float
    noise_seconds: float  # Half of the change's 95% interval.
    baseline_instructions: tuple[Instruction, ...]
    variant_instructions: tuple[Instruction, ...]
    divisions: tuple[Division, ...]


@dataclass(frozen=True)
class Stacks:
    samples: dict[str, int]
    seconds_each: float  # What one sample adds to the time of an operation.


@dataclass(frozen=True)
class Profile:
    per: str
    passes: int
    baseline_seconds: float
    variant_seconds: float
    noise_seconds: float
    warnings: tuple[str, ...]
    suspects: tuple[Suspect, ...] = field(repr=False)  # They are sorted by growth, largest first.
    baseline_stacks: Stacks = field(repr=False)
    variant_stacks: Stacks = field(repr=False)


def compare_profiles(recorded: Recorded, baseline: int, variant: int) -> Profile:
    old, new = recorded["sides"][str(baseline)], recorded["sides"][str(variant)]
    period = recorded["sample_seconds"]
    whole = _change(old, new)
    grown, shrunk = most_changed(old, new)
    listed = {*grown[:_LISTINGS_EACH_WAY], *shrunk[:_LISTINGS_EACH_WAY]}
    return Profile(
        per=recorded["per"],
        passes=len(old["operations"]),
        baseline_seconds=period * whole.before,
        variant_seconds=period * whole.after,
        noise_seconds=period * whole.noise,
        warnings=tuple(dict.fromkeys([*recorded["warnings"], *old["warnings"], *new["warnings"]])),
        suspects=tuple(_suspect(name, old, new, period, name in listed) for name in grown + shrunk[::-1]),
        baseline_stacks=stacks_of(recorded, old),
        variant_stacks=stacks_of(recorded, new),
    )


def stacks_of(recorded: Recorded, side: RecordedSide) -> Stacks:
    return Stacks(side["stacks"], recorded["stack_seconds"] / sum(side["operations"]))


def most_changed(old: RecordedSide, new: RecordedSide) -> tuple[list[str], list[str]]:
    """Return the functions that grew and those that shrank, each with the largest change first."""
    changes = {
        function: _change(old, new, function).size for function in sorted({*old["samples"], *new["samples"]})
    }
    ranked = sorted(changes, key=lambda function: -abs(changes[function]))
    grown, shrunk = ([name for name in ranked if changes[name] * sign > 0] for sign in (1, -1))
    return grown[:_SUSPECTS_EACH_WAY], shrunk[:_SUSPECTS_EACH_WAY]


class _Change(NamedTuple):
    """A change in the number of samples per operation."""

    before: float
    after: float
    noise: float

    @property
    def size(self) -> float:
        return self.after - self.before


def _change(old: RecordedSide, new: RecordedSide, function: str | None = None) -> _Change:
    """Compare one function, or all. Extreme passes are trimmed, as one link order can double a time."""
    counts = [_counts(side, function) for side in (old, new)]
    rates = (
        map(operator.truediv, row, side["operations"]) for row, side in zip(counts, (old, new), strict=True)
    )
    passes = sorted(zip(*rates, strict=True), key=lambda pair: pair[1] - pair[0])
    cut = int(len(passes) * _TRIMMED_SHARE) if len(passes) >= _LEAST_PASSES_TO_TRIM else 0
    kept = passes[cut : len(passes) - cut]
    winsorized = [after - before for before, after in [kept[0]] * cut + kept + [kept[-1]] * cut]
    between_passes = statistics.stdev(winsorized) * math.sqrt(len(passes)) / len(kept)
    # A few passes may agree by luck, so the noise is at least the error of counting.
    counting = math.hypot(
        *(math.sqrt(sum(row)) / sum(side["operations"]) for row, side in zip(counts, (old, new), strict=True))
    )
    noise = max(
        float(stdtrit(len(kept) - 1, _QUANTILE)) * between_passes,
        statistics.NormalDist().inv_cdf(_QUANTILE) * counting,
    )
    before, after = map(statistics.fmean, zip(*kept, strict=True))
    return _Change(before, after, noise)


def _counts(side: RecordedSide, function: str | None) -> list[int]:
    """Return the number of samples in each pass, for one function or for all."""
    none = [0] * len(side["operations"])
    if function is None:
        return [sum(each) for each in zip(none, *side["samples"].values(), strict=True)]
    return side["samples"].get(function, none)


def _suspect(function: str, old: RecordedSide, new: RecordedSide, period: float, is_listed: bool) -> Suspect:
    def timed(side: RecordedSide, found: RecordedInstruction) -> Instruction:
        seconds = found["samples"] * period / sum(side["operations"])
        place = found["file"], found["line"], found["source"], found["inlined_from"]
        return Instruction(found["address"], found["text"], seconds, *place)

    def hottest(side: RecordedSide) -> tuple[Instruction, ...]:
        listing = side["listings"].get(function)
        return tuple(timed(side, found) for found in listing["hottest"]) if listing and is_listed else ()

    change = _change(old, new, function)
    return Suspect(
        function=function.removesuffix(KERNEL_MARK),
        module=(old["modules"] | new["modules"])[function],
        baseline_seconds=period * change.before,
        variant_seconds=period * change.after,
        change_seconds=period * change.size,
        noise_seconds=period * change.noise,
        baseline_instructions=hottest(old),
        variant_instructions=hottest(new),
        divisions=(
            *(Division("variant", timed(new, found)) for found in _extra_divisions(function, new, old)),
            *(Division("baseline", timed(old, found)) for found in _extra_divisions(function, old, new)),
        ),
    )


def _extra_divisions(function: str, side: RecordedSide, other: RecordedSide) -> list[RecordedInstruction]:
    listing, other_listing = side["listings"].get(function), other["listings"].get(function)
    if not listing or not other_listing:
        return []
    # A patch moves source lines, so divisions are matched by the text of their line.
    unmatched = Counter(found["source"] for found in other_listing["divisions"])
    if not other_listing["is_present"]:  # The other side may have inlined the function into another one.
        everywhere = (found for each in other["listings"].values() for found in each["divisions"])
        unmatched.update(found["source"] for found in everywhere if found["source"])
    extra = []
    for found in sorted(listing["divisions"], key=lambda found: found["samples"]):
        unmatched[found["source"]] -= 1
        if unmatched[found["source"]] < 0:
            extra.append(found)
    surplus = max(len(listing["divisions"]) - len(other_listing["divisions"]), 0)
    return extra[::-1][:surplus]
