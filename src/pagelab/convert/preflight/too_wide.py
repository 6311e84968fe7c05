"""Words the blockers about rows and index entries that do not fit the new block size."""

from collections.abc import Collection, Iterator

from pagelab.base.units import exact_size
from pagelab.convert.old_cluster.relations import BTREE, Index, OldCluster, TableGroup
from pagelab.convert.preflight.declared_widths import declared_entry_bytes, declared_row_bytes
from pagelab.convert.request import DECLARED_WIDTHS
from pagelab.convert.results import Finding, finding_on
from pagelab.geometry import Geometry
from pagelab.storage import Relation
from pagelab.storage.rewrite import HeapFindings, RewrittenIndex, Unfit, is_compressible

TOO_WIDE = "too-wide"

# These catalogs have no TOAST table in some or all majors, and each row starts with a relation's OID.
_WIDE_CATALOG_VALUES = {
    "pg_class": "its privileges, options or partition bound",
    "pg_attribute": "a column's privileges, options or default for old rows",
    "pg_index": "its expressions or predicate",
}


def unfit_rows(
    old: OldCluster, group: TableGroup, found: HeapFindings, geometry: Geometry
) -> Iterator[Finding]:
    table, limit = group.table, geometry.max_row_bytes
    assert found.unfit
    if table.is_system and table.name in _WIDE_CATALOG_VALUES:
        relations = next(schema.relations for schema in old.schemas if schema.database == table.database)
        detail = f"Its row in {table.name} is longer than the limit of {limit:,} bytes."
        hint = f"Shorten {_WIDE_CATALOG_VALUES[table.name]}, or choose a larger block size."
        for oid in sorted(set(found.unfit_oids)):
            yield finding_on(relations.get(oid, table), TOO_WIDE, does_not_fit(geometry), detail, hint)
        return
    detail = _measured("Row", found.unfit, limit)
    hint = "Split or shorten the rows, or choose a larger block size."
    if table.is_system:
        detail += f" It describes the object with OID {found.unfit_oids[0]}."
    elif not group.toast and any(map(is_compressible, group.columns)):
        hint = "Give it a TOAST table, by adding a text column and dropping it again. " + hint
    yield finding_on(table, TOO_WIDE, does_not_fit(geometry), detail, hint)


def unfit_entries(index: Index, rewritten: RewrittenIndex, geometry: Geometry) -> Finding:
    unfit, once_expanded = rewritten.unfit or rewritten.unfit_if_inserted, not rewritten.unfit
    assert unfit
    detail = _measured("The entry for row", unfit, rewritten.most_entry_bytes)
    if once_expanded:
        detail += " Larger blocks no longer compress these keys, so the same row could not be inserted again."
    size = "smaller" if once_expanded else "larger"
    hint = f"Index a hash or a prefix of the column, or choose a {size} block size.{deferral_hint(index)}"
    return finding_on(index.relation, TOO_WIDE, does_not_fit(geometry), detail, hint)


def unfit_declarations(
    old: OldCluster, geometry: Geometry, deferred: Collection[str | None]
) -> tuple[list[Finding], list[Finding]]:
    """Find declared widths that fit only the old size. Return those of empty tables, then all others."""
    before, found = old.directory.geometry, {True: list[Finding](), False: list[Finding]()}
    for schema in old.schemas if geometry.block_size < before.block_size else ():
        for relation in schema.relations.values():
            index, columns = schema.indexes.get(relation.oid), schema.rows.columns[relation.oid]
            if relation.is_system or relation.oid in schema.parents or relation.path in deferred:
                continue  # Partitions are checked through their partitioned table.
            if index and index.is_maintained and relation.access_method == BTREE:
                size, limit = declared_entry_bytes(columns), geometry.max_index_entry_bytes
                was_fit = size <= before.max_index_entry_bytes
            else:
                size, limit = declared_row_bytes(columns), geometry.max_row_bytes
                was_fit = size <= before.max_row_bytes and relation.kind in ("table", "partitioned table")
            if was_fit and size > limit:
                is_empty = (relation.table_oid or relation.oid) in schema.empty_tables
                found[is_empty].append(_declared(relation, size, limit, geometry, is_empty=is_empty))
    return found[True], found[False]


def does_not_fit(geometry: Geometry) -> str:
    return f"does not fit {exact_size(geometry.block_size)} blocks"


def deferral_hint(index: Index) -> str:
    if index.enforces_constraint or index.relation.is_system or not index.relation.path:
        return ""
    return f" To convert without it, pass --defer-index {index.relation.qualified_name}."


def _measured(subject: str, unfit: Unfit, limit: int) -> str:
    block, offset = unfit.address
    others = f" {unfit.number:,} in all are too long." if unfit.number > 1 else ""
    return f"{subject} ({block},{offset}) takes {unfit.length:,} bytes; the limit is {limit:,}.{others}"


def _declared(relation: Relation, size: int, limit: int, geometry: Geometry, *, is_empty: bool) -> Finding:
    detail = (
        f"Values of that width take {size:,} bytes; the limit is {limit:,}, and a longer write will fail."
    )
    hint = f"Narrow the columns, or pass --accept {DECLARED_WIDTHS} if the values will be shorter."
    if is_empty:
        detail += " The table is empty, so no row shows how wide its values are in practice."
    predicate = f"{does_not_fit(geometry)} at its declared width"
    return finding_on(relation, DECLARED_WIDTHS, predicate, detail, hint if is_empty else "")
