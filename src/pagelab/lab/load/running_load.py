"""A load that keeps running while its side is stopped and resumed, and the log that it leaves."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


class TransactionLog(NamedTuple):
    """Each array has an entry for every transaction that ended."""

    clients: Numbers
    ends: Numbers  # In seconds of time.monotonic().
    latencies: Numbers  # In seconds, stops included. A transaction that failed has NaN.
    retries: Numbers


class RunningLoad(ABC):
    """One process that drives a server. The caller stops and resumes it with signals."""

    pid: int
    unlogged_transactions: int  # `transactions_so_far` may lag behind by this many.

    @abstractmethod
    def has_started(self) -> bool:
        """Return whether all the clients are at work."""

    @abstractmethod
    def check(self) -> None:
        """Raise OperationFailed if the load, or any of its clients, has given up."""

    @abstractmethod
    def transactions_so_far(self) -> int:
        """Return about how many transactions have ended."""

    @abstractmethod
    def finish(self) -> TransactionLog:
        """Let the transactions in progress end, and return the log. The side must not be stopped."""

    @abstractmethod
    def close(self) -> None:
        """End the process at once, if it is still there."""


class GrowingFile:
    """A file that another process appends lines to."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def new_lines(self) -> bytes:
        """Return the whole lines that were added since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            added = file.read()
        lines = added[: added.rfind(b"\n") + 1]
        self._position += len(lines)
        return lines
