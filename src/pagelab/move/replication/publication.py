"""What a move puts into each database. The copy inherits it, so either side can publish.

Only tables whose rows can be identified are published: publishing another would make its UPDATEs fail. A
changed replica identity is noted in the same transaction, in the database itself.
"""

import functools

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
    CREATE TABLE {NAME}.mark (id text PRIMARY KEY, new_cluster text, token text);
    CREATE TABLE {NAME}.changed_identities (changed regclass, was "char");
    CREATE PUBLICATION {NAME} FOR TABLE {NAME}.mark;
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
                WHERE lower(object_type) <> 'large object'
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
_CHANGED = f"""
    SELECT changed::text, CASE was WHEN 'd' THEN 'DEFAULT' ELSE 'NOTHING' END
    FROM {NAME}.changed_identities JOIN pg_class ON oid = changed
"""


def publish(session: Session, move: Move, newest: Major) -> None:
    if not _has_schema(session):
        with session.transaction():
            session.run(_OBJECTS)
            session.run(f"INSERT INTO {NAME}.mark VALUES (%s, %s, '')", move.id, ascii(str(move.new))[1:-1])
            for event in _EVENTS:
                session.run(
                    f"CREATE EVENT TRIGGER {NAME}_{event} ON {event} EXECUTE FUNCTION {NAME}.hold_off_ddl()"
                )
                session.run(f"ALTER EVENT TRIGGER {NAME}_{event} ENABLE ALWAYS")
    published = set(session.column(_PUBLISHED))
    waiting = [
        one for one in row_identities(session, newest) if not one.obstacle and one.oid not in published
    ]
    for done, table in enumerate(waiting):
        report_progress(Step(f'Publishing the tables of "{session.database}"', done, len(waiting)))
        session.with_brief_locks(f"table {table.table}", functools.partial(_add_table, session, table))


def unpublish(session: Session, move: Move) -> None:
    """Remove it all. The publication goes first, since a table cannot be in it without its identity."""
    if not _has_schema(session) or other_move(session, move.id):
        return
    session.with_brief_locks("the publication", lambda: session.run(f"DROP PUBLICATION IF EXISTS {NAME}"))
    for table, identity in session.run(_CHANGED):
        statement = f"ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}"
        session.with_brief_locks(f"table {table}", functools.partial(session.run, statement))
    session.with_brief_locks(f"schema {NAME}", lambda: session.run(f"DROP SCHEMA {NAME} CASCADE"))


def other_move(session: Session, move_id: str) -> str | None:
    """Return the new cluster of a move other than this one that has prepared the database."""
    query = f"SELECT new_cluster FROM {NAME}.mark WHERE id <> %s"
    other: str | None = session.value(query, move_id) if _has_schema(session) else None
    return other


def _has_schema(session: Session) -> bool:
    return bool(session.value(f"SELECT to_regclass('{NAME}.mark')"))


def _add_table(session: Session, table: RowIdentity) -> None:
    session.run("SET LOCAL synchronous_commit = off")
    if table.change:
        as_it_was = "SELECT oid, relreplident FROM pg_class WHERE oid = %s"
        session.run(f"INSERT INTO {NAME}.changed_identities {as_it_was}", table.oid)
        session.run(f"ALTER TABLE ONLY {table.table} REPLICA IDENTITY {table.change}")
    session.run(f"ALTER PUBLICATION {NAME} ADD TABLE ONLY {table.table}")
    # A change to the schema that was under way when the event triggers came may have dropped its key since.
    if session.value(
        "SELECT relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL FROM pg_class"
        f" WHERE oid = {table.oid}"
    ):
        session.run(f"ALTER PUBLICATION {NAME} DROP TABLE ONLY {table.table}")
