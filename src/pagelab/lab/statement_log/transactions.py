"""Put a log's statements together into the transactions of each session.

A statement that is logged as it starts stays pending until the session's next entry says how it went. A
driver's pipeline or batch is one transaction without a BEGIN, which only its virtual transaction ID shows.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pagelab.base.units import MB
from pagelab.lab.statement_log.entries import STATEMENT, Entry
from pagelab.lab.statement_log.shapes import OUTSIDE, Shape, shape_of
from pagelab.lab.statement_log.times import microseconds_of
from pagelab.lab.study.workload import StatementLog
from pagelab.text.sql_settings import settings_changed_by

_NO_PARAMETERS, _TOO_LARGE = "the parameters are not logged", "in a transaction of more than 64 MB"
_MOST_TRANSACTION_BYTES, _BYTES_OF_A_CALL = 64 * MB, 200
_MOST_OPEN_SESSIONS, _MOST_STATE_CALLS = 20_000, 1000
_ASSUMED_MICROSECONDS = 1000  # A statement without a duration is taken to have lasted this long.
_FLUSH_MICROSECONDS = 10_000  # A statement ends up to about this long after the time in its commit record.
_PARAMETER = re.compile(r"\$\d+ = (?:NULL|'((?:[^']++|'')*+)(')|.*)", re.DOTALL)
_CONNECTION = re.compile(r"connection authorized: user=(.*?) database=(\S+)")
_PREPARED_NAME = re.compile(
    r"(?i)\s*(?:(prepare)|deallocate(?:\s+prepare)?)\s+(?!all\b|transaction\b)([^\s(;]+)"
)

# A call has the statement, its parameters or None for a simple query, whether it was prepared, and its shape.
Call = tuple[bytes, tuple[bytes | None, ...] | None, bool, str]
_BEGIN: Call = (b"BEGIN", None, False, "BEGIN")
_COMMIT: Call = (b"COMMIT", None, False, "COMMIT")
_ROLLBACK: Call = (b"ROLLBACK", None, False, "ROLLBACK")


class _Logged(NamedTuple):
    call: Call
    shape: Shape
    obstacle: str
    start: int  # This and the end are in microseconds.
    end: int
    position: int  # The number of its entry in the log.
    transaction: str  # The virtual ID, if the statement may be part of a pipeline.


@dataclass
class Session:
    number: int
    user: str
    database: str
    state: dict[Call, None] = field(default_factory=dict)  # What it had set up before the replay begins.
    prepared: set[str] = field(default_factory=set)
    pending: _Logged | None = None
    open: list[_Logged] = field(default_factory=list)
    open_bytes: int = 0
    dropped: int = 0  # Statements of the open transaction that were too many to keep.
    is_in_block: bool = False
    is_aborted: bool = False
    last_end: int = 0


class Transaction(NamedTuple):
    session: Session
    start: int
    end: int
    position: int
    calls: list[Call]


@dataclass
class Tally:
    """What became of the log's statements."""

    replayable: int = 0
    held_by_backup: int = 0
    failed_in_log: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    settings: set[str] = field(default_factory=set)
    writes: bool = False
    learns_keys: bool = False
    first_start: int = 0
    is_cut_unclear: bool = False  # The log's times cannot tell which of some writes the data holds.


class Assembler:
    def __init__(self, log: StatementLog, held_until: int) -> None:
        """Transactions that ended by `held_until` are in the data already."""
        self._log, self._held_until = log, held_until
        self._sessions: dict[str, Session] = {}  # The one that was active last comes last.
        self._session_count = 0
        self.tally = Tally()

    def transactions(self, entries: Iterable[Entry]) -> Iterator[Transaction]:
        for position, entry in enumerate(entries):
            match = STATEMENT.match(entry.message) if entry.severity == "LOG" else None
            if match and match["text"] is not None:
                yield from self._add_statement(entry, match, position)
            elif connection := _CONNECTION.match(entry.message):
                yield from self._close(entry.session)
                self._session_of(entry._replace(user=connection[1], database=connection[2]))
            elif entry.severity == "ERROR" and entry.statement:
                yield from self._add_outcome(entry, self._session_of(entry), is_duration=False)
            elif session := self._sessions.get(entry.session):
                yield from self._add_outcome(
                    entry, session, is_duration=bool(match and match[0] == entry.message)
                )
            if len(self._sessions) > _MOST_OPEN_SESSIONS:
                yield from self._close(next(iter(self._sessions)))
        for key in list(self._sessions):
            yield from self._close(key)

    def _session_of(self, entry: Entry) -> Session:
        if not (session := self._sessions.pop(entry.session, None)):
            self._session_count += 1
            session = Session(self._session_count, entry.user, entry.database)
        self._sessions[entry.session] = session
        return session

    def _add_statement(self, entry: Entry, match: re.Match[str], position: int) -> Iterator[Transaction]:
        known = self._sessions.get(entry.session)
        if known and entry.user and (known.user, known.database) != (entry.user, entry.database):
            yield from self._close(entry.session)  # Another session has been given the same process ID.
        session = self._session_of(entry)
        yield from self._settle(session)
        text, name = match["text"], match["name"]
        shape = shape_of(text)
        if entry.detail.startswith("prepare: "):
            self._keep_definition(session, entry.detail.removeprefix("prepare: "))
        if shape.is_ignored or (shape.is_session_state and not self._follow_prepared(session, text)):
            return
        parameters = None if name is None else _parameters(entry.detail)
        obstacle = _NO_PARAMETERS if shape.has_parameters and name and not parameters else shape.obstacle
        obstacle = "" if obstacle == OUTSIDE and self._log.may_reach_outside else obstacle
        call = (_as_bytes(text), parameters, name not in (None, "<unnamed>") and name[0] != "<", shape.text)
        time = microseconds_of(entry.time, self._log.zone)
        transaction = "" if name is None or entry.transaction.endswith("/0") else entry.transaction
        logged = _Logged(call, shape, obstacle, time, time + _ASSUMED_MICROSECONDS, position, transaction)
        if match["milliseconds"]:
            start = time - round(float(match["milliseconds"]) * 1000)
            yield from self._add(session, logged._replace(start=start, end=time))
        else:
            session.pending = logged

    def _add_outcome(self, entry: Entry, session: Session, *, is_duration: bool) -> Iterator[Transaction]:
        pending = session.pending
        if is_duration and pending:
            session.pending = pending._replace(end=microseconds_of(entry.time, self._log.zone))
            yield from self._settle(session)
        elif entry.severity == "ERROR":
            if pending and (not entry.statement or _as_bytes(entry.statement) == pending.call[0]):
                session.pending, shape = None, pending.shape
            else:
                shape = shape_of(entry.statement)
                yield from self._settle(session)
            self.tally.failed_in_log += 1
            if _is_in_pipeline(session, entry.transaction):
                yield from self._end_with_rollback(session)
            session.is_aborted = session.is_in_block
            if "commit" in shape.controls:
                yield from self._roll_back(session)
        elif entry.severity == "FATAL" or entry.message.startswith("disconnection: "):
            yield from self._close(entry.session)

    def _keep_definition(self, session: Session, text: str) -> None:
        """An EXECUTE is logged with its PREPARE, which may be older than the log."""
        if (match := _PREPARED_NAME.match(text)) and match[2].lower() not in session.prepared:
            session.prepared.add(match[2].lower())
            session.state[_as_bytes(text), None, False, shape_of(text).text] = None

    def _follow_prepared(self, session: Session, text: str) -> bool:
        """Return False for a DEALLOCATE of what a driver prepared, since the player names those itself."""
        if not (match := _PREPARED_NAME.match(text)):
            return True
        if match[1]:
            session.prepared.add(match[2].lower())
        return match[2].lower() in session.prepared

    def _settle(self, session: Session) -> Iterator[Transaction]:
        if pending := session.pending:
            session.pending = None
            yield from self._add(session, pending)

    def _add(self, session: Session, logged: _Logged) -> Iterator[Transaction]:
        if not _is_in_pipeline(session, logged.transaction):
            yield from self._end_pipeline(session)
        if session.is_aborted and "commit" in logged.shape.controls:
            logged = logged._replace(call=_ROLLBACK)
        for control in logged.shape.controls:
            session.is_in_block = control == "begin" or (control == "rollback to" and session.is_in_block)
            session.is_aborted = False
        text, parameters, *_ = logged.call
        session.open_bytes += (
            _BYTES_OF_A_CALL + len(text) + sum(len(each or b"") for each in parameters or ())
        )
        if session.open_bytes > _MOST_TRANSACTION_BYTES:
            session.dropped += len(session.open)
            session.open = []
            logged = logged._replace(obstacle=_TOO_LARGE)
        session.open.append(logged)
        if not session.is_in_block and (logged.shape.controls or not logged.transaction):
            yield from self._finish(session)

    def _end_pipeline(self, session: Session) -> Iterator[Transaction]:
        if session.open and not session.is_in_block:
            yield from self._finish(session)

    def _roll_back(self, session: Session) -> Iterator[Transaction]:
        if session.is_in_block and session.open:
            yield from self._end_with_rollback(session)

    def _end_with_rollback(self, session: Session) -> Iterator[Transaction]:
        last = session.open[-1]
        yield from self._add(session, last._replace(call=_ROLLBACK, shape=shape_of("ROLLBACK"), obstacle=""))

    def _close(self, key: str) -> Iterator[Transaction]:
        if session := self._sessions.pop(key, None):
            yield from self._settle(session)
            yield from self._end_pipeline(session)
            yield from self._roll_back(session)

    def _finish(self, session: Session) -> Iterator[Transaction]:
        statements, dropped, tally = session.open, session.dropped, self.tally
        session.open, session.open_bytes, session.dropped = [], 0, 0
        last = statements[-1]
        tally.first_start = min(tally.first_start or statements[0].start, statements[0].start)
        tally.writes |= any(each.shape.writes for each in statements)
        if self._log.has_whole_seconds and any(each.shape.writes for each in statements):
            tally.is_cut_unclear |= last.end // 10**6 == self._held_until // 10**6
        committed = max(last.start, last.end - _FLUSH_MICROSECONDS)
        if committed <= self._held_until and not session.last_end:
            tally.held_by_backup += len(statements) + dropped
            _keep_state(session, statements)
            return
        tally.left_out.update(
            [each.obstacle for each in statements if each.obstacle] + [_TOO_LARGE] * dropped
        )
        if kept := [each for each in statements if not each.obstacle]:
            tally.replayable += len(kept)
            tally.learns_keys |= any(each.shape.learns_keys for each in kept)
            for each in kept:
                if each.shape.may_change_settings:
                    tally.settings |= settings_changed_by(each.call[0].decode(errors="replace"))
            session.last_end = max(session.last_end, last.end)
            yield Transaction(session, statements[0].start, session.last_end, last.position, _calls_of(kept))


def _is_in_pipeline(session: Session, transaction: str) -> bool:
    """Tell whether this virtual ID goes on with statements that the session has run without a BEGIN."""
    is_open = bool(transaction and session.open) and not session.is_in_block
    return is_open and session.open[-1].transaction == transaction


def _calls_of(statements: list[_Logged]) -> list[Call]:
    """The player waits for each answer, so a pipeline needs a BEGIN to stay one transaction."""
    calls = [each.call for each in statements]
    if len(calls) == 1 or "begin" in statements[0].shape.controls:
        return calls
    has_its_end = calls[-1] == _ROLLBACK or statements[-1].shape.controls
    return [_BEGIN, *calls] if has_its_end else [_BEGIN, *calls, _COMMIT]


def _keep_state(session: Session, statements: list[_Logged]) -> None:
    if statements[-1].shape.controls[-1:] == ("rollback",) or statements[-1].call == _ROLLBACK:
        return
    for logged in statements:
        if logged.shape.is_session_state:
            session.state.pop(logged.call, None)  # Its last place in the order is the one that counts.
            session.state[logged.call] = None
    while len(session.state) > _MOST_STATE_CALLS:
        del session.state[next(iter(session.state))]


def _parameters(detail: str) -> tuple[bytes | None, ...]:
    found = _PARAMETER.findall(detail) if detail[1:].startswith("arameters: ") else ()
    return tuple(_as_bytes(value.replace("''", "'")) if quote else None for value, quote in found)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
