"""Divide a side's round under --steady into cycles, and find where its warm-up ends.

A cycle runs from the start of one checkpoint to the start of the next. Its WAL, writes and stalls come in
a fixed order, so only whole cycles give figures that are typical. A load that writes nothing has no
checkpoints, and its cycles are equal stretches of time.
"""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from pagelab.lab.rounds.loads.checkpoints import Checkpoints
from pagelab.lab.rounds.loads.pace import Pace
from pagelab.lab.rounds.loads.sliced_side import SlicedSide
from pagelab.lab.study.steady_settings import spacing_factor

_LARGEST_RISE = 1.1  # A cycle that is faster than the one before by more than this is still warming up.
_MOST_WARM_UP_CYCLES = 5
_GRACE_SECONDS = 5


class Boundary(NamedTuple):
    slices: int  # How many slices lie before it.
    seconds: float
    transactions: int
    totals: dict[str, float]


class Cycles:
    def __init__(self, side: SlicedSide, pace: Pace, stretch: int, stack: ExitStack) -> None:
        self._side, self._stretch = side, stretch
        factor = spacing_factor(side.side.placement.settings) if pace.checkpoint_kind else 1
        self._pace = pace._replace(cycle_seconds=pace.cycle_seconds * factor)
        self.checkpoints = Checkpoints(side.side, stack)
        self.boundaries = [Boundary(0, 0, 0, {})]
        self.warm: Boundary | None = None  # The warm-up ends here.
        self.has_settled = True
        self._began = time.monotonic()
        self._is_requested = False
        side.after_slice = self._look

    @property
    def is_done(self) -> bool:
        """Tell whether enough whole cycles follow the warm-up."""
        return bool(
            self.warm and self.boundaries[-1].seconds - self.warm.seconds >= self._pace.measured_seconds
        )

    @property
    def share_done(self) -> float:
        """Estimate how much of the round is over, for the display of progress."""
        cycle_seconds = (
            self._pace.cycle_seconds or self._side.watch.checkpoint_timeout_seconds / self._stretch
        )
        return min(self._side.seconds / (cycle_seconds + max(cycle_seconds, self._pace.measured_seconds)), 1)

    def _look(self) -> None:
        side, pace = self._side, self._pace
        has_begun = self.checkpoints.read_log()
        is_due = 0 < pace.cycle_seconds <= side.seconds - self.boundaries[-1].seconds
        is_checkpointing = self.checkpoints.is_running
        # A server skips its timed checkpoint if nothing was written since the last.
        overdue = self._began + side.watch.checkpoint_timeout_seconds + _GRACE_SECONDS
        is_skipped = not is_checkpointing and time.monotonic() > overdue
        if has_begun or is_skipped or (is_due and not pace.checkpoint_kind):
            self._end_cycle()
        elif is_due and not (is_checkpointing or self._is_requested):
            self._is_requested = self.checkpoints.request()

    def _end_cycle(self) -> None:
        side = self._side
        totals = side.watch.totals(side.freezer.children()) | {"checkpoints": len(self.checkpoints.spans)}
        self.boundaries.append(
            Boundary(len(side.slices), side.seconds, side.load.transactions_so_far(), totals)
        )
        self._began, self._is_requested = time.monotonic(), False
        if self.warm is None and len(self.boundaries) >= 3:
            self.has_settled = not is_speeding_up(self.boundaries[-3:], side.load.unlogged_transactions)
            if self.has_settled or len(self.boundaries) - 2 >= _MOST_WARM_UP_CYCLES:
                self.warm = self.boundaries[-2]


def is_speeding_up(boundaries: Sequence[Boundary], uncertain_count: int) -> bool:
    """Tell whether the second of two cycles was surely faster than the first, by more than a tenth."""
    first, middle, last = boundaries
    earlier, later = middle.transactions - first.transactions, last.transactions - middle.transactions
    doubt = uncertain_count + math.sqrt(earlier + later)
    rate_before = (earlier + doubt) / (middle.seconds - first.seconds)
    return (later - doubt) / (last.seconds - middle.seconds) > _LARGEST_RISE * rate_before


def measured_cycles(sides: Sequence[Cycles]) -> list[tuple[Boundary, Boundary]]:
    """Return where each side's measurement begins and ends.

    A side that was warm early waits for the others, as far as its own cycles allow. The sides are then
    measured over the same minutes, and a drift of the machine's speed falls on all alike.
    """
    latest = max(side.warm.slices for side in sides if side.warm)
    spans = []
    for side in sides:
        assert side.warm is not None
        starts = [each for each in side.boundaries[:-1] if each.slices >= side.warm.slices]
        spans.append((min(starts, key=lambda each: abs(each.slices - latest)), side.boundaries[-1]))
    return spans
