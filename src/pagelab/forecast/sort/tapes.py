"""Models the sorted runs on their tapes, and the passes that merge them.

Runs are dealt to the tapes in turn, and a pass merges one run from each tape at a time. So only the first
and the last run ever differ from the rest, and a pass costs the same to work out for any number of runs.
"""

from typing import NamedTuple

from pagelab.forecast.limits import ceil_div

_RUN_END_BYTES = 4
_TRAILING_LENGTH_BYTES = 4  # This length word lets a tape be read backward.
_BLOCK_TRAILER_BYTES = 16


class Runs(NamedTuple):
    """The number of runs and their lengths in tuples. A lone run is both the first and the last."""

    number: int
    first: int
    middle: int
    last: int

    @classmethod
    def cut(cls, rows: int, first: int, later: int) -> "Runs":
        if rows < first:
            return cls(0, 0, 0, 0)
        following = ceil_div(rows - first, later)
        last = rows - first - (following - 1) * later if following else first
        return cls(1 + following, first, later, last)

    def tuples_in(self, runs: range) -> int:
        tuples = len(runs) * self.middle
        if 0 in runs:
            tuples += self.first - self.middle
        if self.number > 1 and self.number - 1 in runs:
            tuples += self.last - self.middle
        return tuples

    def merged(self, order: int) -> "Runs":
        number = ceil_div(self.number, order)
        every = range(self.number)
        first, last = self.tuples_in(every[:order]), self.tuples_in(every[(number - 1) * order :])
        return Runs(number, first, self.middle * order, last)


def merge_inputs(runs: Runs, order: int) -> list[Runs]:
    """Return the runs that each merge pass reads."""
    inputs = [runs] if runs.number else []
    while runs.number > order:
        runs = runs.merged(order)
        inputs.append(runs)
    return inputs


def written_bytes(
    runs: Runs, order: int, record_bytes: int, block_size: int, *, random_access: bool
) -> list[int]:
    """Return the size of the tapes each time they are written: for the runs, then for each pass.

    The last pass hands its rows straight to the query, unless the query must be able to read them again.
    """
    stages = merge_inputs(runs, order)
    if stages and random_access:
        stages.append(stages[-1].merged(order))
        record_bytes += _TRAILING_LENGTH_BYTES

    def blocks(stage: Runs, tape: int) -> int:
        dealt = range(tape, stage.number, order)
        size = stage.tuples_in(dealt) * record_bytes + len(dealt) * _RUN_END_BYTES
        return ceil_div(size, block_size - _BLOCK_TRAILER_BYTES)

    return [block_size * sum(blocks(stage, tape) for tape in range(order)) for stage in stages]
