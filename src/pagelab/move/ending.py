"""`move finish` and `move abort`. Both remove all that the move made, but leave the follower closed."""

from contextlib import suppress
from typing import Literal

import psycopg

from pagelab.base.accounts import StrPath
from pagelab.convert import discard_partial
from pagelab.errors import PagelabError, Refused
from pagelab.move.copying import new_server
from pagelab.move.copying.copy import discard_copy
from pagelab.move.handover.pooler import PoolerUnreachable
from pagelab.move.handover.settling import open_leader
from pagelab.move.replication import subscription, triggers
from pagelab.move.replication.publication import unpublish
from pagelab.move.replication.slots import drop_slots, restore_wal_bound
from pagelab.move.sessions import Session, worded_errors
from pagelab.move.sides import Side, Sides, Unreachable, sides_of
from pagelab.move.state import ENDED_PHASES, NAME, Move, opened
from pagelab.move.status import MoveStatus, status_of
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to


def finish_move(new: StrPath, *, progress: Progress | None = None) -> MoveStatus:
    """Stay on the side that takes writes, after a switch or after going back."""
    with reporting_to(progress), opened(new) as move:
        if move.leader == "source" and move.phase not in ("returned", "finishing", "finished"):
            hint = "Run `pagelab move switch` first, or give the move up with `pagelab move abort`."
            raise Refused("the move has not switched", hint=hint)
        return end(move, "finishing")


def abort_move(new: StrPath, *, progress: Progress | None = None) -> MoveStatus:
    """Stay on the source, and stop the new server."""
    with reporting_to(progress), opened(new) as move:
        if move.leader == "new":
            raise Refused(
                "the new server has taken over the writes",
                detail="Giving it up would lose them.",
                hint="Run `pagelab move back` first, or stay there with `pagelab move finish`.",
            )
        return end(move, "aborting")


def end(move: Move, phase: Literal["finishing", "aborting"]) -> MoveStatus:
    if move.phase in ENDED_PHASES:
        move.delete_all_but_record()
        return status_of(move)
    with worded_errors("the move could not be ended", "Run the command again."), sides_of(move) as sides:
        if not move.is_settled:
            try:
                open_leader(sides)
            except PoolerUnreachable:
                report_progress(
                    Notice(f"PgBouncer does not answer. Point it at {sides.leader.title} yourself.")
                )
        move.record(phase=phase, is_settled=True)
        _clean(sides, sides.leader)
        try:
            _clean(sides, sides.follower)
        except (PagelabError, psycopg.Error) as error:
            _after_follower_failed(sides, error)
    if move.leader == "source":
        new_server.signal_server(move, "stop")
        if registered := move.debian_cluster:
            registered.keep_from_starting_at_boot()
    discard_copy(move.work_directory)
    discard_partial(move.new)
    move.record(phase="finished" if phase == "finishing" else "aborted")
    move.delete_all_but_record()
    return status_of(move)


def _clean(sides: Sides, side: Side) -> None:
    move = sides.move
    if side is sides.new and not move.is_set_up:
        return
    report_progress(Step(f"Cleaning up {side.title}"))
    if side.name not in move.cleaned:
        if side is sides.new:
            new_server.ensure_running(move)
        _remove_objects(sides, side)
    if side is sides.new:
        _dismiss_role(sides)


def _after_follower_failed(sides: Sides, error: Exception) -> None:
    if sides.follower is sides.new:
        cause = str(error).partition("\n")[0]
        report_progress(Notice(f"The new cluster could not be cleaned up, which does no harm: {cause}."))
        return
    if isinstance(error, PagelabError):
        error.hint += " The new server is cleaned up, and no longer depends on the source."
    raise error


def _remove_objects(sides: Sides, side: Side) -> None:
    move, sessions = sides.move, _remaining_sessions(side)
    side.end_earlier_sessions()
    for session in sessions:
        subscription.drop(session)
    drop_slots(side, move)
    for session in sessions:
        unpublish(session, move)
    if side is sides.source:
        restore_wal_bound(side, move)
    to_restore = move.triggers_to_restore
    for session in sessions:
        if side is sides.leader:
            to_restore = to_restore | {session.database: list(map(list, triggers.unusual_triggers(session)))}
        else:
            triggers.restore(
                session, [triggers.Trigger(*one) for one in to_restore.get(session.database, ())]
            )
    move.record(cleaned=[*move.cleaned, side.name], triggers_to_restore=to_restore)


def _remaining_sessions(side: Side) -> list[Session]:
    query = "SELECT datname FROM pg_database WHERE datname = ANY (%s)"
    return [side.session(database) for database in side.control.column(query, side.databases)]


def _dismiss_role(sides: Sides) -> None:
    move = sides.move
    if move.leader == "new":
        new_server.ensure_running(move)
    with suppress(Unreachable):  # An earlier run has dropped it.
        control = sides.new.control
        superuser = control.value("SELECT oid::regrole::text FROM pg_authid WHERE oid = 10")
        for session in _remaining_sessions(sides.new):  # It owns what was made there by hand.
            session.run(f"REASSIGN OWNED BY {NAME} TO {superuser}")
        control.run(f"SET SESSION AUTHORIZATION {superuser}; DROP ROLE {NAME}")
    new_server.forget_role(move)
    new_server.forget_settings(move, new_server.TEMPORARY_SETTINGS)
    new_server.signal_server(move, "reload")
