"""`move switch` and `move back`. They are one procedure, with the sides exchanged."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import psycopg

from pagelab.base.accounts import StrPath
from pagelab.base.units import parse_seconds
from pagelab.convert import accepted_kinds
from pagelab.errors import PagelabError, Refused, ServerFailed
from pagelab.move.comparison.rows import compare_rows
from pagelab.move.copying import new_server
from pagelab.move.handover import definitions
from pagelab.move.handover.pause import CONFIGURATION_CHANGES, SCHEMA_CHANGES, Handover
from pagelab.move.handover.pooler import NO_POOLER, choose_pooler
from pagelab.move.handover.settling import settle
from pagelab.move.handover.watchdog import watched
from pagelab.move.preflight.request import NO_WAY_BACK
from pagelab.move.replication import subscription
from pagelab.move.replication.lag import catch_up
from pagelab.move.replication.slots import create_slots
from pagelab.move.sessions import server_message, worded_errors
from pagelab.move.sides import Sides, sides_of
from pagelab.move.state import Move, SideName, opened
from pagelab.move.status import MoveStatus, status_of
from pagelab.progress import Progress, Step, report_progress, reporting_to

_ACCEPTABLE = (SCHEMA_CHANGES, CONFIGURATION_CHANGES, NO_WAY_BACK)
_READY_PHASES = ("following", "switching", "switched", "returning", "returned")
_SMALL_LAG_SECONDS = 0.25
_MOST_DIFFERENCES_SHOWN = 20


@dataclass(frozen=True)
class _Request:
    target: SideName
    max_pause_seconds: float
    wait_seconds: float
    pgbouncer: str | None
    accepted: frozenset[str]
    compares: bool


def switch_move(
    new: StrPath,
    *,
    max_pause: str | float = "5s",
    wait: str | float = "10min",
    pgbouncer: str | None = None,
    address: str | None = None,
    accept: Iterable[str] = (),
    skip_comparison: bool = False,
    progress: Progress | None = None,
) -> MoveStatus:
    """Close the source and open `new`. After an error, the source is open and the move goes on following."""
    request = _request("new", max_pause, wait, pgbouncer, accept, skip_comparison)
    with reporting_to(progress), opened(new) as move:
        if address is not None:
            move.record(address=address)
        return _hand_over(move, request)


def move_back(
    new: StrPath,
    *,
    max_pause: str | float = "5s",
    wait: str | float = "10min",
    pgbouncer: str | None = None,
    accept: Iterable[str] = (),
    skip_comparison: bool = False,
    progress: Progress | None = None,
) -> MoveStatus:
    """Close `new` and open the source again, with all that was written since the switch."""
    request = _request("source", max_pause, wait, pgbouncer, accept, skip_comparison)
    with reporting_to(progress), opened(new) as move:
        return _hand_over(move, request)


def _request(
    target: SideName,
    max_pause: str | float,
    wait: str | float,
    pgbouncer: str | None,
    accept: Iterable[str],
    skip_comparison: bool,
) -> _Request:
    if not (seconds := parse_seconds(max_pause)):
        raise Refused("--max-pause must be more than 0", hint="Give a time such as 5s.")
    accepted = accepted_kinds(accept, _ACCEPTABLE)
    return _Request(target, seconds, parse_seconds(wait), pgbouncer, accepted, not skip_comparison)


def _hand_over(move: Move, request: _Request) -> MoveStatus:
    if move.phase not in _READY_PHASES or (request.target == "source" and move.phase == "following"):
        hint = "`pagelab move status` shows what can be done next."
        raise Refused(f"that cannot be done while the move's phase is {move.phase}", hint=hint)
    hint = "`pagelab move status` shows which side takes writes. Run the command again to go on."
    if request.pgbouncer == NO_POOLER:
        move.record(pooler=None, pooler_entries={})
    with worded_errors("the switch failed", hint):
        with sides_of(move) as sides:
            settle(sides)
        if move.leader == request.target:
            return status_of(move)
        if move.leader == "new" and not move.has_way_back:
            detail = f"The switch was made with --accept {NO_WAY_BACK}, so the source has not followed."
            raise Refused("there is no way back", detail=detail, hint="Finish this move, and start another.")
        new_server.ensure_running(move)
        with sides_of(move) as sides, watched(move.new):
            try:
                compared_rows = _switch(sides, request)
            except BaseException as error:
                _settle_after(error, sides)
                raise
            settle(sides)
        return replace(status_of(move), compared_rows=compared_rows)


def _switch(sides: Sides, request: _Request) -> int | None:
    move, is_forward = sides.move, request.target == "new"
    if request.pgbouncer != NO_POOLER:
        choose_pooler(move, request.pgbouncer)
    small_seconds = min(_SMALL_LAG_SECONDS, max(request.max_pause_seconds / 4, 0.05))
    catch_up(sides, float("inf"), request.wait_seconds)
    handover = Handover(sides, request.accepted)
    handover.require_same_definitions()
    handover.require_same_tables()
    handover.require_no_prepared_transactions(request.max_pause_seconds)
    move.record(phase="switching" if is_forward else "returning", is_settled=False)
    compared_rows = _compare(sides, request, handover) if request.compares else None
    handover.carry_ahead()
    has_way_back = not is_forward or (move.has_way_back and NO_WAY_BACK not in request.accepted)
    if has_way_back:
        _prepare_reverse(sides)
    move.save_definitions(move.follower, definitions.of_side(sides.follower, sides.leader))
    handover.carry_ahead()
    catch_up(sides, small_seconds, request.wait_seconds)
    handover.carry_ahead()
    report_progress(Step("Switching"))
    handover.run("switched" if is_forward else "returned", request.max_pause_seconds, has_way_back)
    return compared_rows


def _compare(sides: Sides, request: _Request, handover: Handover) -> int:
    results = {name: compare_rows(sides, name, request.wait_seconds) for name in sides.move.databases}
    if differences := [difference for result in results.values() for difference in result.differences]:
        raise ServerFailed(
            f"{sides.follower.title} does not have the same rows as {sides.leader.title}",
            detail="\n".join(differences[:_MOST_DIFFERENCES_SHOWN]),
            hint="Something has written to it, or a change was not replicated. Do not switch to it as it is.",
        )
    for database, result in results.items():
        handover.menders[database].trust(result.equal_tables)
    return sum(result.rows for result in results.values())


def _prepare_reverse(sides: Sides) -> None:
    """Get ready for the leader to follow. It will begin at the position that is taken in the pause."""
    create_slots(sides.follower, sides.move)
    try:
        for session in sides.leader.sessions():
            subscription.create(session, sides.move, sides.move.follower)
    except psycopg.errors.ConnectionFailure as error:
        raise Refused(
            f"{sides.leader.title} cannot connect to {sides.follower.title}, as it must to follow it",
            detail=server_message(error),
            hint=f"See --address and the new server's listen_addresses. Or pass --accept {NO_WAY_BACK}.",
        ) from None


def _settle_after(error: BaseException, sides: Sides) -> None:
    """Reopen whichever side the record names, and tell the user where things stand."""
    sides.source.close()
    sides.new.close()
    move = Move.read(sides.move.new)  # An interrupt may have come between the file and the object.
    with suppress(PagelabError, psycopg.Error), sides_of(move) as fresh:
        settle(fresh)
    if isinstance(error, PagelabError):
        error.hint += (
            f" {sides.leader.title.capitalize()} takes writes, and the move goes on following."
            if move.is_settled
            else " Both servers may be closed until you run the command again."
        )
