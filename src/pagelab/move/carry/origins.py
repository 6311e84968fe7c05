"""Carries the replication origins in which applications note how far they have applied changes."""

from pagelab.move.sessions import Session

# The origins of subscriptions have names that begin with pg_.
_ORIGINS = """
    SELECT roname, pg_replication_origin_progress(roname, false)::text FROM pg_replication_origin
    WHERE roname !~ '^pg_'
"""


def carry_origins(leader: Session, follower: Session) -> None:
    wanted, present = leader.mapping(_ORIGINS), follower.mapping(_ORIGINS)
    for name in present.keys() - wanted.keys():
        follower.run("SELECT pg_replication_origin_drop(%s)", name)
    for name, position in wanted.items():
        if name not in present:
            follower.run("SELECT pg_replication_origin_create(%s)", name)
        if position != present.get(name):
            follower.run("SELECT pg_replication_origin_advance(%s, %s)", name, position or "0/0")
