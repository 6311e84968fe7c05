"""Flame graphs, laid out here so that they show without a script. Callers are above their callees."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pagelab.base.units import format_seconds
from pagelab.lab import KERNEL_MARK, Profile, Stacks
from pagelab.report.runs.profiles import sampled_time, signed_seconds

_MOST_FRAMES = 1000  # A graph with more frames leaves out the narrowest.
_SHADES = 4
_NOISE_IN_DEVIATIONS = 2.5


class Frame(NamedTuple):
    name: str
    depth: int
    start: float  # This and `width` are shares of the whole width.
    width: float
    look: str
    about: str
    heat: float = 0  # In a differential graph, it ranges from 0 to 1.


class Graph(NamedTuple):
    title: str
    frames: list[Frame]

    @property
    def depth(self) -> int:
        return max((frame.depth + 1 for frame in self.frames), default=0)


@dataclass
class _Node:
    """A function in one stack. `seconds` includes its callees: on the baseline, then on the variant."""

    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])
    variance: float = 0
    callees: "dict[str, _Node]" = field(default_factory=lambda: defaultdict(_Node))

    @property
    def change(self) -> float:
        """Return the change in seconds, or zero if sampling error alone could explain it."""
        change = self.seconds[1] - self.seconds[0]
        return change if abs(change) > _NOISE_IN_DEVIATIONS * math.sqrt(self.variance) else 0


class _Placed(NamedTuple):
    name: str
    depth: int
    start: float
    width: float
    node: _Node


def graphs(profile: Profile, baseline: str, variant: str) -> list[Graph]:
    root = _Node()
    _add(root, profile.baseline_stacks, 0)
    _add(root, profile.variant_stacks, 1)
    return [
        Graph("Difference", _differential(root, baseline, variant)),
        Graph(baseline, _of_one_side(root, 0)),
        Graph(variant, _of_one_side(root, 1)),
    ]


def _add(root: _Node, stacks: Stacks, side: int) -> None:
    for stack, samples in stacks.samples.items():
        path = [root]
        for name in stack.split(";"):
            path.append(path[-1].callees[name])
        for node in path:
            node.seconds[side] += samples * stacks.seconds_each
            node.variance += samples * stacks.seconds_each**2


def _of_one_side(root: _Node, side: int) -> list[Frame]:
    frames = []
    for name, depth, start, width, node in _lay_out(root, lambda node: node.seconds[side]):
        look = "kernel" if name.endswith(KERNEL_MARK) else f"shade{zlib.crc32(name.encode()) % _SHADES}"
        about = f"{format_seconds(node.seconds[side])}, {width:.1%}"
        frames.append(Frame(name, depth, start, width, look, about))
    return frames


def _differential(root: _Node, baseline: str, variant: str) -> list[Frame]:
    """Make frames as wide as both sides together, so that code which only one side runs shows too."""
    placed = _lay_out(root, lambda node: sum(node.seconds))
    largest = max((abs(each.node.change) for each in placed), default=0)
    frames = []
    for name, depth, start, width, node in placed:
        before, after = node.seconds
        about = f"{sampled_time(before)} on {baseline}, {sampled_time(after)} on {variant}"
        if node.change:
            look = "grown" if node.change > 0 else "shrunk"
            about = f"{signed_seconds(node.change)}; {about}"
            frames.append(Frame(name, depth, start, width, look, about, abs(node.change) / largest))
        else:
            frames.append(Frame(name, depth, start, width, "steady", f"{about}; within the noise"))
    return frames


def _lay_out(root: _Node, weight: Callable[[_Node], float]) -> list[_Placed]:
    whole = weight(root)

    def place(name: str, node: _Node, depth: int, start: float) -> Iterator[_Placed]:
        yield _Placed(name, depth, start / whole, weight(node) / whole, node)
        for callee_name, callee in sorted(node.callees.items()):
            if weight(callee):
                yield from place(callee_name, callee, depth + 1, start)
                start += weight(callee)

    placed = place("all", root, 0, 0) if whole else ()
    widest = sorted(placed, key=lambda each: (-each.width, each.depth))[:_MOST_FRAMES]
    return sorted(widest, key=lambda each: (each.start, each.depth))
