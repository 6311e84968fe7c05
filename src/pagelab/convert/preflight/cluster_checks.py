"""Checks that need only the old cluster's catalogs and directories.

To add a blocker, write a function that yields a `Finding` for each offender, list it in `_CHECKS`, and
describe its kind in docs/reference/convert.md. If users may go on despite it, add the kind to
`request.ACCEPTABLE`.
"""

import shlex
from collections.abc import Iterator

from pagelab.convert.old_cluster.relations import DatabaseSchema, OldCluster
from pagelab.convert.request import LOST_SLOTS, TID_COLUMNS
from pagelab.convert.results import Finding, finding_on
from pagelab.server import identifier
from pagelab.storage import FIRST_USER_OID, decode_name, list_directory

_TID, _TID_ARRAY = 27, 1010


def cluster_findings(old: OldCluster) -> list[Finding]:
    return [finding for check in _CHECKS for finding in check(old)]


def disabled_subscriptions(old: OldCluster) -> Iterator[Finding]:
    """Yield a warning for each enabled subscription. It blocks nothing, and so is not in `_CHECKS`."""
    names = {database.oid: database.name for database in old.databases}
    rows = old.schemas[0].rows.select("pg_subscription", "subdbid", "subname", "subenabled")
    for database_oid, raw_name, is_enabled in rows:
        if is_enabled:
            database, name = names[database_oid], decode_name(raw_name)
            quoted_database = database.replace("\\", "\\\\").replace("'", "\\'")
            target = database if database.isidentifier() else f"dbname='{quoted_database}'"
            command = shlex.join(
                ["psql", "-d", target, "-c", f"ALTER SUBSCRIPTION {identifier(name)} ENABLE"]
            )
            yield Finding(
                "subscriptions",
                f'subscription "{name}" in database "{database}" is left disabled',
                "Once it runs, its slot on the publisher moves on. The old cluster can then no longer get "
                "the rows that the new one has received, so a rollback would lose them. Until it runs, the "
                "publisher keeps WAL for it.",
                f"When you are sure that you will not roll back: {command}",
                database,
            )


def _prepared_transactions(old: OldCluster) -> Iterator[Finding]:
    names = {database.oid: database.name for database in old.databases}
    for one in old.directory.prepared:
        database = names.get(one.database_oid)
        yield Finding(
            "prepared-transaction",
            f'prepared transaction {one.xid} in database "{database}" is still open',
            "Its rows can be neither frozen nor dropped.",
            "Find it in pg_prepared_xacts, and run COMMIT PREPARED or ROLLBACK PREPARED.",
            database,
        )


def _replication_slots(old: OldCluster) -> Iterator[Finding]:
    for name in list_directory(slots := old.original / "pg_replslot"):
        if not name.endswith(".tmp") and (slots / name / "state").exists():
            yield Finding(
                LOST_SLOTS,
                f'replication slot "{name}" cannot be carried over',
                "The new cluster has none of the WAL that it holds.",
                f"Let its consumer catch up, then drop it; or pass --accept {LOST_SLOTS}.",
            )


def _invalid_databases(old: OldCluster) -> Iterator[Finding]:
    for database in old.databases:
        if not database.is_valid:
            hint = "Finish the job with DROP DATABASE."
            yield Finding(
                "invalid-database", f'database "{database.name}" is half dropped', "", hint, database.name
            )


def _foreign_access_methods(old: OldCluster) -> Iterator[Finding]:
    for group in old.groups:
        if not group.table.is_heap:
            yield finding_on(
                group.table,
                "access-method",
                f'uses the access method "{group.table.access_method}"',
                "Only its extension knows its pages.",
                "Run ALTER TABLE ... SET ACCESS METHOD heap, and change it back afterwards.",
            )


def _tid_columns(old: OldCluster) -> Iterator[Finding]:
    for schema in old.schemas:
        types = _types_holding_tids(schema)
        for group in schema.groups:
            held = [one.name for one in group.columns if one.type_oid in types and not one.is_dropped]
            if held and not group.table.is_system:
                names = ", ".join(f'"{decode_name(name, schema.database.encoding)}"' for name in held)
                yield finding_on(
                    group.table,
                    TID_COLUMNS,
                    f"stores tid values, in {names}",
                    "Every row gets a new address, so these will name other rows.",
                    f"Drop the columns, or pass --accept {TID_COLUMNS}.",
                )


def _types_holding_tids(schema: DatabaseSchema) -> set[int]:
    """Find the types that contain a tid, through any depth of arrays, domains, composites and ranges."""
    rows = schema.rows
    parts = {
        oid: {element, base, *(column.type_oid for column in rows.columns.get(table, ()))}
        for oid, table, element, base in rows.select(
            "pg_type", "oid", "typrelid", "typelem", "typbasetype", least_oid=FIRST_USER_OID
        )
    }
    for *ranges, subtype in rows.select(
        "pg_range", "rngtypid", "rngmultitypid", "rngsubtype", least_oid=FIRST_USER_OID
    ):
        parts |= {oid: {subtype} for oid in ranges}
    holding: set[int] = set()
    added = {_TID, _TID_ARRAY}
    while added:
        holding |= added
        added = {oid for oid, inner in parts.items() if oid not in holding and not added.isdisjoint(inner)}
    return holding


_CHECKS = (
    _prepared_transactions,
    _replication_slots,
    _invalid_databases,
    _foreign_access_methods,
    _tid_columns,
)
