"""Silences the follower's triggers that would fire on replicated rows, whose effects are replicated too."""

from typing import NamedTuple

from pagelab.move.sessions import Session

_FIRING = """
    SELECT tgrelid::regclass::text, quote_ident(tgname), tgenabled
    FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
    WHERE relkind = 'r' AND relpersistence <> 't' AND tgenabled <> 'O'
"""
_COMMANDS = {"A": "ENABLE ALWAYS", "R": "ENABLE REPLICA", "O": "ENABLE", "D": "DISABLE"}
_SILENT = {"A": "O", "R": "D"}


class Trigger(NamedTuple):
    table: str
    name: str
    mode: str  # As in pg_trigger.tgenabled.


def unusual_triggers(leader: Session) -> list[Trigger]:
    """Return those that are not simply enabled. The leader's are always as the user set them."""
    return [Trigger(*row) for row in leader.run(_FIRING)]


def silence(follower: Session) -> None:
    for trigger in unusual_triggers(follower):
        if trigger.mode in _SILENT:
            _set_mode(follower, trigger._replace(mode=_SILENT[trigger.mode]))


def restore(follower: Session, of_leader: list[Trigger]) -> None:
    query = "SELECT FROM pg_trigger WHERE tgrelid = to_regclass(%s) AND quote_ident(tgname) = %s"
    for trigger in of_leader:
        if trigger.mode in _SILENT and follower.run(query, trigger.table, trigger.name):
            _set_mode(follower, trigger)


def _set_mode(session: Session, trigger: Trigger) -> None:
    session.run(f"ALTER TABLE ONLY {trigger.table} {_COMMANDS[trigger.mode]} TRIGGER {trigger.name}")
