"""The blockers and warnings of replication.

To add one, write a function that yields a `Finding` for each offender, list it in `_BLOCKERS` or `_WARNINGS`,
and describe its kind in docs/reference/move.md.
"""

from collections.abc import Iterator
from contextlib import closing

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.base.files import free_bytes
from pagelab.base.units import MB, exact_size, format_size
from pagelab.convert import Finding, split_accepted
from pagelab.move.preflight.plan import WAL_LIMIT, Plan
from pagelab.move.preflight.request import (
    BACKGROUND_WORKERS,
    NO_WAY_BACK,
    SYNCHRONOUS_STANDBYS,
    UNIDENTIFIED_ROWS,
)
from pagelab.move.preflight.row_identity import FULL, GENERATED, RowIdentity
from pagelab.move.replication.publication import other_move
from pagelab.move.sessions import server_message
from pagelab.move.state import NAME
from pagelab.pgdata.majors import major_version
from pagelab.server import connect

_SMALL_TABLE_BYTES = 16 * MB  # Such a table is copied in a fraction of a second.
_SENDERS_FOR_A_BACKUP = 2
_OWN_BACKENDS = ["client backend", "autovacuum worker", "parallel worker", "walsender", "not initialized"]
_UNLOGGED_WITH_ROWS = (
    "SELECT FROM pg_class WHERE relpersistence = 'u' AND relkind = 'r' AND pg_relation_size(oid) > 0"
)
_FUNCTIONS_WITHOUT_PATH = """
    SELECT DISTINCT p.oid::regprocedure::text
    FROM pg_depend JOIN pg_proc p ON refclassid = p.tableoid AND refobjid = p.oid
    JOIN pg_language l ON l.oid = prolang
    WHERE classid = ANY ('{pg_class,pg_constraint,pg_attrdef}'::regclass[]::oid[]) AND p.oid >= 16384
        AND (classid <> 'pg_attrdef'::regclass OR provolatile = 'i')
        AND lanname NOT IN ('c', 'internal') AND prosqlbody IS NULL
        AND coalesce(proconfig::text, '') !~ 'search_path='
"""
_UNVALIDATED_DOMAINS = (
    "SELECT contypid::regtype::text FROM pg_constraint WHERE contypid <> 0 AND NOT convalidated"
)
_RESTART = "and restart the source."


def findings(plan: Plan) -> tuple[list[Finding], list[Finding]]:
    """Return the blockers and the warnings."""
    found = [finding for check in _BLOCKERS for finding in check(plan)]
    blockers, accepted = split_accepted(found, plan.request.accepted)
    return blockers, [*accepted, *(finding for check in _WARNINGS for finding in check(plan))]


def _other_moves(plan: Plan) -> Iterator[Finding]:
    for session in plan.source.side.sessions():
        if other := other_move(session):
            hint = "End it with `pagelab move finish` or `pagelab move abort`."
            yield Finding("other-move", f'the source takes part in a move to "{other}"', hint=hint)
            return
    if plan.source.side.control.value("SELECT to_regrole(%s)", NAME):
        yield Finding(
            "other-move", f'the source has a role "{NAME}"', hint="Finish that move, or drop the role."
        )


def _capacity(plan: Plan) -> Iterator[Finding]:
    source, count = plan.source, len(plan.source.databases)
    [(slots, senders, origins)] = source.side.control.run(
        "SELECT (SELECT count(*) FROM pg_replication_slots),"
        " (SELECT count(*) FROM pg_stat_replication), (SELECT count(*) FROM pg_replication_origin)",
    )
    needs = [
        ("slots", "max_replication_slots", slots + count + 1),
        ("senders", "max_wal_senders", senders + max(count, _SENDERS_FOR_A_BACKUP)),
        (NO_WAY_BACK, "max_logical_replication_workers", count),
        (NO_WAY_BACK, "max_worker_processes", count + 1),
        (NO_WAY_BACK, major_version(source.major).replication_origins_setting, origins + count),
    ]
    for kind, setting, needed in needs:
        if source.number(setting) < needed:
            purpose = "The way back" if kind == NO_WAY_BACK else "The move"
            instead = f" Or pass --accept {NO_WAY_BACK}." if kind == NO_WAY_BACK else ""
            yield Finding(
                kind,
                f"{setting} is only {source.number(setting)}",
                f"{purpose} needs {needed} in all, for {count} databases.",
                f"Raise it, {_RESTART}{instead}",
            )


def _wal_level(plan: Plan) -> Iterator[Finding]:
    if (level := plan.source.settings["wal_level"]) != "logical":
        hint = f"Run ALTER SYSTEM SET wal_level = logical, {_RESTART}"
        yield Finding("wal-level", f"wal_level is {level}", "Changes can be followed only at logical.", hint)


def _replication_rights(plan: Plan) -> Iterator[Finding]:
    if plan.request.copy_from:
        return
    login = {"password": plan.source.password, "replication": "true"}
    try:
        connect(make_conninfo("", **plan.source.parameters | login), "", 10).close()
    except psycopg.OperationalError as error:
        hint = 'Give this role a line for the database "replication" in pg_hba.conf, or use --from.'
        yield Finding("rights", "the source refuses a base backup", server_message(error), hint)


def _room_for_wal(plan: Plan) -> Iterator[Finding]:
    source, limit = plan.source, exact_size(plan.max_wal_bytes)
    if (free := source.free_wal_bytes()) is not None and free < plan.max_wal_bytes:
        detail = f"The move may hold {limit}, and {format_size(free)} is free."
        yield Finding("wal-room", "the source has too little room for WAL", detail, "Lower --max-wal.")
    if plan.changes_wal_limit and source.settings.get("allow_alter_system") == "off":
        hint = f"Set {WAL_LIMIT} yourself, and leave out --max-wal."
        yield Finding("wal-room", "ALTER SYSTEM is off, so the WAL cannot be bounded", hint=hint)
    if plan.changes_wal_limit and not plan.request.max_wal_bytes and _users_slots(plan):
        yield Finding(
            "wal-room",
            "a bound on the move's WAL would also apply to the source's other slots",
            f"They have none now. A slot that falls further behind than {WAL_LIMIT} is lost.",
            "Choose a bound that suits them all, with --max-wal.",
        )


def _users_slots(plan: Plan) -> list[str]:
    query = (
        "SELECT slot_name FROM pg_replication_slots WHERE NOT temporary AND NOT starts_with(slot_name, %s)"
    )
    return plan.source.side.control.column(query, NAME)


def _lost_slots(plan: Plan) -> Iterator[Finding]:
    for name in _users_slots(plan):
        yield Finding(
            "lost-slots",
            f'replication slot "{name}" stays on the source',
            "Its consumer will not follow the new server.",
            "Set the consumer up again there after the switch, and pass --accept lost-slots.",
        )


def _synchronous_standbys(plan: Plan) -> Iterator[Finding]:
    names = plan.source.settings["synchronous_standby_names"]
    if "*" in names:
        detail = "The new server would count as such a standby, and commits would wait for it."
        yield Finding("setting", 'synchronous_standby_names has a "*"', detail, "List the standbys by name.")
    elif names:
        yield Finding(
            SYNCHRONOUS_STANDBYS,
            "the new server will have no synchronous standby",
            "Its synchronous_standby_names is cleared, since its commits would wait for ever.",
            f"Pass --accept {SYNCHRONOUS_STANDBYS}. You can give it standbys before the switch.",
        )


def _writers_behind_the_fence(plan: Plan) -> Iterator[Finding]:
    control = plan.source.side.control
    for name, database in control.run(
        "SELECT subname, datname FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE subenabled"
    ):
        yield Finding(
            "subscriptions",
            f'subscription "{name}" in database "{database}" is enabled',
            "It would go on writing to the source after the switch.",
            "Disable it for the move, and enable it on the new server afterwards.",
            database,
        )
    for kind, database in control.run(
        "SELECT DISTINCT backend_type, datname FROM pg_stat_activity WHERE datname IS NOT NULL"
        " AND backend_type <> ALL (%s) AND NOT starts_with(backend_type, 'logical replication')",
        _OWN_BACKENDS,
    ):
        yield Finding(
            BACKGROUND_WORKERS,
            f'the background worker "{kind}" runs in database "{database}"',
            "It would run on both sides, and closing a server does not stop it from writing.",
            f"Turn its jobs off for the move, and pass --accept {BACKGROUND_WORKERS}.",
            database,
        )


def _unidentified_rows(plan: Plan) -> Iterator[Finding]:
    for database, identities in plan.identities.items():
        for one in identities:
            if one.obstacle and not _is_copied_unasked(one):
                hint = f"Give it a primary key of ordinary columns, or pass --accept {UNIDENTIFIED_ROWS}."
                yield _copied_at_switch(database, one, hint)


def _unlogged_rows_in_templates(plan: Plan) -> Iterator[Finding]:
    side = plan.source.side
    for database in side.control.column(
        "SELECT datname FROM pg_database WHERE datistemplate AND datallowconn"
    ):
        with closing(side.another_session(database)) as session:
            if session.run(_UNLOGGED_WITH_ROWS):
                yield Finding(
                    "database",
                    f'template database "{database}" has unlogged rows',
                    "A base backup lacks them, and a template is not followed.",
                    "Make it an ordinary database for the move, with ALTER DATABASE ... IS_TEMPLATE false.",
                    database,
                )


def _places(plan: Plan) -> Iterator[Finding]:
    if (new := plan.request.new) is None:
        return
    for name, directory in plan.source.tablespaces.items():
        if name not in plan.conversion["tablespaces"]:
            hint = f"Pass --tablespace {directory}=NEW_DIRECTORY."
            yield Finding("tablespace", f'tablespace "{name}" needs a new place', hint=hint)
    needed = plan.source.data_bytes * (1 if plan.source.tablespaces else 2)
    if needed > (free := free_bytes(new.parent)):
        detail = f"The copy and the new cluster need {format_size(needed)}, and {format_size(free)} is free."
        reason = f'there is too little disk space for "{new}"'
        yield Finding("disk-space", reason, detail, "Free some, or choose another disk.")


def _slow_tables(plan: Plan) -> Iterator[Finding]:
    for database, identities in plan.identities.items():
        for one in identities:
            if _is_copied_unasked(one):
                yield _copied_at_switch(database, one)
            elif one.change == FULL and one.size_bytes > _SMALL_TABLE_BYTES:
                reason = f'table {one.table} in database "{database}" has no key'
                detail = "Each row that is updated or deleted there can cost the new server a scan of it."
                yield Finding("keyless", reason, detail, database=database, relation=one.table)


def _may_stop_applying(plan: Plan) -> Iterator[Finding]:
    for session in plan.source.side.sessions():
        where = f'in database "{session.database}"'
        for function in session.column(_FUNCTIONS_WITHOUT_PATH):
            yield Finding(
                "search-path",
                f"function {function} {where} will run with an empty search_path",
                "An index, a constraint or a column calls it. If it leaves out a schema, applying stops.",
                f"In that case, run ALTER FUNCTION {function} SET search_path = ... before the move.",
                session.database,
            )
        for domain in session.column(_UNVALIDATED_DOMAINS):
            yield Finding(
                "not-valid",
                f"domain {domain} {where} has a constraint that is NOT VALID",
                "If a row that breaks it is updated, applying stops.",
                "Validate the constraint before the move, or drop it.",
                session.database,
            )


def _templates(plan: Plan) -> Iterator[Finding]:
    query = "SELECT datname FROM pg_database WHERE datistemplate AND datallowconn AND oid >= 16384"
    for database in plan.source.side.control.column(query):
        detail = "It is copied once. If it changes before the switch, the switch refuses."
        yield Finding("database", f'template database "{database}" is not followed', detail, "", database)


def _unseen_disk(plan: Plan) -> Iterator[Finding]:
    if plan.source.free_wal_bytes() is None:
        hint = f"Make sure that it has room for {exact_size(plan.max_wal_bytes)} more, or lower --max-wal."
        yield Finding("wal-room", "the disk of the source's WAL cannot be seen from here", hint=hint)


def _is_copied_unasked(identity: RowIdentity) -> bool:
    return identity.obstacle == GENERATED and identity.size_bytes <= _SMALL_TABLE_BYTES


def _copied_at_switch(database: str, identity: RowIdentity, hint: str = "") -> Finding:
    reason = f'the rows of table {identity.table} in database "{database}" cannot be identified'
    detail = f"{identity.obstacle} It can only be copied at the switch, as an unlogged table is."
    return Finding(UNIDENTIFIED_ROWS, reason, detail, hint, database, relation=identity.table)


_BLOCKERS = (
    _other_moves,
    _capacity,
    _wal_level,
    _replication_rights,
    _room_for_wal,
    _lost_slots,
    _synchronous_standbys,
    _writers_behind_the_fence,
    _unidentified_rows,
    _unlogged_rows_in_templates,
    _places,
)
_WARNINGS = (_slow_tables, _may_stop_applying, _templates, _unseen_disk)
