"""Closes a server to all sessions but the move's own, superusers' included.

Every session is told to preload a library that does not exist, and so fails as it starts, with the library's
name as the message. The setting is in a catalog: it takes effect at one commit, and survives a restart and a
failover. Replication does not load such libraries, and goes on.
"""

from pagelab.move.sides import Side

_SETTING = "session_preload_libraries="
_LIBRARY = '"this server is closed by pagelab move"'
_IS_FENCED = f"starts_with(setting, '{_SETTING}{_LIBRARY}')"

# It holds the stored settings as the user made them. The library is put before the user's own.
WITHOUT_FENCE: str = f"""
    SELECT setdatabase, setrole, ARRAY(
        SELECT regexp_replace(setting, '^{_SETTING}{_LIBRARY}[, ]', '{_SETTING}')
        FROM unnest(setconfig) WITH ORDINALITY u (setting, place)
        WHERE setting <> '{_SETTING}{_LIBRARY}' ORDER BY place
    ) AS setconfig FROM pg_db_role_setting
"""
# A role's or a database's own setting would override the one for all roles, so each gets the library too.
CLOSE = f"""
    DO $$ BEGIN
        UPDATE pg_db_role_setting SET setconfig = ARRAY(
            SELECT CASE WHEN starts_with(setting, '{_SETTING}') AND NOT {_IS_FENCED}
                THEN '{_SETTING}{_LIBRARY}' || CASE trim(own) WHEN '' THEN ' ' ELSE ',' END || own
                ELSE setting END
            FROM unnest(setconfig) WITH ORDINALITY u (setting, place),
                substr(setting, {len(_SETTING) + 1}) own
            ORDER BY place
        ) WHERE setconfig::text ~ '{_SETTING}';
        IF NOT EXISTS (SELECT FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setdatabase = 0 AND setrole = 0 AND {_IS_FENCED}) THEN
            ALTER ROLE ALL SET {_SETTING}{_LIBRARY};
        END IF;
    END $$
"""
_OPEN = f"""
    UPDATE pg_db_role_setting s SET setconfig = own.setconfig FROM ({WITHOUT_FENCE}) own
    WHERE (s.setdatabase, s.setrole) = (own.setdatabase, own.setrole) AND s.setconfig <> own.setconfig;
    DELETE FROM pg_db_role_setting WHERE setdatabase = 0 AND setrole = 0 AND setconfig = '{{}}'
"""
# A session that read its settings before the fence may not be in pg_stat_activity yet, but it holds a lock.
_STARTING = "SELECT DISTINCT pid FROM pg_locks WHERE locktype = 'virtualxid'"
_STARTED = "SELECT pid, backend_type IN ('client backend', 'not initialized') FROM pg_stat_activity"


def close(side: Side) -> None:
    """Return when no session but the move's own can commit there."""
    control = side.control
    control.run(CLOSE)
    in_transactions = control.column(_STARTING)
    is_client = dict.fromkeys(in_transactions, True) | control.mapping(_STARTED)
    side.end_sessions([pid for pid in is_client if pid and is_client[pid] and pid not in side.pids])


def reopen(side: Side) -> None:
    side.control.run(_OPEN)
