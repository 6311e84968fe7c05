"""What every kind of side does: start, run one timed operation, describe that operation, stop."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import ServerFailed
from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.load.answers import Answers
from pagelab.lab.study.settings import SUPERUSER, as_arguments
from pagelab.lab.study.workload import Workload
from pagelab.server import Connection, Server

_SET_FOR_DATABASE_OR_ROLE = """
    SELECT DISTINCT lower(split_part(unnest(setconfig), '=', 1)) FROM pg_db_role_setting
"""
_SET_AFTER_THE_START = """
    SELECT lower(name), current_setting(name), source = 'session' FROM pg_settings
    WHERE source IN ('global', 'database', 'user', 'database user', 'session')
        AND name NOT IN ('search_path', 'statement_timeout') AND name !~ '^transaction_'
"""


class Sample(NamedTuple):
    """One timed operation. `value` is in seconds, unless the workload reports a metric of its own."""

    value: float
    work: int = 1  # For pgbench, the transactions that succeeded.
    latencies: Sequence[float] = ()


class Timed(NamedTuple):
    """Which server was on the clock, and when, in seconds since the epoch. A profile counts only this."""

    postmaster_pid: int
    start: float
    end: float


@dataclass(frozen=True)
class Observation:
    """What an operation does, from one untimed run on fresh data."""

    seconds: float  # With its preparation.
    writes: bool
    is_repeatable: bool = True
    plan: str = ""
    counters: dict[str, float] = field(default_factory=dict)
    overridden_settings: list[str] = field(default_factory=list)  # By a SET in the workload.
    database_settings: dict[str, str] = field(default_factory=dict)  # From ALTER DATABASE or ALTER ROLE.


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
    asked_settings: Collection[str]  # The names of those that the user or the workload's file gave.
    core: int
    timeout_seconds: float
    on_waiting: Callable[[float], None]  # Told how long a statement has been running.


class OperationFailed(ServerFailed):
    """The workload cannot be measured on this side."""


class ConnectionLost(OperationFailed):
    """The server may have crashed, and then its log has the better cause."""


class Side(ABC):
    last_timed: Timed  # Set by `operate`.

    def __init__(self, workload: Workload, placement: Placement) -> None:
        self.workload = workload
        self.placement = placement
        self.server = Server(
            placement.server_bindir,
            placement.directory,
            as_arguments(placement.settings),
            superuser=SUPERUSER,
        )

    def launch(self) -> None:
        self.server.launch()

    def get_ready(self) -> None:
        self.server.start()

    @cached_property
    def client_options(self) -> str:
        """ALTER DATABASE SET beats a server's own settings, so those that were asked for are sent again."""
        placement, stored = self.placement, []
        if placement.asked_settings:
            with self.server.connect(placement.database) as connection:
                stored = [name for (name,) in own_query(connection, _SET_FOR_DATABASE_OR_ROLE)]
        options = [
            f"--{name}={placement.settings[name]}" for name in stored if name in placement.asked_settings
        ]
        return " ".join(re.sub(r"[\s\\]", r"\\\g<0>", option) for option in options)

    def later_settings(self, connection: Connection) -> tuple[list[str], dict[str, str]]:
        """Return the settings that the workload has overridden, and those of the database and role."""
        rows = own_query(connection, _SET_AFTER_THE_START)
        overridden = [name for name, _, in_session in rows if in_session and name in self.placement.settings]
        return overridden, {name: value for name, value, in_session in rows if not in_session}

    @abstractmethod
    def operate(self, seed: int) -> Sample:
        """Equal seeds ask for equal work."""

    @abstractmethod
    def observe(self) -> Observation: ...

    @abstractmethod
    def answer(self, tables: Collection[str]) -> Answers:
        """Run once, repeatably. Digest the results, the tables that were written, and these `tables`."""

    def begin_stop(self, *, immediate: bool) -> None:
        self.server.begin_stop(immediate=immediate)
