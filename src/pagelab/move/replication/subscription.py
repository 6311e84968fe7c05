"""The follower's subscription in one database."""

from psycopg.conninfo import make_conninfo

from pagelab.move.copying.new_server import own_password
from pagelab.move.sessions import LINK_PARAMETERS, Session
from pagelab.move.sides import source_parameters, wait_for
from pagelab.move.state import NAME, Move, SideName
from pagelab.server import literal

OWN_SUBSCRIPTION = (
    f"(SELECT oid FROM pg_subscription WHERE subname = '{NAME}'"
    " AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database()))"
)
_ORIGIN = f"'pg_' || {OWN_SUBSCRIPTION}"


def create(session: Session, move: Move, publisher: SideName) -> None:
    """Create it disabled. The server connects to the publisher, to learn its tables."""
    if exists(session):
        return
    parameters = source_parameters(move)
    if publisher == "new":  # The source may be on another host, where no file of ours can hold a password.
        host = move.address or move.socket_directory or "localhost"
        parameters = {"host": host, "port": str(move.port), "user": NAME, "password": own_password(move)}
    conninfo = make_conninfo("", **LINK_PARAMETERS | parameters | {"dbname": session.database})
    statement = (
        f"CREATE SUBSCRIPTION {NAME} CONNECTION {literal(conninfo)} PUBLICATION {NAME} WITH ("
        f"slot_name = {move.slot_name(session.database)}, create_slot = false, copy_data = false,"
        " enabled = false, streaming = false)"
    )

    def run_secretly() -> None:
        with session.keeping_secrets():
            session.run(statement)

    session.with_brief_locks("a table", run_secretly)


def exists(session: Session) -> bool:
    return bool(session.value(f"SELECT {OWN_SUBSCRIPTION}"))


def enable(session: Session, position: str) -> None:
    """Go on from where it stopped, or from `position` if that is later."""
    if session.value(f"SELECT subenabled FROM pg_subscription WHERE oid = {OWN_SUBSCRIPTION}"):
        return
    wait_until_stopped(session)
    with session.transaction():  # The commit makes the new position durable.
        if session.value("SELECT %s::pg_lsn < %s", applied_position(session), position):
            session.run(f"SELECT pg_replication_origin_advance({_ORIGIN}, %s)", position)
        session.run(f"ALTER SUBSCRIPTION {NAME} ENABLE")


def disable(session: Session) -> None:
    session.run(f"ALTER SUBSCRIPTION {NAME} DISABLE")


def wait_until_stopped(session: Session) -> None:
    wait_for(lambda: not worker_pid(session), f'replication in database "{session.database}" does not stop')


def worker_pid(session: Session) -> int | None:
    pid: int | None = session.value(
        f"SELECT max(pid) FROM pg_stat_subscription WHERE subid = {OWN_SUBSCRIPTION}"
    )
    return pid


def applied_position(session: Session) -> str:
    """Return the leader's LSN at the end of the last commit that was applied."""
    return str(
        session.value(f"SELECT coalesce(pg_replication_origin_progress({_ORIGIN}, false), '0/0')::text")
    )


def drop(session: Session) -> None:
    """Drop it without asking the publisher, which may be gone."""
    if exists(session):
        disable(session)
        session.run(f"ALTER SUBSCRIPTION {NAME} SET (slot_name = NONE)")
        session.run(f"DROP SUBSCRIPTION {NAME}")
