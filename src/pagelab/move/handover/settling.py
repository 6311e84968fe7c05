"""Brings the servers and the pooler to what the record says, from wherever a switch got to.

The record names a new leader only after the old one is closed and drained. So opening the recorded leader is
always safe, and one procedure both completes a switch and takes one back.
"""

from contextlib import closing

from pagelab.move.copying import new_server
from pagelab.move.handover import fence
from pagelab.move.handover.pooler import Pooler, PoolerUnreachable
from pagelab.move.replication import subscription, triggers
from pagelab.move.replication.slots import drop_slots
from pagelab.move.sides import Sides

_PHASES_AFTER = {"switching": "following", "returning": "switched"}


def settle(sides: Sides) -> None:
    move = sides.move
    if move.is_settled:
        return
    try:
        open_leader(sides)
    except PoolerUnreachable:
        _follow_leader(sides)
        raise
    _follow_leader(sides)
    move.record(is_settled=True, phase=_PHASES_AFTER.get(move.phase, move.phase))


def _follow_leader(sides: Sides) -> None:
    move, leader, follower = sides.move, sides.leader, sides.follower
    for session in leader.sessions():
        subscription.drop(session)
    if follower is sides.new:
        new_server.ensure_running(move)
    follower.end_earlier_sessions()
    drop_slots(follower, move)
    for session in follower.sessions():
        triggers.silence(session)
        if subscription.exists(session):
            subscription.enable(session, move.position)


def open_leader(sides: Sides) -> None:
    """Do the part that applications are waiting for. It needs nothing of the follower."""
    move = sides.move
    if move.leader == "new":
        new_server.ensure_running(move)
    sides.leader.end_earlier_sessions()
    fence.reopen(sides.leader)
    if move.leader == "new":
        new_server.forget_settings(move, new_server.NO_ARCHIVING)
        sides.new.control.run("SELECT pg_reload_conf()")
    if move.pooler:
        with closing(Pooler(move)) as pooler:
            pooler.lead_to_leader()
