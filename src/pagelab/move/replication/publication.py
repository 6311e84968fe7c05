"""What a move puts into each database. The copy inherits it, so either side can publish.

Only tables whose rows can be identified are published: publishing another would make its UPDATEs fail. The
move makes no table of its own, since that would enter a user's publication of all tables and stop its
subscribers.
"""

import functools

from pagelab.errors import Refused
from pagelab.move.preflight.row_identity import RowIdentity, row_identities
from pagelab.move.sessions import ALLOW_DDL, Session
from pagelab.move.state import NAME, Move
from pagelab.pgdata.majors import Major
from pagelab.progress import Step, report_progress
from pagelab.server import literal

TEMPORARY = r"\mpg_(toast_)?temp(_\d+)?\M"  # It matches the identity of a temporary object.

# A CONCURRENTLY command has committed its work by the time it ends, so it is stopped at its start.
_OBJECTS = f"""
    CREATE SCHEMA {NAME};
    CREATE PUBLICATION {NAME};
    CREATE FUNCTION {NAME}.hold_off_ddl() RETURNS event_trigger LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp AS $$
    DECLARE is_held boolean;
    BEGIN
        IF lower(current_setting('{ALLOW_DDL}', true)) IN ('on', 'true', '1')
            OR tg_tag IN ('REFRESH MATERIALIZED VIEW', 'REINDEX') THEN
            RETURN;
        ELSIF tg_event = 'ddl_command_start' THEN
            is_held := tg_tag IN ('CREATE INDEX', 'DROP INDEX')
                    AND current_query() ~* E'index\\\\s+concurrently'
                OR tg_tag = 'ALTER TABLE' AND current_query() ~* 'detach.*concurrently';
        ELSIF tg_event = 'sql_drop' THEN
            is_held := EXISTS (SELECT FROM pg_event_trigger_dropped_objects()
                WHERE original AND NOT is_temporary AND object_identity !~ {literal(TEMPORARY)});
        ELSE
            is_held := EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                WHERE (lower(object_type) <> 'large object' OR tg_tag = 'COMMENT')
                    AND coalesce(object_identity, '') !~ {literal(TEMPORARY)});
        END IF;
        IF is_held THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = tg_tag || ' is held off while pagelab moves this cluster',
                DETAIL = 'The other server would not get the change.',
                HINT = 'Run it after "pagelab move finish" or "pagelab move abort".';
        END IF;
    END $$;
"""
_EVENTS = ("ddl_command_start", "ddl_command_end", "sql_drop")
_PUBLISHED = (
    f"SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid AND pubname = '{NAME}'"
)
_IDENTITIES = {"d": "DEFAULT", "n": "NOTHING", "i": "NOTHING"}  # An "i" without its index means nothing.


def publish(session: Session, move: Move, newest: Major) -> None:
    if other := other_move(session, move.id):
        raise Refused(f'the source takes part in a move to "{other}"', hint="Abort one of the two moves.")
    if not _has_schema(session):
        with session.transaction():
            session.run(_OBJECTS)
            session.run(f"COMMENT ON SCHEMA {NAME} IS {literal(f'{move.id} {str(move.new)!a}')}")
            for event in _EVENTS:
                trigger = f"EVENT TRIGGER {NAME}_{event}"
                session.run(f"CREATE {trigger} ON {event} EXECUTE FUNCTION {NAME}.hold_off_ddl()")
                session.run(f"ALTER {trigger} ENABLE ALWAYS")
    published = set(session.column(_PUBLISHED))
    waiting = [
        one for one in row_identities(session, newest) if not one.obstacle and one.oid not in published
    ]
    changed = {str(one.oid): _IDENTITIES[one.identity] for one in waiting if one.change}
    before = move.identities_before
    move.record(identities_before=before | {session.database: changed | before.get(session.database, {})})
    for done, table in enumerate(waiting):
        report_progress(Step(f'Publishing the tables of "{session.database}"', done, len(waiting)))
        session.with_brief_locks(f"table {table.table}", functools.partial(_add_table, session, table))


def unpublish(session: Session, move: Move) -> None:
    """Remove it all. The publication goes first, since a table cannot be in it without its identity."""
    if not _has_schema(session) or other_move(session, move.id):
        return
    session.with_brief_locks("the publication", lambda: session.run(f"DROP PUBLICATION IF EXISTS {NAME}"))
    for oid, identity in move.identities_before.get(session.database, {}).items():
        if table := session.value(f"SELECT oid::regclass::text FROM pg_class WHERE oid = {oid}"):
            statement = f"ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}"
            session.with_brief_locks(f"table {table}", functools.partial(session.run, statement))
    session.with_brief_locks(f"schema {NAME}", lambda: session.run(f"DROP SCHEMA {NAME} CASCADE"))


def other_move(session: Session, move_id: str = "") -> str | None:
    """Return the new cluster of a move other than this one that has prepared the database."""
    if not _has_schema(session):
        return None
    comment = session.value(f"SELECT obj_description('{NAME}'::regnamespace, 'pg_namespace')") or "? unknown"
    found_id, _, new = comment.partition(" ")
    return None if found_id == move_id else new.strip("'")


def _has_schema(session: Session) -> bool:
    return bool(session.value(f"SELECT to_regnamespace('{NAME}')"))


def _add_table(session: Session, table: RowIdentity) -> None:
    session.run("SET LOCAL synchronous_commit = off")
    if table.change:
        session.run(f"ALTER TABLE ONLY {table.table} REPLICA IDENTITY {table.change}")
    session.run(f"ALTER PUBLICATION {NAME} ADD TABLE ONLY {table.table}")
    # A change to the schema that was under way when the event triggers came may have dropped its key since.
    if session.value(
        "SELECT relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL FROM pg_class"
        f" WHERE oid = {table.oid}"
    ):
        session.run(f"ALTER PUBLICATION {NAME} DROP TABLE ONLY {table.table}")
