"""A session of a private server that behaves like `SingleUser`, so that several can work at once."""

import os
import select
from collections.abc import Iterator
from typing import Self

from psycopg import OperationalError, pq
from psycopg.pq.abc import PGresult

from pagelab.base.debug_log import log_statement
from pagelab.base.processes import last_lines
from pagelab.errors import ServerFailed
from pagelab.server.connections import hidden_libpq_variables
from pagelab.server.private_server import Server
from pagelab.server.single_user import StatementFailed, error_sentences


class SocketSession:
    """Stays connected for the length of a `with` block. It passes bytes, as names have any encoding."""

    def __init__(self, server: Server, role: str, database: str) -> None:
        self._server = server
        own = f"user={_quoted(role)} dbname={_quoted(database)} client_encoding=''"
        self._conninfo = os.fsencode(f"{server.conninfo()} {own}")

    def __enter__(self) -> Self:
        with hidden_libpq_variables():
            self._connection = pq.PGconn.connect(self._conninfo)
        if self._connection.status != pq.ConnStatus.OK:
            self._connection.finish()
            raise self._lost()
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.finish()

    def run(self, statement: str) -> list[list[str]]:
        """Run one line of SQL and return its rows. Select no nulls, and select text through `hex_of`."""
        log_statement(statement)
        rows: list[list[str]] = []
        failure: ServerFailed | None = None
        try:
            self._connection.send_query(os.fsencode(statement))
            for result in self._results():
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    failure = failure or self._error_in(result)
                elif result.nfields:
                    rows += [
                        [os.fsdecode(result.get_value(row, field) or b"") for field in range(result.nfields)]
                        for row in range(result.ntuples)
                    ]
        except OperationalError:
            failure = failure or self._lost()
        if failure:
            raise failure
        return rows

    def _results(self) -> Iterator[PGresult]:
        """Yield the result of each statement. The waiting is done here, where other threads can run."""
        socket = select.poll()
        socket.register(self._connection.socket, select.POLLIN)
        while True:
            while self._connection.is_busy():
                socket.poll()
                self._connection.consume_input()
            if (result := self._connection.get_result()) is None:
                return
            yield result

    def _error_in(self, result: PGresult) -> ServerFailed:
        fields = pq.DiagnosticField
        severity, sqlstate, message, detail = (
            (result.error_field(field) or b"").decode(errors="replace")
            for field in (fields.SEVERITY, fields.SQLSTATE, fields.MESSAGE_PRIMARY, fields.MESSAGE_DETAIL)
        )
        if severity not in ("ERROR", "FATAL"):
            return self._lost()
        return StatementFailed(sqlstate, error_sentences(message, detail), is_fatal=severity == "FATAL")

    def _lost(self) -> ServerFailed:
        detail = last_lines(self._server.log(), 6) or "It closed the connection with no message."
        return ServerFailed("the server failed", detail=detail)


def _quoted(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
