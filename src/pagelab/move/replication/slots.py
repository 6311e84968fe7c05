"""The leader's replication slots, one for each database, and the bound on the WAL that they hold."""

from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for_futures
from contextlib import suppress

import psycopg

from pagelab.base.units import exact_size
from pagelab.move.sessions import Session
from pagelab.move.sides import Side, wait_for
from pagelab.move.state import Move
from pagelab.progress import Notice, Step, report_progress
from pagelab.server import literal

_LIMIT = "max_slot_wal_keep_size"
_NOTICE_SECONDS = 5
_OLDEST_WRITER = """
    SELECT what FROM (
        SELECT 'the transaction of process ' || pid, backend_xid FROM pg_stat_activity
        UNION ALL SELECT 'the prepared transaction ' || quote_literal(gid), transaction FROM pg_prepared_xacts
    ) writers (what, xid) WHERE xid IS NOT NULL ORDER BY age(xid) DESC LIMIT 1
"""


def create_slots(side: Side, move: Move) -> None:
    """The server waits for the transactions that are writing. They, and all others, do not wait for it."""
    for session in side.sessions():
        name = move.slot_name(session.database)
        if session.run("SELECT FROM pg_replication_slots WHERE slot_name = %s", name):
            continue
        report_progress(Step("Creating replication slots"))
        with ThreadPoolExecutor(1) as pool:
            created = pool.submit(_create_slot, session, name)
            try:
                if wait_for_futures([created], _NOTICE_SECONDS).not_done:
                    onlooker = side.another_session(session.database)
                    report_progress(Notice(f"Waiting for the end of {onlooker.value(_OLDEST_WRITER)}."))
                    onlooker.close()
                created.result()
            except KeyboardInterrupt:
                session.cut()
                raise


def drop_slots(side: Side, move: Move) -> None:
    names = [move.slot_name(database) for database in move.databases]
    own = "FROM pg_replication_slots WHERE slot_name = ANY (%s)"

    def are_dropped() -> bool:
        side.control.run(f"SELECT pg_terminate_backend(active_pid) {own}", names)
        with suppress(psycopg.errors.ObjectInUse):
            side.control.run(f"SELECT pg_drop_replication_slot(slot_name) {own}", names)
            return True
        return False

    wait_for(are_dropped, f"the replication slots on {side.title} stay in use")


def bound_wal(source: Side, move: Move) -> None:
    if move.wal_limit_before is None:
        query = "SELECT setting FROM pg_file_settings WHERE name = %s AND sourcefile LIKE '%%.auto.conf'"
        move.record(wal_limit_before=source.control.value(query, _LIMIT) or "")
    _set_limit(source.control, exact_size(move.max_wal_bytes))


def restore_wal_bound(source: Side, move: Move) -> None:
    if move.wal_limit_before is not None:
        _set_limit(source.control, move.wal_limit_before)


def _create_slot(session: Session, name: str) -> None:
    with session.transaction():
        session.run("SET LOCAL lock_timeout = 0")
        session.run("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", name)


def _set_limit(session: Session, value: str) -> None:
    session.run(f"ALTER SYSTEM SET {_LIMIT} = {literal(value) if value else 'DEFAULT'}")
    session.run("SELECT pg_reload_conf()")
