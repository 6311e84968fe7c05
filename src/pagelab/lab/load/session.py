"""A connection for timed statements: nothing is parsed on the clock, and Ctrl-C and time limits work."""

import select
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

import psycopg
from psycopg.errors import Diagnostic
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from pagelab.base.debug_log import log_statement
from pagelab.base.units import format_seconds
from pagelab.lab.load.answers import Answer, Answers, Column
from pagelab.lab.load.client import Client, OperationFailed
from pagelab.lab.load.copy_data import CopyFiles
from pagelab.lab.load.sql_errors import located_error
from pagelab.lab.study.measures import metrics_of
from pagelab.text.sql_scripts import Statement

_WAKE_MILLISECONDS = 1000


class StatementFailed(OperationFailed):
    """The server answered with an error, and is still running."""


class Session:
    def __init__(self, client: Client) -> None:
        self.connection = client.server.connect(client.placement.database, client.client_options)
        self._placement = client.placement
        self._metric_columns = {metric.name.encode() for metric in metrics_of(client.workload)}
        self._pgconn = self.connection.pgconn
        self._readable = select.poll()
        self._readable.register(self._pgconn.socket, select.POLLIN)
        self._writable = select.poll()
        self._writable.register(self._pgconn.socket, select.POLLIN | select.POLLOUT)
        self._copy_rows_go_to: Answer | None = None
        self._files = CopyFiles()
        weakref.finalize(self, self._files.close)
        self.copied_rows = self.copied_bytes = 0  # What COPY has moved over this connection, both ways.

    def run(self, statements: Iterable[str]) -> list[PGresult]:
        return [self._log_and_run(statement) for statement in statements]

    def run_unlogged(self, statements: Iterable[str]) -> list[PGresult]:
        """Run statements that are being timed. The caller logs them beforehand."""
        return [self._run_one(statement) for statement in statements]

    def answers(self, statements: Iterable[Statement]) -> Answers:
        """Run the statements and digest what each returns."""
        answers: Answers = {}
        for statement in statements:
            answer = self._copy_rows_go_to = answers.setdefault(statement.place(), Answer())
            result = self._log_and_run(statement)
            self._copy_rows_go_to = None
            columns = {
                number: Column((result.fname(number) or b"").decode(errors="replace"), result.ftype(number))
                for number in range(result.nfields)
                if result.fname(number) not in self._metric_columns
            }
            for row in range(result.ntuples):
                answer.add_row(list(columns.values()), [result.get_value(row, number) for number in columns])
            answer.end_statement(result.command_status or b"")
        return answers

    @property
    def is_in_transaction(self) -> bool:
        return self._pgconn.transaction_status != TransactionStatus.IDLE

    def _log_and_run(self, statement: str) -> PGresult:
        log_statement(statement)
        return self._run_one(statement)

    def _run_one(self, statement: str) -> PGresult:
        pgconn, started = self._pgconn, time.monotonic()
        pgconn.send_query(statement.encode())
        self._flush(started)
        results, has_copied = [], False
        while True:
            while pgconn.is_busy():
                self._wait(started)
            if (result := pgconn.get_result()) is None:
                break
            if result.status == ExecStatus.COPY_OUT:
                self._receive_copy(statement, started)
                has_copied = True
            elif result.status == ExecStatus.COPY_IN:
                self._send_copy(statement, started)
                has_copied = True
            else:
                results.append(result)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise StatementFailed(located_error(statement, Diagnostic(result)))
        if has_copied:
            self.copied_rows += results[-1].command_tuples or 0
        return results[-1]

    def _flush(self, started: float) -> None:
        while self._pgconn.flush():
            self._wait(started, to_write=True)

    def _wait(self, started: float, *, to_write: bool = False) -> None:
        limit = self._placement.timeout_seconds
        is_ready = (self._writable if to_write else self._readable).poll(
            min(_WAKE_MILLISECONDS, limit * 1000)
        )
        waited = time.monotonic() - started
        if waited > limit:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=1)  # So that the server logs the statement.
                self._readable.poll(_WAKE_MILLISECONDS)
            raise OperationFailed(
                f"a statement ran past the time limit of {format_seconds(limit)} (--timeout)"
            )
        if is_ready:
            self._pgconn.consume_input()
        else:
            self._placement.on_waiting(waited)

    def _send_copy(self, statement: str, started: float) -> None:
        for chunk in self._files.chunks(statement):
            while not self._pgconn.put_copy_data(chunk):
                self._wait(started, to_write=True)
            self._flush(started)  # Otherwise libpq would collect the whole file in its buffer.
            self.copied_bytes += len(chunk)
        while not self._pgconn.put_copy_end():
            self._wait(started, to_write=True)
        self._flush(started)

    def _receive_copy(self, statement: str, started: float) -> None:
        path = statement.output if isinstance(statement, Statement) else ""
        file = self._files.open_output(path) if path else None
        while True:
            size, row = self._pgconn.get_copy_data(1)
            if size < 0:
                return
            if size == 0:
                self._wait(started)
                continue
            self.copied_bytes += size
            if file:
                file.write(row)
            if self._copy_rows_go_to is not None:
                self._copy_rows_go_to.add_copied_line(bytes(row))
