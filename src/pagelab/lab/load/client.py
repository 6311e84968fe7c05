"""The base class of the clients, which make a server work. The meters measure that work."""

# ruff: noqa: B027 (a client overrides only the steps that it needs)

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from pagelab.errors import ServerFailed
from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.load.answers import Answers
from pagelab.lab.load.running_load import RunningLoad
from pagelab.lab.runs.facts import Observation
from pagelab.lab.statement_log.script import Script
from pagelab.lab.study.workload import Workload
from pagelab.server import Connection, Server
from pagelab.text.sql_settings import settings_changed_by

_SET_FOR_DATABASE_OR_ROLE = """
    SELECT DISTINCT lower(split_part(unnest(setconfig), '=', 1)) FROM pg_db_role_setting
"""
_SET_AFTER_THE_START = """
    SELECT lower(name), current_setting(name), source = 'session' FROM pg_settings
    WHERE source IN ('global', 'database', 'user', 'database user', 'session')
        AND name NOT IN ('search_path', 'statement_timeout') AND name !~ '^transaction_'
"""


class Span(NamedTuple):
    start: float  # In seconds since the epoch.
    seconds: float


class Operation(NamedTuple):
    """What one run of a workload produced."""

    results: Sequence[PGresult] = ()
    work: int = 1  # For pgbench, the number of transactions that succeeded.
    latencies: Sequence[float] = ()
    reported_span: Span | None = None  # Set if pgbench or the server timed the work, without its start-up.


@dataclass(frozen=True)
class Placement:
    """Where and how one side's server runs in this round."""

    label: str
    server_bindir: Path  # It holds the relinked server, if the variant can be relinked.
    tools: Path  # The variant's own programs.
    baseline_tools: Path  # The baseline's pgbench drives every side.
    directory: Path
    database: str
    settings: dict[str, str]
    asked_settings: Collection[str]  # The names of the settings that the user or the workload gave.
    core: int
    timeout_seconds: float
    on_waiting: Callable[[float], None]  # It is called with the seconds that a statement has run.
    script: Script | None = None  # A statement log's transactions.


class OperationFailed(ServerFailed):
    """The workload cannot be measured on this side."""


class ConnectionLost(OperationFailed):
    """The connection broke. If the server crashed, its log gives the cause."""


class Client(ABC):
    starts_server = False  # True if starting the server is the operation itself.
    server_cores: Collection[int] = ()  # Empty leaves the server on all cores.

    def __init__(self, workload: Workload, placement: Placement, server: Server) -> None:
        self.workload, self.placement, self.server = workload, placement, server

    @cached_property
    def client_options(self) -> str:
        """Return the requested settings as connection options, where ALTER DATABASE would override them."""
        placement = self.placement
        # A server's first session does extra work. So every side gets this one, even if it has no setting.
        with self.server.connect(placement.database) as connection:
            stored = [name for (name,) in own_query(connection, _SET_FOR_DATABASE_OR_ROLE)]
        options = [
            f"--{name}={placement.settings[name]}" for name in stored if name in placement.asked_settings
        ]
        return " ".join(re.sub(r"[\s\\]", r"\\\g<0>", option) for option in options)

    def later_settings(self, connection: Connection) -> tuple[list[str], dict[str, str]]:
        """Return the settings that the workload has overridden, and those of the database and role."""
        rows = own_query(connection, _SET_AFTER_THE_START)
        # The text is read too: a SET LOCAL leaves no trace, and pgbench's sessions cannot be asked.
        changed = {name for script in self.workload.run for name in settings_changed_by(script)}
        changed |= {name for name, _, in_session in rows if in_session}
        overridden = sorted(changed & self.placement.settings.keys())
        return overridden, {name: value for name, value, in_session in rows if not in_session}

    def connect(self) -> None:
        """Open what is kept from one operation to the next."""

    def disconnect(self) -> None:
        """Close what `connect` opened, if it was called."""

    def prepare(self) -> None:
        """Do what must precede each operation, before the meters start."""

    @abstractmethod
    def run(self, seed: int) -> Operation:
        """Run one operation while the meters measure it. Equal seeds must give equal work."""

    def start_load(self, seed: int) -> RunningLoad:
        """Start clients that run until they are told to finish. A workload that `is_sliced` needs this."""
        raise NotImplementedError

    def run_transactions(self, count: int, seed: int) -> None:
        """Let each client run this many transactions at full speed, untimed. --steady needs this."""
        raise NotImplementedError

    def run_without_waiting(self, count: int, seed: int) -> None:
        """Do as `run_transactions`, but let no commit wait. A standby's backlog needs this."""
        raise NotImplementedError

    def clean_up(self) -> None:
        """Do what must follow each operation, after the meters are read."""

    @abstractmethod
    def observe(self) -> Observation:
        """Run one untimed operation on fresh data, and return its plan, counters and duration."""

    @abstractmethod
    def answer(self, tables: Collection[str], seed: float) -> Answers:
        """Run one reproducible operation. Digest its results, the tables it wrote to, and `tables`.

        `seed` is for the server's random(), and lies between 0 and 0.5.
        """


def seed_statement(seed: float) -> str:
    return f"SELECT pg_catalog.setseed('{seed}'::pg_catalog.float8)"
