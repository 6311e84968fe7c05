"""The base class of the meters. The loop of turns calls them around every timed operation."""

# ruff: noqa: B027 (a meter overrides only the steps that it needs)

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from pagelab.lab.load.client import Client, Operation


class Meter(ABC):
    name: str  # The key of its readings in a sample, and in the stored run.

    def attached(self, clients: Sequence[Client]) -> AbstractContextManager[None]:
        """Return a context that lasts for all the turns of a round, including the warm-up."""
        return nullcontext()

    def start(self, client: Client) -> None:
        """Begin to measure the operation that this client is about to run on its server."""

    @abstractmethod
    def read(self, client: Client, operation: Operation) -> float:
        """Return the reading for the operation that has just ended."""
