"""Waits for the follower. A mark is a position in the leader's WAL, behind all earlier commits."""

import time
from collections.abc import Sequence

from pagelab.base.units import format_seconds, format_size
from pagelab.errors import ServerFailed
from pagelab.move.replication.stoppage import stoppage
from pagelab.move.replication.subscription import OWN_SUBSCRIPTION
from pagelab.move.sessions import Session
from pagelab.move.sides import Side, Sides
from pagelab.move.state import NAME, Move
from pagelab.progress import Step, report_progress

_POLL_SECONDS, _LOOK_SECONDS = 0.002, 1
# A worker that has lost its connection starts again after wal_retrieve_retry_interval, by default 5 s.
_STOPPED_SECONDS = 8
# The worker handles messages in order. It notes latest_end_lsn at a keepalive, after all earlier commits.
# received_lsn would not do, since it is noted before a commit is applied.
_HAS_MARK = f"""
    SELECT greatest(latest_end_lsn, pg_replication_origin_progress('pg_' || subid, false)) >= %s::pg_lsn
    FROM pg_stat_subscription WHERE subid = {OWN_SUBSCRIPTION}
"""


def write_mark(session: Session) -> str:
    """Its commit also flushes the commits that were acknowledged without waiting for the disk."""
    return str(session.value(f"SELECT pg_logical_emit_message(true, '{NAME}', '')::text"))


def flushed_position(session: Session) -> str:
    """Flush all that has been committed, and return the LSN at which the flushed WAL ends."""
    write_mark(session)
    return str(session.value("SELECT pg_current_wal_flush_lsn()::text"))


def has_mark(follower: Session, mark: str) -> bool:
    return bool(follower.value(_HAS_MARK, mark))


def drain(leader: Session, follower: Session) -> None:
    """Return when the follower has all that the leader has committed. The caller limits the time."""
    mark = write_mark(leader)
    while not has_mark(follower, mark):
        time.sleep(_POLL_SECONDS)


def lag_and_held_bytes(leader: Side, move: Move) -> tuple[int | None, int | None]:
    [(lag, held)] = leader.control.run(
        "SELECT max(pg_current_wal_flush_lsn() - confirmed_flush_lsn)::int8,"
        " max(pg_current_wal_flush_lsn() - restart_lsn)::int8 FROM pg_replication_slots"
        " WHERE slot_name = ANY (%s)",
        [move.slot_name(database) for database in move.databases],
    )
    return lag, held


def catch_up(
    sides: Sides, small_seconds: float, patience_seconds: float, databases: Sequence[str] = ()
) -> None:
    """Return when a commit reaches the follower within `small_seconds`, by default in every database."""
    deadline = time.monotonic() + patience_seconds
    while _seconds_for_marks(sides, databases or sides.leader.databases, deadline) > small_seconds:
        if time.monotonic() > deadline:
            raise _too_far_behind(sides)


def _seconds_for_marks(sides: Sides, databases: Sequence[str], deadline: float) -> float:
    waiting = {database: write_mark(sides.leader.session(database)) for database in databases}
    started = looked = last_well = time.monotonic()
    while waiting := {
        database: mark
        for database, mark in waiting.items()
        if not has_mark(sides.follower.session(database), mark)
    }:
        time.sleep(_POLL_SECONDS)
        if (now := time.monotonic()) - looked < _LOOK_SECONDS:
            continue
        looked, lag = now, lag_and_held_bytes(sides.leader, sides.move)[0]
        report_progress(Step(f"Waiting for {sides.follower.title}, {format_size(lag or 0)} behind"))
        cause = next(filter(None, (stoppage(sides, database) for database in waiting)), None)
        last_well = last_well if cause else now
        if cause and now - last_well > _STOPPED_SECONDS:
            hint = "Mend the cause, and it goes on by itself. `pagelab move status` shows whether it does."
            raise ServerFailed(f"{sides.follower.title} has stopped following", detail=cause, hint=hint)
        if now > deadline:
            raise _too_far_behind(sides, now - started)
    return time.monotonic() - started


def _too_far_behind(sides: Sides, seconds: float = 0) -> ServerFailed:
    lag = format_size(lag_and_held_bytes(sides.leader, sides.move)[0] or 0)
    age = f", and at least {format_seconds(round(seconds))}" if seconds > 1 else ""
    return ServerFailed(
        f"{sides.follower.title} has not caught up",
        detail=f"It is {lag} of WAL behind{age}.",
        hint="Try again when there are fewer writes, or with a longer --wait or --max-pause.",
    )
