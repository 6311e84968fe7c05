"""The base class of the two ways to count a server's instructions."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

from pagelab.lab.load.session import Session
from pagelab.server import Server


class Function(NamedTuple):
    name: str
    module: str  # The program or library that holds it.


Counts = Counter[Function]

ANY_FUNCTION = Function("", "")  # It stands for all functions where they are not told apart.


class Counted(NamedTuple):
    by_function: Counts
    work: int = 1  # For pgbench, the number of transactions.

    @property
    def total(self) -> int:
        return self.by_function.total()


class InstructionCounter(ABC):
    """Counts in user space, for one server's sessions and their parallel workers.

    Background processes are left out, since what they do depends on the clock.
    """

    affordable_instructions: int  # About how many it counts in a fifth of a second.

    def __init__(self, server: Server) -> None:
        """Create this before the server starts."""
        self.server = server

    @abstractmethod
    def read(self, session: Session | None = None) -> Counts:
        """Return the instructions of this session, and of the processes that ended, since the last reading.

        The first reading only starts the count. A reading includes what it costs to take one.
        """

    @abstractmethod
    def close(self) -> None: ...
