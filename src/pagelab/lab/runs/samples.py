"""What the meters read from one operation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

TIME, CPU, INSTRUCTIONS, WAL, MEMORY = "time", "cpu", "instructions", "wal", "memory"


class Sample(NamedTuple):
    readings: dict[str, float]  # The key is the meter's name.
    work: int = 1  # For pgbench, the number of transactions that succeeded.
    latencies: Sequence[float] = ()

    @property
    def value(self) -> float:
        """Return the seconds that the operation took."""
        return self.readings[TIME]


Round = list[list[Sample]]  # For each variant, its samples in the order of the turns.
Record = dict[str, Any]  # What a load keeps about one side of a whole round. It is stored as JSON.
