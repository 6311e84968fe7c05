"""`move start`, as the list of its phases."""

import os
from typing import Unpack

from pagelab.base.accounts import StrPath, server_account
from pagelab.base.files import make_public_directory, require_makeable
from pagelab.build import ensure_install
from pagelab.convert import Blocked, bindir_for_format, convert_scratch_copy, is_free
from pagelab.debian import registered_ports
from pagelab.dispatch.launch import REACH_HINT
from pagelab.errors import Refused
from pagelab.move.copying import new_server
from pagelab.move.copying.copy import discard_copy, make_copy
from pagelab.move.copying.upgrade import upgrading_bindir
from pagelab.move.ending import end
from pagelab.move.handover import definitions
from pagelab.move.preflight.blockers import findings
from pagelab.move.preflight.plan import Plan
from pagelab.move.preflight.request import NO_WAY_BACK, MoveOptions, make_request
from pagelab.move.preflight.source import opened_source
from pagelab.move.replication import slots, subscription, triggers
from pagelab.move.replication.lag import catch_up, flushed_position
from pagelab.move.replication.publication import publish
from pagelab.move.sessions import worded_errors
from pagelab.move.sides import sides_of
from pagelab.move.state import ENDED_PHASES, STARTING_PHASES, Move, directory_of, exclusively, save_password
from pagelab.move.status import MoveStatus, status_of
from pagelab.pgdata.majors import major_version
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.server import free_port, is_port_free

_GO_ON = "Run the command again to go on, or undo it with `pagelab move abort`."


def start_move(
    conninfo: str, new: StrPath, *, progress: Progress | None = None, **options: Unpack[MoveOptions]
) -> MoveStatus:
    """Make `new` from the running cluster, and return when it follows. Raise `Blocked` if it cannot."""
    request = make_request(new, options)
    assert request.new
    require_makeable(directory_of(request.new))
    server_account().require_reach(request.new.parent, "the place of", REACH_HINT)
    with reporting_to(progress), worded_errors("the move could not start", _GO_ON), exclusively(request.new):
        try:
            move = Move.find(request.new)
            if move and move.phase not in (*STARTING_PHASES, *ENDED_PHASES, "following"):
                hint = "`pagelab move status` shows what can be done next."
                raise Refused(f'the move to "{new}" is past its start: its phase is {move.phase}', hint=hint)
            with opened_source(conninfo) as source:
                plan = Plan(request, source)
                move = _resumed(plan, move) if move and move.phase not in ENDED_PHASES else _begun(plan)
                if move.phase == "preparing":
                    _prepare_source(plan, move)
                if move.phase == "copying":
                    _copy_and_convert(plan, move)
            _follow(move, needs_statistics=plan.major != source.major)
            return status_of(move)
        finally:
            if not any(directory_of(request.new).iterdir()):
                directory_of(request.new).rmdir()


def _begun(plan: Plan) -> Move:
    request, source = plan.request, plan.source
    assert request.new
    if not is_free(request.new):
        raise Refused(
            f'"{request.new}" is not an empty directory', hint="Choose a new one; nothing was changed."
        )
    if request.port and not is_port_free(request.port):
        raise Refused(
            f"port {request.port} is in use", hint="Choose another with --port; nothing was changed."
        )
    plan.check_debian_cluster()
    blockers, warnings = findings(plan)
    if blockers:
        raise Blocked(blockers)
    install = ensure_install(plan.new_spec)  # Builds are made before the source holds any WAL for the move.
    bindir_for_format(source.format)
    if plan.major != source.major:
        upgrading_bindir(plan)
    for warning in warnings:
        report_progress(Notice(f"warning: {warning}"))
    report_progress(Notice("\n  ".join(["Until the move ends, the source gets:", *plan.changes()])))
    reserved_ports = registered_ports().values() if request.debian_cluster else ()
    move = Move(
        request.new,
        os.urandom(4).hex(),
        source.parameters,
        source.system_identifier,
        source.databases,
        source.side.control.column("SELECT oid FROM pg_authid"),
        source.own_address if request.address is None else request.address,
        plan.max_wal_bytes,
        has_way_back=NO_WAY_BACK not in request.accepted,
        bindir="" if install.build else str(install.bindir),
        port=request.port or free_port(source.number("port") + 1, reserved_ports),
        debian_name=request.debian_cluster or "",
    )
    save_password(move.directory, "source", source.password)
    move.record()
    return move


def _resumed(plan: Plan, move: Move) -> Move:
    if plan.source.system_identifier != move.system_identifier:
        hint = "Give the same source, or end that move with `pagelab move abort`."
        raise Refused(f'a move from another source to "{move.new}" is under way', hint=hint)
    if plan.request.debian_cluster not in (None, move.debian_name):
        if move.debian_cluster or move.phase not in STARTING_PHASES:
            hint = "Give the options that it was started with, or end it with `pagelab move abort`."
            raise Refused(
                f'--debian-cluster cannot be changed for the move to "{move.new}" any more', hint=hint
            )
        plan.check_debian_cluster()
        move.record(debian_name=plan.request.debian_cluster)
    save_password(move.directory, "source", plan.source.password)
    move.record(source=plan.source.parameters)
    return move


def _prepare_source(plan: Plan, move: Move) -> None:
    with sides_of(move) as sides:
        source = sides.source
        source.end_earlier_sessions()
        for session in source.sessions():
            publish(session, move, major_version(plan.major))
        if plan.changes_wal_limit or move.wal_limit_before is not None:
            slots.bound_wal(source, move)
        slots.create_slots(source, move)
        move.save_definitions("source", definitions.of_side(source, source))
    move.record(phase="copying")


def _copy_and_convert(plan: Plan, move: Move) -> None:
    """The new cluster appears at one rename, after its position is recorded. Until then, begin again."""
    work = move.work_directory
    try:
        if not (move.position and (move.new / "PG_VERSION").exists()):
            discard_copy(work)
            least_position = flushed_position(plan.source.side.control)
            copy = make_copy(plan, make_public_directory(work), least_position, move.wal_limit_before)
            move.record(position=copy.position)
            for warning in convert_scratch_copy(copy.directory, move.new, plan.conversion).warnings:
                report_progress(Notice(f"warning: {warning}"))
    except Refused:  # The cause must be mended on the source, which the move would hold off.
        end(move, "aborting")
        raise
    finally:
        discard_copy(work)
    move.record(phase="starting")


def _follow(move: Move, *, needs_statistics: bool) -> None:
    if not move.is_set_up:
        new_server.set_up(move)
        move.record(is_set_up=True)
    if move.debian_name and move.phase == "starting":
        new_server.register_with_debian(move)
    new_server.ensure_running(move)
    with sides_of(move) as sides:
        if move.phase == "starting":
            sides.new.end_earlier_sessions()
            for session in sides.new.sessions():
                triggers.silence(session)
                subscription.create(session, move, "source")
                subscription.enable(session, move.position)
            for session in sides.new.sessions() if needs_statistics else ():
                report_progress(Step(f'Analyzing database "{session.database}"'))
                session.run("ANALYZE")
            move.record(phase="following")
        catch_up(sides, small_seconds=float("inf"), patience_seconds=float("inf"))
