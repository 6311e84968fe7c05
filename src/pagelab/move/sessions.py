"""A superuser's session on either side of a move. It passes the fence, and prints values in one fixed way."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.errors import ServerFailed
from pagelab.pgdata.majors import Major, major_version
from pagelab.server import connect

Row = tuple[Any, ...]
Result = TypeVar("Result")

ALLOW_DDL = "pagelab.allow_ddl"
# With these a broken link is noticed within seconds, and not after the kernel's many minutes.
LINK_PARAMETERS = {
    "connect_timeout": "10",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
_SETTINGS = {
    "session_preload_libraries": "",  # This is what passes the fence.
    ALLOW_DDL: "on",
    "session_replication_role": "replica",  # Users' triggers do not fire.
    "search_path": "pg_catalog,pg_temp",
    "role": "none",
    "synchronous_commit": "local",
    "default_transaction_read_only": "off",
    "default_transaction_isolation": r"read\ committed",
    "statement_timeout": "0",
    "lock_timeout": "10s",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "client_connection_check_interval": "1s",
    "tcp_keepalives_idle": "5",
    "tcp_keepalives_interval": "2",
    "tcp_keepalives_count": "5",
    "stats_fetch_consistency": "none",
    "jit": "off",
    "lc_messages": "C",
    "lc_monetary": "C",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "xmloption": "content",
}
_UNLOGGED_STATEMENTS = {
    "log_statement": "none",
    "log_min_duration_statement": "-1",
    "log_min_duration_sample": "-1",
    "log_min_error_statement": "panic",
    "pg_stat_statements.track_utility": "off",
    "pgaudit.log": "none",
}
# The server cancels an autovacuum that is in the way only after deadlock_timeout.
_BRIEF_LOCKS = "SET LOCAL lock_timeout = '100ms'; SET LOCAL deadlock_timeout = '20ms'"
_LOCK_PATIENCE_SECONDS, _LOCK_RETRY_SECONDS = 60, 0.5


class Session:
    def __init__(self, parameters: Mapping[str, str], database: str) -> None:
        self.database = database
        options = " ".join(f"-c {name}={value}" for name, value in _SETTINGS.items())
        conninfo = make_conninfo("", **{**parameters, "dbname": database, "client_encoding": "UTF8"})
        self.connection = connect(conninfo, options, int(LINK_PARAMETERS["connect_timeout"]))
        if self.connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            self.run("SET client_encoding = LATIN1")  # Nothing is converted, and every byte is valid.
        self.run("SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'")
        self.pid: int = self.connection.info.backend_pid

    @property
    def version(self) -> Major:
        return major_version(self.connection.info.server_version // 10000)

    def run(self, query: str, *parameters: object) -> list[Row]:
        """Return the rows. A query that holds a user's names takes no parameters, since they may hold a %."""
        cursor = self.connection.execute(self.encoded(query), parameters or None)
        return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: str, *parameters: object) -> Any:
        """Return the first value of the first row, or None if there is no row."""
        return next((row[0] for row in self.run(query, *parameters)), None)

    def column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.run(query, *parameters)]

    def mapping(self, query: str) -> dict[Any, Any]:
        return {row[0]: row[1] for row in self.run(query)}

    def encoded(self, query: str) -> bytes:
        return query.encode(self.connection.info.encoding)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.connection.transaction():
            yield

    @contextmanager
    def keeping_secrets(self) -> Iterator[None]:
        """Run a transaction whose statements stay out of the server's log."""
        with self.transaction():
            self.run(
                "; ".join(f"SET LOCAL {name} = '{value}'" for name, value in _UNLOGGED_STATEMENTS.items())
            )
            yield

    def with_brief_locks(self, what: str, work: Callable[[], Result]) -> Result:
        """Run a transaction that soon gives up a lock that others would queue behind, and try it again."""
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with (
                suppress(psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected),
                self.transaction(),
            ):
                self.run(_BRIEF_LOCKS)
                return work()
            time.sleep(_LOCK_RETRY_SECONDS)
        raise ServerFailed(
            f'{what} in database "{self.database}" stayed locked for {_LOCK_PATIENCE_SECONDS} s',
            detail="pagelab does not wait in line for a lock, since your queries would wait behind it.",
            hint="End the transaction that pg_locks shows there, and run the command again.",
        )

    def cut(self) -> None:
        cut_connection(self.connection)

    def close(self) -> None:
        self.connection.close()


def cut_connection(connection: psycopg.Connection[Row]) -> None:
    """Make a thread that waits for this connection fail at once, even if the server does not answer."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as link:
        link.shutdown(socket.SHUT_RDWR)


def server_message(error: psycopg.Error) -> str:
    """Return an error as one sentence, without the detail, which can quote a row."""
    text = " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


@contextmanager
def worded_errors(message: str, hint: str) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise ServerFailed(message, detail=server_message(error), hint=hint) from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(hint)
        raise
