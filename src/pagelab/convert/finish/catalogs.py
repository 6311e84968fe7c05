"""The changes to definitions and stored settings that another block size calls for."""

import os
from collections.abc import Iterator

from pagelab.convert.config.block_units import BlockUnits
from pagelab.convert.finish.sessions import sql_name, transaction
from pagelab.convert.old_cluster.relations import DatabaseSchema
from pagelab.convert.plan import Plan
from pagelab.convert.preflight.declared_widths import may_need_toast_table
from pagelab.server import Session, literal
from pagelab.storage import FIRST_USER_OID, Relation, varlena

# Resetting this option changes nothing, since only views have it, but takes a lock strong enough to add a
# TOAST table. SET STORAGE would too, but it also changes the columns of indexes, which breaks some GiST
# operator classes.
_ADDS_TOAST_TABLE = "security_barrier"
_RANGE, _DEFAULT_RANGE_PAGES, _MOST_RANGE_PAGES = "pages_per_range", 128, 131_072
# A Bloom filter grows with the rows of its range and must fit one page, so its range stays as many pages.
_HAS_BLOOM_FILTER = (
    "EXISTS (SELECT FROM pg_index JOIN pg_opclass o ON o.oid = ANY (indclass) JOIN pg_amproc"
    " ON amprocfamily = opcfamily WHERE indexrelid = c.oid AND amproc = 'brin_bloom_opcinfo'::regproc)"
)


def tables_to_alter(plan: Plan, schema: DatabaseSchema) -> Iterator[tuple[Relation, list[str]]]:
    """Yield each table that must be altered, with the options to reset."""
    geometry = plan.pages.geometry
    for group in schema.groups if geometry.block_size < plan.old.directory.geometry.block_size else ():
        options = [_ADDS_TOAST_TABLE] if may_need_toast_table(group, geometry) else []
        if group.table.number_option("toast_tuple_target", 0) > geometry.max_row_bytes:
            options.append("toast_tuple_target")
        if options:
            yield group.table, options


def alter_table(server: Session, table: Relation, options: list[str]) -> None:
    """Reset a table's options. The server refuses during a pending detach, so hide that flag meanwhile."""
    with transaction(server, keeps=True):
        partition = f"WHERE inhrelid = {table.oid}"
        was_pending = server.run(
            f"UPDATE pg_inherits SET inhdetachpending = false {partition} AND inhdetachpending RETURNING 1"
        )
        server.run(f"ALTER TABLE ONLY {sql_name(server, table)} RESET ({', '.join(options)})")
        if was_pending:
            server.run(f"UPDATE pg_inherits SET inhdetachpending = true {partition}")


def scale_brin_ranges(server: Session, plan: Plan, schema: DatabaseSchema) -> None:
    """Keep the bytes in each BRIN range. The default is left unwritten, so that the way back restores it."""
    old_size, new_size = plan.old.directory.geometry.block_size, plan.pages.geometry.block_size
    for index in schema.indexes.values() if old_size != new_size else ():
        relation = index.relation
        if relation.access_method != "brin":
            continue
        pages = relation.number_option(_RANGE, _DEFAULT_RANGE_PAGES) * old_size // new_size
        pages = min(max(pages, 1), _MOST_RANGE_PAGES)
        options = dict(relation.options)
        options = options | {_RANGE: str(pages)} if _RANGE in options else {_RANGE: str(pages)} | options
        if pages == _DEFAULT_RANGE_PAGES:
            del options[_RANGE]
        listed = ", ".join(literal(f"{name}={value}") for name, value in options.items())
        # ALTER INDEX would refuse a partitioned index.
        server.run(
            f"UPDATE pg_class c SET reloptions = nullif(ARRAY[{listed}]::text[], '{{}}')"
            f" WHERE oid = {relation.oid} AND NOT {_HAS_BLOOM_FILTER}"
        )


def adjust_function_settings(server: Session, schema: DatabaseSchema, units: BlockUnits) -> None:
    for oid, stored in schema.rows.select("pg_proc", "oid", "proconfig", least_oid=FIRST_USER_OID):
        for position, setting in _translated(stored, units):
            server.run(f"UPDATE pg_proc SET proconfig[{position}] = {setting} WHERE oid = {oid}")


def adjust_shared_catalogs(server: Session, schema: DatabaseSchema, units: BlockUnits) -> None:
    for database, role, stored in schema.rows.select(
        "pg_db_role_setting", "setdatabase", "setrole", "setconfig"
    ):
        for position, setting in _translated(stored, units):
            server.run(
                f"UPDATE pg_db_role_setting SET setconfig[{position}] = {setting}"
                f" WHERE setdatabase = {database} AND setrole = {role}"
            )
    # A running subscription would move its slot on the publisher past what the old cluster has received.
    server.run("UPDATE pg_subscription SET subenabled = false WHERE subenabled")


def _translated(stored: bytes | None, units: BlockUnits) -> Iterator[tuple[int, str]]:
    """Yield the position and the new SQL literal of each setting that is counted in blocks."""
    for position, setting in enumerate(varlena.text_array(stored) if stored else (), 1):
        name, _, value = os.fsdecode(setting).partition("=")
        if (changed := units.translated(name, value)) != value:
            yield position, literal(f"{name}={changed}")
