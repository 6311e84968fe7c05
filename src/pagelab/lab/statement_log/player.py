"""Replay batches of transactions on one server, as fast as it can take them.

Each session has its own connection. A transaction waits only for those that had ended before it began in the
log, so the replay has the log's concurrency without its pauses. It then runs to its end without waiting for
another session's turn, so a lock that it holds cannot stop the replay.
"""

import heapq
import math
import select
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn

from pagelab.base.units import format_seconds
from pagelab.lab.load.client import OperationFailed, Placement
from pagelab.lab.statement_log.parameter_types import parameter_types
from pagelab.lab.statement_log.script import Batch, Login, Replayed
from pagelab.lab.statement_log.transactions import Call
from pagelab.server import Connection

_ANSWER = -1  # A session yields this to wait for the server, or else how many transactions it waits for.
_MOST_PREPARED, _MOST_TYPED, _MOST_SHAPES = 1000, 10_000, 10_000
_OTHER_SHAPES = "(other statements)"
_NO_DATABASE = b"3D000"
_EMPTY_WRITES = (b"UPDATE 0", b"DELETE 0")
_FORGETS_PREPARED = (b"DISCARD ALL", b"DEALLOCATE ALL")


@dataclass
class Outcome:
    """What the statements did since the outcome was last replaced."""

    statements: int = 0
    rows: int = 0
    empty_writes: int = 0  # The UPDATEs and DELETEs that found no row.
    calls: Counter[str] = field(default_factory=Counter)  # This and the next are by shape.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    errors: Counter[tuple[str, str]] = field(default_factory=Counter)  # These are by SQLSTATE and shape.


@dataclass
class _Session:
    connection: Connection
    pgconn: PGconn
    prepared: dict[bytes, bytes] = field(default_factory=dict)


class Player:
    def __init__(self, placement: Placement, connect: "Callable[[Login], Connection | None]") -> None:
        """`connect` returns None if the data lacks the session's database."""
        self._placement, self._connect = placement, connect
        self._sessions: dict[int, _Session] = {}
        self._sockets = select.epoll()
        self._by_socket: dict[int, PGconn] = {}
        self._types: dict[bytes, list[int] | None] = {}
        self._closing: list[int] = []
        self.outcome = Outcome()
        self.transactions: list[tuple[float, float]] = []  # Each has its end, and its latency or NaN.

    def prepare(self, batch: Batch) -> None:
        """Do what is not timed: end the last batch's sessions, open this one's, and find parameter types."""
        for number in self._closing:
            self._disconnect(number)
        self._closing = batch.closing
        for number, login in batch.opening.items():
            if connection := self._connect(login):
                self._open(number, connection, login)
        if len(self._types) > _MOST_TYPED:
            self._types.clear()
        for number, _, calls in batch.transactions:
            for statement, values, _, _ in calls if number in self._sessions else ():
                if values and statement not in self._types:
                    self._types[statement] = parameter_types(self._sessions[number].pgconn, statement, values)

    def play(self, batch: Batch) -> None:
        queues = defaultdict(list)
        for index, transaction in enumerate(batch.transactions):
            queues[transaction.session].append((index, transaction))
        self._has_ended = [False] * (len(batch.transactions) + 1)
        self._ended_in_a_row = 0
        workers = {number: self._work(number, queue) for number, queue in queues.items()}
        in_line, asking = [(0, number) for number in sorted(workers)], {}

        def advance(number: int) -> None:
            wanted = next(workers[number], None)
            if wanted == _ANSWER:
                asking[self._sessions[number].pgconn.socket] = number
            elif wanted is not None:
                heapq.heappush(in_line, (wanted, number))

        while in_line or asking:
            while in_line and in_line[0][0] <= self._ended_in_a_row:
                advance(heapq.heappop(in_line)[1])
            for socket, _ in self._wait() if asking else ():
                self._by_socket[socket].consume_input()
                if socket in asking:
                    advance(asking.pop(socket))

    def close(self) -> None:
        for number in list(self._sessions):
            self._disconnect(number)
        self._sockets.close()

    def _open(self, number: int, connection: Connection, login: Login) -> None:
        pgconn = connection.pgconn
        pgconn.nonblocking = 0  # Sending then needs no loop.
        self._sessions[number] = _Session(connection, pgconn)
        self._by_socket[pgconn.socket] = pgconn
        self._sockets.register(pgconn.socket, select.EPOLLIN)
        for statement, values, _, _ in login.state:
            pgconn.exec_params(statement, values) if values else pgconn.exec_(statement)

    def _disconnect(self, number: int) -> None:
        if session := self._sessions.pop(number, None):
            session.connection.close()  # That also takes its socket out of the epoll set.

    def _wait(self) -> list[tuple[int, int]]:
        limit, waited = self._placement.timeout_seconds, 0.0
        while not (events := self._sockets.poll(min(limit, 1))):
            waited += min(limit, 1)
            if waited >= limit:
                raise OperationFailed(
                    f"a statement ran past the time limit of {format_seconds(limit)} (--timeout)"
                )
            self._placement.on_waiting(waited)
        return events

    def _work(self, number: int, queue: list[tuple[int, Replayed]]) -> Iterator[int]:
        session = self._sessions.get(number)
        for index, (_, waits_for, calls) in queue:
            if waits_for > self._ended_in_a_row:
                yield waits_for
            started = time.monotonic()
            if session:
                succeeded = yield from self._transaction(session, calls)
            else:
                succeeded = self._count(calls[0][3], 0, _NO_DATABASE)
            ended = time.monotonic()
            self.transactions.append((ended, ended - started if succeeded else math.nan))
            self._has_ended[index] = True
            while self._has_ended[self._ended_in_a_row]:
                self._ended_in_a_row += 1

    def _transaction(self, session: _Session, calls: list[Call]) -> Generator[int, None, bool]:
        succeeded = True
        for call in calls:
            started = time.monotonic()
            error = yield from self._call(session, call)
            if not (succeeded := self._count(call[3], time.monotonic() - started, error)):
                break
        if session.pgconn.transaction_status != TransactionStatus.IDLE:
            session.pgconn.send_query(b"ROLLBACK")
            yield from self._answer(session)
        return succeeded

    def _call(self, session: _Session, call: Call) -> Generator[int, None, bytes | None]:
        """Run one statement in the protocol of the log, and return its SQLSTATE if it fails."""
        (statement, values, was_prepared, _), pgconn = call, session.pgconn
        if was_prepared and statement not in session.prepared and len(session.prepared) < _MOST_PREPARED:
            name = b"pagelab_%d" % len(session.prepared)
            pgconn.send_prepare(name, statement, self._types.get(statement))
            if error := (yield from self._answer(session)):
                return error
            session.prepared[statement] = name
        if values is None:
            pgconn.send_query(statement)
        elif was_prepared and statement in session.prepared:
            pgconn.send_query_prepared(session.prepared[statement], values)
        else:
            pgconn.send_query_params(statement, values, self._types.get(statement))
        return (yield from self._answer(session))

    def _answer(self, session: _Session) -> Generator[int, None, bytes | None]:
        pgconn, error = session.pgconn, None
        while True:
            while pgconn.is_busy():
                yield _ANSWER
            if (result := pgconn.get_result()) is None:
                return error
            if result.status == ExecStatus.FATAL_ERROR:
                error = result.error_field(DiagnosticField.SQLSTATE) or b"08006"
            elif result.status == ExecStatus.COPY_IN:
                pgconn.put_copy_end(b"its data is not in the log")
            elif result.status == ExecStatus.COPY_OUT:
                while (size := pgconn.get_copy_data(1)[0]) >= 0:
                    yield from () if size else (_ANSWER,)
            elif result.command_status in _EMPTY_WRITES:
                self.outcome.empty_writes += 1
            elif result.command_status in _FORGETS_PREPARED:
                session.prepared.clear()
            else:
                self.outcome.rows += result.command_tuples or 0

    def _count(self, shape: str, seconds: float, error: bytes | None) -> bool:
        outcome = self.outcome
        shape = shape if shape in outcome.calls or len(outcome.calls) < _MOST_SHAPES else _OTHER_SHAPES
        outcome.statements += 1
        if error:
            outcome.errors[error.decode(), shape] += 1
        else:
            outcome.calls[shape] += 1
            outcome.seconds[shape] += seconds
        return not error
