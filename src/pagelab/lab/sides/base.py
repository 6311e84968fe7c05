"""What every kind of side does: start, run one timed operation, describe that operation, stop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import ServerFailed
from pagelab.lab.settings import SUPERUSER
from pagelab.lab.workload import Workload
from pagelab.postgres.server import Server


class Sample(NamedTuple):
    """One timed operation. `value` is in seconds, unless the workload reports a metric of its own."""

    value: float
    work: int = 1  # Transactions, for pgbench.
    latencies: Sequence[float] = ()


class Timed(NamedTuple):
    """Which server was on the clock, and when, in seconds since the epoch. A profile counts only this."""

    postmaster_pid: int
    start: float
    end: float


@dataclass(frozen=True)
class Observation:
    """What an operation does, from one untimed run on fresh data. These are exact, and need no statistics."""

    rows: str  # A digest of the results, whatever their order.
    rows_summary: str
    seconds: float  # With its preparation.
    writes: bool
    is_repeatable: bool = True
    plan: str = ""
    counters: dict[str, float] = field(default_factory=dict)
    overridden_settings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Placement:
    """Where a side runs this round."""

    label: str
    server_bindir: Path  # Relinked, where that is possible.
    tools: Path  # The variant's own programs.
    client: Path  # The baseline's programs: one client drives all sides.
    directory: Path
    database: str
    settings: dict[str, str]
    core: int
    timeout_seconds: float
    on_waiting: Callable[[float], None]  # Told how long a statement has been running.


class OperationFailed(ServerFailed):
    """The workload cannot be measured on this side."""


class Side(ABC):
    last_timed: Timed  # Set by `operate`.

    def __init__(self, workload: Workload, placement: Placement) -> None:
        self.workload = workload
        self.placement = placement
        self.server = Server(
            placement.server_bindir, placement.directory, placement.settings, superuser=SUPERUSER
        )

    def launch(self) -> None:
        self.server.launch()

    def get_ready(self) -> None:
        self.server.start()

    @abstractmethod
    def operate(self, seed: int) -> Sample:
        """Equal seeds ask for equal work."""

    @abstractmethod
    def observe(self) -> Observation: ...

    def begin_stop(self, *, immediate: bool) -> None:
        self.server.begin_stop(immediate=immediate)
