"""A log's transactions in a scratch file, in the order in which they ended. Memory holds one batch."""

import bisect
import itertools
import marshal
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pagelab.base.units import MB
from pagelab.convert import bindir_for
from pagelab.errors import Refused
from pagelab.lab.statement_log.entries import Entry, read_entries
from pagelab.lab.statement_log.times import microseconds_of
from pagelab.lab.statement_log.transactions import Assembler, Call, Tally
from pagelab.lab.study.workload import StatementLog
from pagelab.progress import Step, report_progress
from pagelab.server import held_until

MOST_NEW_SESSIONS = 50  # In one batch. They all connect before it starts.

_MOST_SESSIONS_AT_ONCE = 2000
_MOST_BATCH_BYTES = 16 * MB
_WRITTEN_AT_ONCE, _ENTRIES_BETWEEN_REPORTS = 100, 20_000
_SCHEMA = """
    PRAGMA journal_mode = off; PRAGMA synchronous = off;
    CREATE TABLE transactions (session INTEGER, start INTEGER, end INTEGER, position INTEGER, calls BLOB);
    CREATE TABLE sessions (number INTEGER PRIMARY KEY, user, database, state, first, last, position);
"""
_ADD_SESSION = """
    INSERT INTO sessions VALUES (?, ?, ?, ?, ?5, ?5, ?6)
    ON CONFLICT DO UPDATE SET state = ?4, last = ?5, position = ?6
"""
_MOST_AT_ONCE = """
    SELECT max(open) FROM (
        SELECT sum(change) OVER (ORDER BY moment, change DESC) AS open
        FROM (SELECT first AS moment, 1 AS change FROM sessions UNION ALL SELECT last, -1 FROM sessions)
    )
"""
_IN_ORDER = "SELECT session, start, end, position, calls FROM transactions ORDER BY end, position"


class Login(NamedTuple):
    user: bytes
    database: bytes
    state: list[Call]
    last_position: int


class Replayed(NamedTuple):
    session: int
    waits_for: int  # In the log, this many of the batch's transactions had ended before it began.
    calls: list[Call]


class Batch(NamedTuple):
    transactions: list[Replayed]
    opening: dict[int, Login]
    closing: list[int]
    end_seconds: float  # When its last transaction ended in the log.


class Script:
    def __init__(self, log: StatementLog, held_until_seconds: float, path: Path) -> None:
        """Read the whole log. The data holds what ended by `held_until_seconds`, which is 0 if unknown."""
        self._path = path
        self.tally = self._write(log, round(held_until_seconds * 1e6))
        if (
            self.tally.held_by_backup and not self.tally.writes
        ):  # What only reads can be replayed on any data.
            self.tally = self._write(log, 0)
        if self.tally.is_cut_unclear and self.tally.replayable:
            raise Refused(
                "the log's times are too coarse to tell which of its writes the backup holds",
                detail=(
                    "They have whole seconds, and it has writes in the second of the backup's last commit."
                ),
                hint=(
                    "Use %m in place of %t in log_line_prefix, or csvlog. Or take the backup while "
                    "nothing writes."
                ),
            )
        if not self.tally.replayable:
            raise _nothing_to_replay(self.tally)
        with closing(sqlite3.connect(path)) as database:
            [(self.sessions_at_once,)] = database.execute(_MOST_AT_ONCE)
            [(self.transaction_count, first, last)] = database.execute(
                "SELECT count(*), min(end), max(end) FROM transactions"
            )
        self.start_seconds, self.seconds = first / 1e6, (last - first) / 1e6
        self.gap_seconds = (
            max(self.tally.first_start / 1e6 - held_until_seconds, 0) if held_until_seconds else 0
        )
        self.surveyed_count = 0  # The first side's survey decides how many transactions every survey replays.
        if self.sessions_at_once > _MOST_SESSIONS_AT_ONCE:
            raise Refused(
                f"the log has {self.sessions_at_once:,} sessions at once, and the limit is "
                f"{_MOST_SESSIONS_AT_ONCE:,}",
                hint=(
                    "If the server has fewer, it reused process IDs. Add %c to log_line_prefix, "
                    "or use csvlog."
                ),
            )

    def reader(self) -> "Reader":
        return Reader(self._path)

    def _write(self, log: StatementLog, held_microseconds: int) -> Tally:
        self._path.unlink(missing_ok=True)
        self._path.touch(0o600)
        assembler = Assembler(log, held_microseconds)
        transactions = assembler.transactions(_entries(log))
        with closing(sqlite3.connect(self._path)) as database:
            database.executescript(_SCHEMA)
            while some := list(itertools.islice(transactions, _WRITTEN_AT_ONCE)):
                rows = [(each.session.number, *each[1:4], marshal.dumps(each.calls)) for each in some]
                database.executemany("INSERT INTO transactions VALUES (?, ?, ?, ?, ?)", rows)
                for session, _, end, position, _ in {each.session.number: each for each in some}.values():
                    names = (
                        name.encode(errors="surrogateescape") for name in (session.user, session.database)
                    )
                    state = marshal.dumps(list(session.state))
                    database.execute(_ADD_SESSION, (session.number, *names, state, end, position))
            database.execute("CREATE INDEX in_order ON transactions (end, position)")
            database.commit()
        return assembler.tally


class Reader:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._rows = self._database.execute(_IN_ORDER)
        self._last_positions: dict[int, int] = {}  # Of the sessions that are open.

    def take(self, most: int) -> Batch:
        """Return the next `most` transactions, or fewer if they are large or open many sessions."""
        transactions, opening, closing, size = [], {}, [], 0
        ends: list[int] = []
        for session, start, end, position, calls in itertools.islice(self._rows, most):
            if session not in self._last_positions:
                opening[session] = self._login(session)
                self._last_positions[session] = opening[session].last_position
            if position == self._last_positions[session]:
                closing.append(session)
                del self._last_positions[session]
            transactions.append(Replayed(session, bisect.bisect_right(ends, start), marshal.loads(calls)))
            ends.append(end)
            size += len(calls)
            if size > _MOST_BATCH_BYTES or len(opening) == MOST_NEW_SESSIONS:
                break
        return Batch(transactions, opening, closing, ends[-1] / 1e6 if ends else 0)

    def close(self) -> None:
        self._database.close()

    def _login(self, session: int) -> Login:
        query = "SELECT user, database, state, position FROM sessions WHERE number = ?"
        [(user, database, state, position)] = self._database.execute(query, [session])
        return Login(user, database, marshal.loads(state), position)


def moment_of_data(log: StatementLog, cluster: Path) -> float:
    """Return up to when the data has all commits. The log may know its checkpoint's fraction of a second."""
    earliest, latest = held_until(cluster, bindir_for(cluster))
    cause = "wait" if (cluster / "backup_label").exists() else "shutdown"
    for entry in _entries(log) if earliest < latest else ():
        moment = microseconds_of(entry.time, log.zone) / 1e6
        if moment >= latest:
            break
        if (
            moment >= earliest
            and entry.message.startswith("checkpoint starting: ")
            and cause in entry.message
        ):
            return moment
    return latest


def _entries(log: StatementLog) -> Iterator[Entry]:
    for done, file in enumerate(log.files):
        for count, entry in enumerate(read_entries(Path(file), log.format, log.prefix)):
            if count % _ENTRIES_BETWEEN_REPORTS == 0:
                report_progress(Step(f"Reading {Path(file).name}, {count:,} entries", done, len(log.files)))
            yield entry


def _nothing_to_replay(tally: Tally) -> Refused:
    if tally.held_by_backup:
        return Refused(
            "the data is newer than the log, and already holds all that the log did",
            hint=(
                "Give a backup from before the log's end. To replay the log anyway: --workload FILE:skip=off"
            ),
        )
    counts = [f"{count:,}: {reason}" for reason, count in tally.left_out.items()]
    counts += [f"{tally.failed_in_log:,}: failed in the log"] if tally.failed_in_log else []
    detail = f"{'; '.join(counts)}." if counts else ""
    return Refused("no statement of the log can be replayed", detail=detail, hint="Log more of the load.")
