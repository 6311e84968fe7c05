"""What blocks a conversion, or is lost in it, as far as the old cluster's catalogs and directories tell."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pagelab.convert.new_cluster.other_files import LOGS
from pagelab.convert.old_cluster.schema import OldCluster, Schema
from pagelab.convert.request import LOST_SLOTS, TID_COLUMNS
from pagelab.convert.results import Finding, finding_on
from pagelab.server import identifier
from pagelab.storage import FIRST_USER_OID, decode_name, list_directory

_TID, _TID_ARRAY = 27, 1010


def cluster_findings(old: OldCluster, original: Path) -> list[Finding]:
    """`original` is the user's directory, of which `old` may be a recovered copy."""
    return [*(finding for check in _CHECKS for finding in check(old)), *_replication_slots(original)]


def sort_out(found: Iterable[Finding], accepted: Collection[str]) -> tuple[list[Finding], list[Finding]]:
    """Split findings into blockers, and warnings about what the user has accepted."""
    listed = list(found)
    warnings = [replace(one, hint="") for one in listed if one.kind in accepted]
    return [one for one in listed if one.kind not in accepted], warnings


def left_behind(original: Path) -> tuple[str, ...]:
    logs = [name for name in LOGS if (original / name).exists()]
    return (
        "Standbys and base backups: the new cluster has its own identity, so take them again.",
        "Cumulative statistics (pg_stat_*). The planner's statistics are kept.",
        "Row addresses: every ctid changes. Every row is frozen, and keeps its xmin.",
        *([f"The old server's logs: {', '.join(logs)}."] if logs else []),
    )


def disabled_subscriptions(old: OldCluster) -> Iterator[Finding]:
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


def _replication_slots(original: Path) -> Iterator[Finding]:
    for name in list_directory(original / "pg_replslot"):
        if not name.endswith(".tmp") and (original / "pg_replslot" / name / "state").exists():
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
    for family in old.families:
        if not family.table.is_heap:
            yield finding_on(
                family.table,
                "access-method",
                f'uses the access method "{family.table.access_method}"',
                "Only its extension knows its pages.",
                "Run ALTER TABLE ... SET ACCESS METHOD heap, and change it back afterwards.",
            )


def _tid_columns(old: OldCluster) -> Iterator[Finding]:
    for schema in old.schemas:
        types = _types_holding_tids(schema)
        for family in schema.families:
            held = [one.name for one in family.columns if one.type_oid in types and not one.is_dropped]
            if held and not family.table.is_system:
                names = ", ".join(f'"{decode_name(name, schema.database.encoding)}"' for name in held)
                yield finding_on(
                    family.table,
                    TID_COLUMNS,
                    f"stores tid values, in {names}",
                    "Every row gets a new address, so these will name other rows.",
                    f"Drop the columns, or pass --accept {TID_COLUMNS}.",
                )


def _types_holding_tids(schema: Schema) -> set[int]:
    """Through any depth of arrays, domains, composites and ranges."""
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
    _invalid_databases,
    _foreign_access_methods,
    _tid_columns,
)
