"""Read perf's samples. A sample counts for a side if its server took it during a timed operation."""

import bisect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pagelab.lab.meters.profiling.perf import INSTRUCTION_EVENT, STACK_EVENT
from pagelab.lab.meters.profiling.recorded import KERNEL, KERNEL_MARK, PARTIAL_STACK

_HEADING = re.compile(r" *(-?\d+) +(\d+\.\d+): +(.*)")
_FRAME = re.compile(r"\s*[0-9a-f]+ (.+?)(?:\+0x([0-9a-f]+))? \(([/\[].*)\)")
_FORK = re.compile(r"PERF_RECORD_FORK\((\d+):\d+\):\((\d+):")
_LOST = re.compile(r"PERF_RECORD_LOST lost (\d+)")
# A compiler splits and specialises functions, and a small patch can change how.
_DECORATION = re.compile(r"(\.(constprop|isra|part|cold|lto_priv|llvm|localalias)(\.\d+)*)*(@@?[A-Z].*)?$")
_UNKNOWN = "[unknown]"


class Timed(NamedTuple):
    """Which server ran a timed operation, and when, in seconds since the epoch."""

    postmaster_pid: int
    start: float
    end: float


class Frame(NamedTuple):
    symbol: str
    offset: int
    path: str  # The program or library that holds the code.

    @property
    def module(self) -> str:
        if self.path.startswith("[kernel") or ".ko" in Path(self.path).suffixes:
            return KERNEL
        is_generated = re.fullmatch(r"/tmp/perf-\d+\.map|//anon", self.path)
        return "JIT" if is_generated else Path(self.path).name.strip("[]")

    @property
    def function(self) -> str:
        """Return the name for a folded stack. Code without a symbol is named after its file."""
        module = self.module
        name = f"[{module}]" if self.symbol == _UNKNOWN else function_of(self.symbol)
        return name.replace(";", ":") + (KERNEL_MARK if module == KERNEL else "")


@dataclass
class SampleCounts:
    """One side's samples in one pass."""

    instructions: Counter[Frame] = field(default_factory=Counter)
    stacks: Counter[str] = field(default_factory=Counter)


def function_of(symbol: str) -> str:
    return _DECORATION.sub("", symbol, count=1)


def children_of(postmasters: Collection[int]) -> dict[int, int]:
    """Map each running child of these processes to its parent."""
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            _state, parent, *_ = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) in postmasters:
                parents[int(pid)] = int(parent)
    return parents


class Attribution:
    """Assigns samples to sides. `parents` covers the processes that were running before perf started."""

    def __init__(self, timed: dict[int, list[Timed]], parents: dict[int, int]) -> None:
        self.tallies: dict[int, SampleCounts] = defaultdict(SampleCounts)
        self.seen = self.lost = 0
        self._parents = dict(parents)
        self._turns = sorted((turn.start, turn, side) for side, turns in timed.items() for turn in turns)
        self._starts = [start for start, *_ in self._turns]

    def read(self, lines: Iterable[str]) -> None:
        for pid, time, event, frames in _records(lines):
            if fork := _FORK.match(event):
                if fork[1] != fork[2]:  # Equal ids mean a new thread.
                    self._parents[int(fork[1])] = int(fork[2])
            elif lost := _LOST.match(event):
                self.lost += int(lost[1])
            elif event.startswith((INSTRUCTION_EVENT, STACK_EVENT)):
                self.seen += 1
                if (side := self._side_of(pid, time)) is not None:
                    self._count(self.tallies[side], event, frames)

    def _side_of(self, pid: int, time: float) -> int | None:
        latest = bisect.bisect_right(self._starts, time) - 1
        if latest < 0:
            return None
        _, turn, side = self._turns[latest]
        for _ in self._parents:  # The loop is bounded, since reused process ids could form a cycle.
            if pid == turn.postmaster_pid or pid not in self._parents:
                break
            pid = self._parents[pid]
        return side if pid == turn.postmaster_pid and time <= turn.end else None

    @staticmethod
    def _count(tally: SampleCounts, event: str, lines: list[str]) -> None:
        if event.startswith(INSTRUCTION_EVENT):
            tally.instructions[_frame(event.partition(": ")[2])] += 1
            return
        names = [_frame(line).function for line in reversed(lines)]
        whole = names[names.index("main") :] if "main" in names else [PARTIAL_STACK, *names]
        tally.stacks[";".join(whole)] += 1


def _records(lines: Iterable[str]) -> Iterator[tuple[int, float, str, list[str]]]:
    """Yield each record's process id, time, event and stack lines, with the innermost frame first."""
    record: tuple[int, float, str, list[str]] | None = None
    for line in lines:
        if line.startswith("\t") and record:
            record[-1].append(line.rstrip())
        elif heading := _HEADING.match(line):
            if record:
                yield record
            record = (int(heading[1]), float(heading[2]), heading[3], [])
    if record:
        yield record


def _frame(line: str) -> Frame:
    match = _FRAME.fullmatch(line)
    return Frame(match[1], int(match[2] or "0", 16), match[3]) if match else Frame(_UNKNOWN, 0, _UNKNOWN)
