"""`move finish` and `move abort`. Both remove all that the move made, but leave the follower closed."""

from contextlib import suppress
from typing import Literal

from pagelab.base.accounts import StrPath
from pagelab.base.files import remove_tree
from pagelab.errors import PagelabError, Refused
from pagelab.move.copying import new_server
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
        return status_of(move)
    with worded_errors("the move could not be ended", "Run the command again."), sides_of(move) as sides:
        if not move.is_settled:
            open_leader(sides)
        move.record(phase=phase, is_settled=True)
        for side in (sides.leader, sides.follower):
            if side.name not in move.cleaned:
                _clean(sides, side)
        if "new" in move.cleaned:
            _dismiss_role(sides)
    if move.leader == "source":
        new_server.signal_server(move, "stop")
    move.record(phase="finished" if phase == "finishing" else "aborted")
    for path in move.directory.iterdir():
        if path.name != "move.json":
            remove_tree(path) if path.is_dir() else path.unlink()
    return status_of(move)


def _clean(sides: Sides, side: Side) -> None:
    move = sides.move
    report_progress(Step(f"Cleaning up {side.title}"))
    if side is sides.new and move.socket_directory is None and not new_server.is_running(move):
        return  # It has never run.
    try:
        if side is sides.new:
            new_server.ensure_running(move)
        _remove_objects(sides, side)
    except PagelabError as error:
        if side is sides.leader:
            raise
        if side is sides.source:
            error.hint += " The new server no longer depends on the source, and its schema can be changed."
            raise
        report_progress(
            Notice(f"The new cluster could not be cleaned up, which does no harm: {error.message}.")
        )
        return
    move.record(cleaned=[*move.cleaned, side.name])


def _remove_objects(sides: Sides, side: Side) -> None:
    move = sides.move
    present = side.control.column("SELECT datname FROM pg_database WHERE datname = ANY (%s)", side.databases)
    side.end_earlier_sessions()
    for database in present:
        subscription.drop(side.session(database))
    drop_slots(side, move)
    for database in present:
        unpublish(side.session(database), move)
        if side is sides.follower:
            _restore_triggers(sides, side.session(database))
    if side is sides.source:
        restore_wal_bound(side, move)


def _restore_triggers(sides: Sides, follower: Session) -> None:
    with suppress(Unreachable):  # The leader may have dropped the database.
        triggers.restore(follower, triggers.unusual_triggers(sides.leader.session(follower.database)))


def _dismiss_role(sides: Sides) -> None:
    move = sides.move
    with suppress(Unreachable):  # An earlier run has dropped it.
        if move.leader == "new":
            new_server.ensure_running(move)
        control = sides.new.control
        superuser = control.value("SELECT oid::regrole::text FROM pg_authid WHERE oid = 10")
        for session in sides.new.sessions():  # It owns what was made through the way in that `status` shows.
            session.run(f"REASSIGN OWNED BY {NAME} TO {superuser}")
        control.run(f"SET SESSION AUTHORIZATION {superuser}; DROP ROLE {NAME}")
    new_server.forget_role(move)
    new_server.forget_settings(move, new_server.TEMPORARY_SETTINGS)
    new_server.signal_server(move, "reload")
