"""Connect to a private server, whatever the caller's environment says, and log each statement."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import psycopg
from psycopg import sql

from pagelab.base.debug_log import is_logging, log_statement

_CONNECT_SECONDS = 600
_ENVIRONMENT_LOCK = threading.Lock()


def connect(
    conninfo: str, options: str, timeout_seconds: int = _CONNECT_SECONDS
) -> psycopg.Connection[tuple[Any, ...]]:
    """Connect in autocommit mode."""
    with hidden_libpq_variables():
        return psycopg.connect(
            conninfo,
            options=options,
            connect_timeout=timeout_seconds,
            autocommit=True,
            prepare_threshold=None,
            cursor_factory=_LoggingCursor if is_logging() else None,
        )


class _LoggingCursor(psycopg.Cursor[Any]):
    """A cursor that logs its statements, but not their parameters, which may be secret."""

    def execute(self, query: Any, *arguments: Any, **options: Any) -> Self:
        self._log(query)
        return super().execute(query, *arguments, **options)

    def copy(self, statement: Any, *arguments: Any, **options: Any) -> Any:
        self._log(statement)
        return super().copy(statement, *arguments, **options)

    def _log(self, query: str | bytes | sql.Composable) -> None:
        log_statement(query.as_string(self) if isinstance(query, sql.Composable) else os.fsdecode(query))


@contextmanager
def hidden_libpq_variables() -> Iterator[None]:
    """Hide the PG* variables from libpq, since no option overrides PGSERVICE. `os.environ` is unchanged."""
    with _ENVIRONMENT_LOCK:
        hidden = {name: value for name, value in os.environ.items() if name.startswith("PG")}
        try:
            for name in hidden:
                os.unsetenv(name)
            yield
        finally:
            for name, value in hidden.items():
                os.putenv(name, value)
