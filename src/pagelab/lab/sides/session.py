"""A connection for timed statements: nothing is parsed on the clock, and Ctrl-C and time limits work."""

import hashlib
import select
import time
from collections.abc import Iterable
from contextlib import suppress

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from pagelab.lab.sides.base import OperationFailed, Placement
from pagelab.postgres.server import Server
from pagelab.units import format_seconds

_WAKE_MILLISECONDS = 1000
_FLOAT_DIGITS = {700: 4, 701: 9}  # By type OID. Sums of floats depend on the order of their terms.


class StatementFailed(OperationFailed):
    """The server answered with an error, and lives on."""


class Session:
    def __init__(self, server: Server, placement: Placement) -> None:
        self.connection = server.connect(placement.database)
        self._placement = placement
        self._pgconn = self.connection.pgconn
        self._readable = select.poll()
        self._readable.register(self._pgconn.socket, select.POLLIN)
        self.copied: list[bytes] | None = None  # Set it to a list to collect what COPY TO STDOUT sends.

    def run(self, statements: Iterable[str]) -> list[PGresult]:
        return [self._run_one(statement.encode()) for statement in statements]

    @property
    def is_in_transaction(self) -> bool:
        return self._pgconn.transaction_status != TransactionStatus.IDLE

    def _run_one(self, statement: bytes) -> PGresult:
        pgconn, started = self._pgconn, time.monotonic()
        pgconn.send_query(statement)
        while pgconn.flush():
            select.select([], [pgconn.socket], [], 1)
        results = []
        while True:
            while pgconn.is_busy():
                self._wait(started)
            if (result := pgconn.get_result()) is None:
                break
            if result.status == ExecStatus.COPY_OUT:
                self._drain_copy(started)
            elif result.status == ExecStatus.COPY_IN:
                raise OperationFailed(
                    "COPY FROM STDIN cannot be timed; put it in the setup file, or copy from a file"
                )
            else:
                results.append(result)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise StatementFailed(result.error_message.decode(errors="replace").splitlines()[0])
        return results[-1]

    def _wait(self, started: float) -> None:
        limit = self._placement.timeout_seconds
        is_readable = self._readable.poll(min(_WAKE_MILLISECONDS, limit * 1000))
        waited = time.monotonic() - started
        if waited > limit:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=1)  # So that the server logs the statement.
                self._readable.poll(_WAKE_MILLISECONDS)
            raise OperationFailed(
                f"a statement ran past the time limit of {format_seconds(limit)} (--timeout)"
            )
        if is_readable:
            self._pgconn.consume_input()
        else:
            self._placement.on_waiting(waited)

    def _drain_copy(self, started: float) -> None:
        while (row := self._pgconn.get_copy_data(1))[0] >= 0:
            if row[0] == 0:
                self._wait(started)
            elif self.copied is not None:
                self.copied.append(bytes(row[1]))


def digest_results(
    results: list[PGresult], extra: Iterable[bytes] = (), ignored_column: str = ""
) -> tuple[str, str]:
    """A digest that ignores the order of rows, and a few words on them for a person."""
    total = sum(int.from_bytes(hashlib.md5(row).digest()) for row in extra)
    summaries = []
    for number, result in enumerate(results):
        columns = [c for c in range(result.nfields) if result.fname(c) != ignored_column.encode()]
        rows = [
            tuple(_comparable(result, row, column) for column in columns) for row in range(result.ntuples)
        ]
        tag = (result.command_status or b"").decode()
        total += sum(
            int.from_bytes(hashlib.md5(repr((number, row)).encode()).digest()) for row in [tag, *rows]
        )
        if len(rows) == 1:
            tag = (
                "(" + ", ".join((cell or b"NULL").decode(errors="replace")[:24] for cell in rows[0][:4]) + ")"
            )
        summaries.append(tag)
    return f"{total % 2**128:032x}", "; ".join(summaries[-3:])


def _comparable(result: PGresult, row: int, column: int) -> bytes | None:
    value = result.get_value(row, column)
    if value and (digits := _FLOAT_DIGITS.get(result.ftype(column))):
        return f"{float(value):.{digits}g}".encode()
    return value
