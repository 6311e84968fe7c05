"""The two servers of a move, each with its sessions."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

import psycopg

from pagelab.errors import ServerFailed
from pagelab.move.sessions import LINK_PARAMETERS, Session, server_message
from pagelab.move.state import NAME, Move, SideName, password_file

TITLES: dict[SideName, str] = {"source": "the source", "new": "the new server"}

_POLL_SECONDS, _EXIT_PATIENCE_SECONDS = 0.002, 30


class Unreachable(ServerFailed):
    """No session could be opened."""


class Side:
    def __init__(
        self,
        name: SideName,
        parameters: Mapping[str, str],
        databases: Iterable[str],
        application: str,
        system_identifier: int | None = None,
    ) -> None:
        self.name, self.title, self.databases = name, TITLES[name], list(databases)
        self.parameters = {**LINK_PARAMETERS, **parameters, "application_name": application}
        self._system_identifier = system_identifier
        self._kept: dict[str, Session] = {}
        self._all: list[Session] = []

    @property
    def control(self) -> Session:
        """Return the session for what concerns the whole cluster."""
        return self.session(self.databases[0])

    @property
    def pids(self) -> list[int]:
        return [session.pid for session in self._all if not session.connection.closed]

    def session(self, database: str) -> Session:
        if database not in self._kept:
            self._kept[database] = self.another_session(database)
        return self._kept[database]

    def sessions(self) -> list[Session]:
        return [self.session(database) for database in self.databases]

    def another_session(self, database: str) -> Session:
        try:
            session = Session(self.parameters, database)
        except psycopg.OperationalError as error:
            raise Unreachable(
                f'cannot connect to database "{database}" on {self.title}',
                detail=server_message(error),
                hint="Run the command again when it takes connections.",
            ) from None
        self._all.append(session)
        found = session.run("SELECT system_identifier, pg_is_in_recovery() FROM pg_control_system()")[0]
        if self._system_identifier is not None and found != (self._system_identifier, False):
            hint = "Bring the source back at that address, as a primary."
            raise Unreachable("another cluster or a standby answers at the source's address", hint=hint)
        return session

    def end_earlier_sessions(self) -> None:
        """End what a command that was killed or gave up has left running, so that none of it lands later."""
        control = self.control
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s AND pid <> ALL (%s::int[])"
        self.end_sessions(control.column(query, self.parameters["application_name"], self.pids))

    def end_sessions(self, pids: list[int]) -> None:
        """Return once these processes can commit nothing more."""
        self.control.run("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", pids)
        query = (
            "SELECT pid FROM pg_locks WHERE pid = ANY (%s::int[])"
            " UNION SELECT pid FROM pg_stat_activity WHERE pid = ANY (%s::int[])"
        )
        wait_for(lambda: not self.control.run(query, pids, pids), f"sessions on {self.title} did not end")

    def cut(self) -> None:
        for session in self._all:
            session.cut()

    def close(self) -> None:
        """Close all sessions. New ones are opened when they are needed."""
        for session in self._all:
            session.close()
        self._kept, self._all = {}, []


class Sides(NamedTuple):
    move: Move
    source: Side
    new: Side

    @property
    def leader(self) -> Side:
        return self.source if self.move.leader == "source" else self.new

    @property
    def follower(self) -> Side:
        return self.new if self.move.leader == "source" else self.source


@contextmanager
def sides_of(move: Move, *, only_reads: bool = False) -> Iterator[Sides]:
    application = "pagelab" if only_reads else f"pagelab move {move.id}"
    source = Side("source", source_parameters(move), move.databases, application, move.system_identifier)
    own = {"host": move.socket_directory or "localhost", "port": str(move.port), "user": NAME}
    new = Side(
        "new", own | {"passfile": str(password_file(move.directory, "new"))}, move.databases, application
    )
    with closing(source), closing(new):
        yield Sides(move, source, new)


def source_parameters(move: Move) -> dict[str, str]:
    return move.source | {"passfile": str(password_file(move.directory, "source"))}


def wait_for(condition: Callable[[], object], failure: str) -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise ServerFailed(failure, hint="Run the command again.")
        time.sleep(_POLL_SECONDS)
