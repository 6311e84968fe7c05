"""The old cluster's relations, grouped as they are rewritten: a table with its TOAST table and indexes."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.errors import Refused
from pagelab.storage import (
    FIRST_UNPINNED_OID,
    FIRST_USER_OID,
    MOST_COLUMNS,
    MOST_KEY_COLUMNS,
    CatalogRows,
    Cluster,
    Column,
    Database,
    DataDirectory,
    Relation,
    varlena,
)
from pagelab.storage.rewrite import Tree

BTREE = "btree"
BPCHAR = 1042

# Under a built-in operator class, equal values of these types have equal bytes: bool, bytea, "char", the
# integers, oid, tid, money, date, time, both timestamps, uuid, pg_lsn and xid8.
_BYTEWISE_TYPES = frozenset((16, 17, 18, 20, 21, 23, 26, 27, 790, 1082, 1083, 1114, 1184, 2950, 3220, 5069))
_COLLATED_TYPES = frozenset((19, 25))  # name and text: so too, if the collation is deterministic.
_VECTOR_HEADER_BYTES = 20


@dataclass(frozen=True)
class Index:
    tree: Tree  # Its keys mean something only for a B-tree.
    is_valid: bool
    enforces_constraint: bool  # It is unique, or serves an exclusion constraint.
    runs_user_code: bool  # It has an expression, a predicate or an operator class that is not built in.
    key_types: tuple[int, ...]  # The input types of its operator classes.
    table_columns: Collection[int]  # The numbers of the table's columns that its entries may depend on.

    @property
    def is_maintained(self) -> bool:
        """Writes maintain an index that is ready, and it enforces its constraint, even if it is invalid."""
        return self.is_valid or self.relation.is_ready

    @property
    def relation(self) -> Relation:
        return self.tree.relation


@dataclass
class TableWithIndexes:
    table: Relation  # Or a sequence.
    columns: list[Column]
    indexes: list[Index]
    toast: "TableWithIndexes | None" = None

    def relations(self) -> Iterator[Relation]:
        yield self.table
        yield from (index.relation for index in self.indexes)
        yield from self.toast.relations() if self.toast else ()

    def is_catalog(self, name: str) -> bool:
        return (self.table.schema, self.table.name) == ("pg_catalog", name)


@dataclass
class Schema:
    """Of one database. The first also has the shared catalogs."""

    database: Database
    rows: CatalogRows
    relations: dict[int, Relation]
    families: list[TableWithIndexes] = field(default_factory=list)
    indexes: dict[int, Index] = field(default_factory=dict)  # By OID, with partitioned and shared ones.
    parents: dict[int, int] = field(default_factory=dict)  # Of each partition of a table or an index.
    empty_tables: set[int] = field(default_factory=set)  # A partition is here only if all its siblings are.

    def lineage(self, oid: int) -> list[int]:
        """Return a relation's OID and those of the partitioned relations above it."""
        return [oid, *self.lineage(self.parents[oid])] if oid in self.parents else [oid]

    @functools.cached_property
    def stored_settings(self) -> dict[tuple[int, int], dict[str, str]]:
        """The settings of ALTER DATABASE and ALTER ROLE, by database and role. An OID of 0 stands for all."""
        stored = self.rows.select("pg_db_role_setting", "setdatabase", "setrole", "setconfig")
        return {(database, role): dict(_settings(config)) for database, role, config in stored}


@dataclass(frozen=True)
class OldCluster:
    directory: DataDirectory
    databases: tuple[Database, ...]
    schemas: list[Schema]
    sizes: dict[str, int]  # Of each relation's main fork, by path.

    @property
    def families(self) -> list[TableWithIndexes]:
        return [family for schema in self.schemas for family in schema.families]

    def bytes_of(self, relation: Relation) -> int:
        return self.sizes[str(relation.path)]

    def total_bytes(self, family: TableWithIndexes) -> int:
        return sum(map(self.bytes_of, family.relations()))

    def owner_of(self, table: Relation) -> Relation:
        """Return the table that a TOAST table belongs to. Any other table is its own owner."""
        owners = (one.table for one in self.families if one.toast and one.toast.table.path == table.path)
        return next(owners, table)


def read_cluster(path: Path) -> OldCluster:
    directory = DataDirectory(path, approximate=False)
    if directory.control.index_max_keys != MOST_KEY_COLUMNS:
        detail = f"Its INDEX_MAX_KEYS is {directory.control.index_max_keys}."
        raise Refused(f'"{path}" was written by an unusual build', detail=detail, hint="Dump and restore it.")
    with directory.reading():
        cluster = Cluster(directory)
        valid = [database for database in cluster.databases if database.is_valid]
        schemas = [_read_schema(cluster, database, with_shared=database is valid[0]) for database in valid]
        paths = (
            str(one.path) for schema in schemas for family in schema.families for one in family.relations()
        )
        sizes = {path: directory.forks.find(path).blocks * directory.geometry.block_size for path in paths}
    for schema in schemas:
        schema.empty_tables = _empty_tables(schema, sizes)
    return OldCluster(directory, cluster.databases, schemas, sizes)


def _read_schema(cluster: Cluster, database: Database, *, with_shared: bool) -> Schema:
    relations = {one.oid: one for one in cluster.relations(database)}
    schema = Schema(database, CatalogRows(cluster, database), relations)
    indexes = defaultdict(list)
    for index in _read_indexes(schema):
        schema.indexes[index.relation.oid] = index
        indexes[index.relation.table_oid].append(index)
    for child, parent in schema.rows.select("pg_inherits", "inhrelid", "inhparent"):
        if parent in relations and relations[parent].kind.startswith("partitioned"):
            schema.parents[child] = parent
    families = {
        one.oid: TableWithIndexes(one, schema.rows.columns[one.oid], indexes[one.oid])
        for one in relations.values()
        if one.path and one.kind != "index" and (one.database or with_shared)
    }
    for family in families.values():
        if family.table.kind == "toast table" and family.table.table_oid in families:
            families[family.table.table_oid].toast = family
        else:
            schema.families.append(family)
    return schema


def _read_indexes(schema: Schema) -> Iterator[Index]:
    rows = schema.rows
    class_types = dict(rows.select("pg_opclass", "oid", "opcintype"))
    loose = {
        oid for oid, is_exact in rows.select("pg_collation", "oid", "collisdeterministic") if not is_exact
    }
    flags = ("indisunique", "indisexclusion", "indisvalid")
    names = ("indexrelid", *flags, "indkey", "indcollation", "indclass", "indexprs", "indpred")

    @functools.cache
    def keys_of(classes: bytes, collations: bytes) -> tuple[tuple[int, ...], list[bool]]:
        types = tuple(class_types.get(one, 0) for one in _oids(classes))
        return types, [
            one < FIRST_UNPINNED_OID
            and (kind in _BYTEWISE_TYPES or (kind in _COLLATED_TYPES and collation not in loose))
            for one, kind, collation in zip(_oids(classes), types, _oids(collations), strict=True)
        ]

    for oid, is_unique, excludes, is_valid, keys, collations, classes, *expressions in rows.select(
        "pg_index", *names
    ):
        if (relation := schema.relations.get(oid)) is None:
            continue
        types, bytewise = keys_of(classes, collations)
        key_columns = memoryview(keys[_VECTOR_HEADER_BYTES:]).cast("h").tolist()
        yield Index(
            Tree(relation, rows.columns[oid], bytewise, bool(is_unique)),
            is_valid=bool(is_valid),
            enforces_constraint=bool(is_unique or excludes),
            runs_user_code=any(expressions) or max(_oids(classes)) >= FIRST_USER_OID,
            key_types=types,
            table_columns=range(1, MOST_COLUMNS + 1) if any(expressions) else key_columns,
        )


def _empty_tables(schema: Schema, sizes: dict[str, int]) -> set[int]:
    kinds = ("table", "partitioned table")
    tables = [one for one in schema.relations.values() if one.kind in kinds and not one.is_system]
    filled = {schema.lineage(table.oid)[-1] for table in tables if table.path and sizes[table.path]}
    return {table.oid for table in tables if schema.lineage(table.oid)[-1] not in filled}


def _settings(stored: bytes | None) -> Iterator[tuple[str, str]]:
    for setting in varlena.text_array(stored) if stored else ():
        name, _, value = os.fsdecode(setting).partition("=")
        yield name.lower(), value


def _oids(vector: bytes) -> list[int]:
    return memoryview(vector[_VECTOR_HEADER_BYTES:]).cast("I").tolist()
