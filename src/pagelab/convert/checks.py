"""What blocks a conversion, or is lost in it, as far as the old cluster's catalogs and directories tell."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pagelab.convert.request import LOST_SLOTS, TID_COLUMNS
from pagelab.convert.results import Finding, finding_on
from pagelab.convert.schema import OldCluster, Schema
from pagelab.storage.names import decode_name
from pagelab.storage.reading import list_directory
from pagelab.storage.relation import FIRST_USER_OID

_TID, _TID_ARRAY = 27, 1010


def cluster_findings(old: OldCluster, accepted: Collection[str]) -> tuple[list[Finding], list[Finding]]:
    """Blockers and warnings."""
    found = [finding for check in _CHECKS for finding in check(old)]
    harmless = {*accepted, "subscriptions"}
    warnings = [
        replace(one, hint="") if one.kind in accepted else one for one in found if one.kind in harmless
    ]
    return [one for one in found if one.kind not in harmless], warnings


def left_behind(old: OldCluster) -> tuple[str, ...]:
    path = old.directory.path
    losses = {
        "Standbys and base backups: the new cluster has its own identity, so take them again.": True,
        "Commit timestamps.": bool(list_directory(path / "pg_commit_ts")),
        "Cumulative statistics (pg_stat_*). The planner's statistics are kept.": True,
        "Row addresses and transaction ids: every ctid changes, and every xmin is frozen.": True,
        f"The separate WAL directory, {(path / 'pg_wal').resolve()}: pg_wal is inside.": (
            path / "pg_wal"
        ).is_symlink(),
    }
    return tuple(loss for loss, applies in losses.items() if applies)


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
    for name in list_directory(old.directory.path / "pg_replslot"):
        if not name.endswith(".tmp"):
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


def _subscriptions(old: OldCluster) -> Iterator[Finding]:
    if count := sum(
        is_enabled for [is_enabled] in old.schemas[0].rows.select("pg_subscription", "subenabled")
    ):
        yield Finding(
            "subscriptions",
            f"enabled subscriptions ({count}) resume when the new cluster starts",
            "Their slots on the publisher then move on, past what the old cluster has.",
            "Let only one of the two clusters run them.",
        )


_CHECKS = (
    _prepared_transactions,
    _replication_slots,
    _invalid_databases,
    _foreign_access_methods,
    _tid_columns,
    _subscriptions,
)
