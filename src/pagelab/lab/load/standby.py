"""A streaming standby beside a side's server, with the same binary and the same settings.

Its data is a copy of the primary's from before that started, which a clean shutdown makes as good as a base
backup. It is a private server like any other, so it ends with pagelab however that ends.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.base.accounts import server_account
from pagelab.base.files import sync_filesystem
from pagelab.base.units import format_seconds
from pagelab.errors import ServerFailed
from pagelab.lab.load.client import OperationFailed
from pagelab.lab.load.side import Side
from pagelab.lab.meters.counters import lsn_bytes
from pagelab.server import Connection, Server, restore_copy

_NAME = "pagelab_standby"  # This names both its slot and its connection.
_OWN_OPTIONS = "-c search_path=pg_catalog -c role=none -c idle_session_timeout=0 -c statement_timeout=0"
_POLL_SECONDS, _POLL_SHARE_OF_THE_WAIT = 0.0002, 0.005
_ROOM_FOR_A_STANDBY = """
    SELECT current_setting('wal_level') <> 'minimal' AND current_setting('max_wal_senders') <> '0'
        AND current_setting('max_replication_slots') <> '0'
"""
_SENDER = """
    SELECT sync_state, extract(epoch FROM replay_lag)::float8,
        (pg_current_wal_flush_lsn() - replay_lsn)::float8
    FROM pg_stat_get_wal_senders() WHERE state = 'streaming'
"""
# Its commit flushes all WAL before it, and waits for no standby.
_MARK = "SET synchronous_commit = local; SELECT pg_logical_emit_message(true, 'pagelab', '')"


class Lag(NamedTuple):
    seconds: float | None  # The primary knows none while it has nothing to send.
    wal_bytes: float


def copy_for_standby(side: Side) -> None:
    """Give the side's standby its data, if it is to have one. The primary must not have started."""
    if side.client.workload.standby:
        directory, account = _directory_of(side), server_account()
        restore_copy(side.placement.directory, directory, account)
        (directory / "standby.signal").touch()
        account.give(directory / "standby.signal")
        sync_filesystem(directory)


def _directory_of(side: Side) -> Path:
    return side.placement.directory.with_name(f"{side.placement.directory.name}-standby")


class Standby:
    def __init__(self, side: Side, to_primary: Connection, stack: ExitStack) -> None:
        """Start the standby, and return when it streams. `stack` stops it when it closes."""
        primary, self._limit_seconds = side.server, side.placement.timeout_seconds
        self._primary = to_primary
        if not _first_value(self._primary, _ROOM_FOR_A_STANDBY):
            raise OperationFailed(
                "a standby needs wal_level above minimal, and max_wal_senders and max_replication_slots "
                "above 0"
            )
        self._primary.execute(f"SELECT pg_create_physical_replication_slot('{_NAME}', true)")
        # Both servers stand still while other sides run, which neither may take for a lost connection.
        source = make_conninfo(
            host=str(primary.socket_directory),
            port=self._primary.info.port,
            user=primary.superuser,
            application_name=_NAME,
            options="-c wal_sender_timeout=0",
        )
        own = {
            "primary_conninfo": source,
            "primary_slot_name": _NAME,
            "hot_standby": "on",
            "wal_receiver_timeout": "0",
        }
        self.server = Server(
            primary.bindir,
            _directory_of(side),
            primary.settings | own,
            cores=primary.cores,
            superuser=primary.superuser,
        )
        stack.callback(self.server.stop, immediate=True)
        with self._own_failures():
            self.server.start(self._limit_seconds)
            self._connection = stack.enter_context(
                closing(self.server.connect(side.placement.database, _OWN_OPTIONS))
            )
        self._wait_until(lambda: self._sync_state() is not None, "begin to stream")
        if side.client.workload.standby == "sync":
            self._primary.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{_NAME}'")
            self._primary.execute("SELECT pg_reload_conf()")
            self._wait_until(lambda: self._sync_state() == "sync", "become synchronous")

    def lag(self) -> Lag:
        """Return the lag that pg_stat_replication shows."""
        if not (row := self._primary.execute(_SENDER).fetchone()):
            raise self._failure("it lost its connection to the primary")
        return Lag(row[1], row[2] or 0)

    def flush_primary(self) -> int:
        """Flush the primary's WAL, and return the end of a record that follows all it has done so far."""
        cursor = self._primary.execute(_MARK)
        cursor.nextset()
        return lsn_bytes(str(cursor.fetchall()[0][0]))

    def replayed(self) -> int:
        return lsn_bytes(str(self._ask("SELECT pg_last_wal_replay_lsn()")))

    def wait_for_replay(self, position: int) -> None:
        self._wait_until(lambda: self.replayed() >= position, "catch up")

    def wait_for_receipt(self, position: int) -> None:
        query = "SELECT pg_last_wal_receive_lsn()"
        self._wait_until(lambda: lsn_bytes(str(self._ask(query))) >= position, "receive the WAL")

    def pause_replay(self) -> None:
        self._ask("SELECT pg_wal_replay_pause()")
        self._wait_until(lambda: self._ask("SELECT pg_get_wal_replay_pause_state()") == "paused", "pause")

    def resume_replay(self) -> None:
        self._ask("SELECT pg_wal_replay_resume()")

    def _sync_state(self) -> str | None:
        self._ask("SELECT 1")  # This notices a standby that has died.
        row = self._primary.execute(_SENDER).fetchone()
        return row[0] if row else None

    def _ask(self, query: str) -> Any:
        with self._own_failures():
            return _first_value(self._connection, query)

    def _wait_until(self, condition: Callable[[], bool], goal: str) -> None:
        """Ask less often as the wait grows, which keeps its error small and leaves the standby in peace."""
        started = time.monotonic()
        while not condition():
            if (waited := time.monotonic() - started) > self._limit_seconds:
                limit = format_seconds(self._limit_seconds)
                raise self._failure(f"it did not {goal} within the time limit of {limit} (--timeout)")
            time.sleep(max(_POLL_SECONDS, waited * _POLL_SHARE_OF_THE_WAIT))

    @contextmanager
    def _own_failures(self) -> Iterator[None]:
        """Blame the standby, since the side's failure will show only the primary's log."""
        try:
            yield
        except (ServerFailed, psycopg.Error) as error:
            raise self._failure(str(error).splitlines()[0]) from None

    def _failure(self, cause: str) -> OperationFailed:
        words = ("FATAL:", "PANIC:", "was terminated by")
        grave = [
            line.partition(" ")[2] for line in self.server.log().splitlines() if any(map(line.count, words))
        ]
        return OperationFailed(f"the standby failed: {' '.join(grave[0].split()) if grave else cause}")


def _first_value(connection: Connection, query: str) -> Any:
    return connection.execute(query).fetchall()[0][0]
