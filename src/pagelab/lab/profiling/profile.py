"""Two sides' samples, compared: which functions take more time for each operation, and in what code."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from scipy.special import stdtrit

from pagelab.lab.profiling.recorded import KERNEL_MARK, Recorded, RecordedInstruction, RecordedSide

_SUSPECTS_EACH_WAY, _LISTINGS_EACH_WAY = 10, 3
_QUANTILE = 0.975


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
    """One that the other side's function lacks. Its time includes the next instruction's."""

    side: Literal["baseline", "variant"]
    instruction: Instruction


@dataclass(frozen=True)
class Suspect:
    """Times are CPU time in the function itself, for one operation or pgbench transaction."""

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
    warnings: tuple[str, ...]
    suspects: tuple[Suspect, ...] = field(repr=False)  # The most grown first, the most shrunk last.
    baseline_stacks: Stacks = field(repr=False)
    variant_stacks: Stacks = field(repr=False)


def compare_profiles(recorded: Recorded, baseline: int, variant: int) -> Profile:
    old, new = recorded["sides"][str(baseline)], recorded["sides"][str(variant)]
    period = recorded["sample_seconds"]
    grown, shrunk = most_changed(old, new)
    listed = {*grown[:_LISTINGS_EACH_WAY], *shrunk[:_LISTINGS_EACH_WAY]}
    return Profile(
        per=recorded["per"],
        passes=len(old["operations"]),
        baseline_seconds=period * sum(_samples_each(old, function) for function in old["samples"]),
        variant_seconds=period * sum(_samples_each(new, function) for function in new["samples"]),
        warnings=tuple(dict.fromkeys([*recorded["warnings"], *old["warnings"], *new["warnings"]])),
        suspects=tuple(_suspect(name, old, new, period, name in listed) for name in grown + shrunk[::-1]),
        baseline_stacks=stacks_of(recorded, old),
        variant_stacks=stacks_of(recorded, new),
    )


def stacks_of(recorded: Recorded, side: RecordedSide) -> Stacks:
    return Stacks(side["stacks"], recorded["stack_seconds"] / sum(side["operations"]))


def most_changed(old: RecordedSide, new: RecordedSide) -> tuple[list[str], list[str]]:
    """The functions that grew and those that shrank, each from the largest change."""
    changes = {
        function: _samples_each(new, function) - _samples_each(old, function)
        for function in sorted({*old["samples"], *new["samples"]})
    }
    ranked = sorted(changes, key=lambda function: -abs(changes[function]))
    grown, shrunk = ([name for name in ranked if changes[name] * sign > 0] for sign in (1, -1))
    return grown[:_SUSPECTS_EACH_WAY], shrunk[:_SUSPECTS_EACH_WAY]


def _samples_each(side: RecordedSide, function: str) -> float:
    return statistics.fmean(_in_each_pass(side, function))


def _in_each_pass(side: RecordedSide, function: str) -> list[float]:
    samples = side["samples"].get(function) or [0] * len(side["operations"])
    return [count / operations for count, operations in zip(samples, side["operations"], strict=True)]


def _noise(function: str, old: RecordedSide, new: RecordedSide) -> float:
    """From the spread between passes. A few may agree by luck, so it is at least the error of counting."""
    pairs = zip(_in_each_pass(old, function), _in_each_pass(new, function), strict=True)
    changes = [after - before for before, after in pairs]
    counting = sum(
        sum(side["samples"].get(function, [])) / sum(side["operations"]) ** 2 for side in (old, new)
    )
    between_passes = statistics.stdev(changes) / math.sqrt(len(changes))
    return max(
        float(stdtrit(len(changes) - 1, _QUANTILE)) * between_passes,
        statistics.NormalDist().inv_cdf(_QUANTILE) * math.sqrt(counting),
    )


def _suspect(function: str, old: RecordedSide, new: RecordedSide, period: float, is_listed: bool) -> Suspect:
    def timed(side: RecordedSide, found: RecordedInstruction) -> Instruction:
        seconds = found["samples"] * period / sum(side["operations"])
        place = found["file"], found["line"], found["source"], found["inlined_from"]
        return Instruction(found["address"], found["text"], seconds, *place)

    def hottest(side: RecordedSide) -> tuple[Instruction, ...]:
        listing = side["listings"].get(function)
        return tuple(timed(side, found) for found in listing["hottest"]) if listing and is_listed else ()

    before, after = (period * _samples_each(side, function) for side in (old, new))
    return Suspect(
        function=function.removesuffix(KERNEL_MARK),
        module=(old["modules"] | new["modules"])[function],
        baseline_seconds=before,
        variant_seconds=after,
        change_seconds=after - before,
        noise_seconds=period * _noise(function, old, new),
        baseline_instructions=hottest(old),
        variant_instructions=hottest(new),
        divisions=(
            *(Division("variant", timed(new, found)) for found in _extra_divisions(function, new, old)),
            *(Division("baseline", timed(old, found)) for found in _extra_divisions(function, old, new)),
        ),
    )


def _extra_divisions(function: str, side: RecordedSide, other: RecordedSide) -> list[RecordedInstruction]:
    ours, theirs = side["listings"].get(function), other["listings"].get(function)
    if not ours or not theirs:
        return []
    # A patch moves lines, so they are matched by their text.
    unmatched = Counter(found["source"] for found in theirs["divisions"])
    if not theirs["is_present"]:  # There, it may have been inlined into another.
        everywhere = (found for listing in other["listings"].values() for found in listing["divisions"])
        unmatched.update(found["source"] for found in everywhere if found["source"])
    extra = []
    for found in sorted(ours["divisions"], key=lambda found: found["samples"]):
        unmatched[found["source"]] -= 1
        if unmatched[found["source"]] < 0:
            extra.append(found)
    surplus = max(len(ours["divisions"]) - len(theirs["divisions"]), 0)
    return extra[::-1][:surplus]
