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
from pagelab.storage.rewrite import IndexDefinition

BTREE = "btree"
BPCHAR = 1042
ALL = 0  # In pg_db_role_setting, OID 0 means every database or every role.

# Under a built-in operator class, equal values of these types have equal bytes: bool, bytea, "char", the
# integers, oid, tid, money, date, time, both timestamps, uuid, pg_lsn and xid8.
_BYTEWISE_TYPES = frozenset((16, 17, 18, 20, 21, 23, 26, 27, 790, 1082, 1083, 1114, 1184, 2950, 3220, 5069))
_COLLATED_TYPES = frozenset((19, 25))  # For name and text, that needs a deterministic collation.
_VECTOR_HEADER_BYTES = 20


@dataclass(frozen=True)
class Index:
    definition: IndexDefinition
    enforces_constraint: bool  # It is unique, or serves an exclusion constraint.
    runs_user_code: bool  # It has an expression, a predicate or an operator class that is not built in.
    key_types: tuple[int, ...]  # The input types of its operator classes.
    table_columns: Collection[int]  # The numbers of the table's columns that its entries may depend on.

    @property
    def is_valid(self) -> bool:
        return self.definition.is_valid

    @property
    def is_maintained(self) -> bool:
        """Writes maintain an index that is ready, and it enforces its constraint, even if it is invalid."""
        return self.is_valid or self.relation.is_ready

    @property
    def relation(self) -> Relation:
        return self.definition.relation


@dataclass
class TableGroup:
    """A table with its indexes and its TOAST table, or a sequence by itself."""

    table: Relation
    columns: list[Column]
    indexes: list[Index]
    toast: "TableGroup | None" = None

    def relations(self) -> Iterator[Relation]:
        yield self.table
        yield from (index.relation for index in self.indexes)
        yield from self.toast.relations() if self.toast else ()

    def is_catalog(self, name: str) -> bool:
        return (self.table.schema, self.table.name) == ("pg_catalog", name)


@dataclass
class DatabaseSchema:
    """The relations of one database. The first database's `groups` include the shared catalogs."""

    database: Database
    rows: CatalogRows
    relations: dict[int, Relation]
    groups: list[TableGroup] = field(default_factory=list)
    indexes: dict[int, Index] = field(default_factory=dict)  # This includes partitioned and shared indexes.
    parents: dict[int, int] = field(default_factory=dict)  # The parent's OID for each partition.
    empty_tables: set[int] = field(default_factory=set)  # A partition is here only if all its siblings are.

    def lineage(self, oid: int) -> list[int]:
        """Return a relation's OID and those of the partitioned relations above it."""
        return [oid, *self.lineage(self.parents[oid])] if oid in self.parents else [oid]

    @functools.cached_property
    def stored_settings(self) -> dict[tuple[int, int], dict[str, str]]:
        """Return the settings of ALTER DATABASE and ALTER ROLE, by database and role. OID 0 means all."""
        stored = self.rows.select("pg_db_role_setting", "setdatabase", "setrole", "setconfig")
        return {(database, role): dict(_settings(config)) for database, role, config in stored}

    def settings_of(self, role: int) -> dict[str, str]:
        """Return the stored settings that a role gets in this database. The more specific ones win."""
        database, settings = self.database.oid, dict[str, str]()
        for key in ((ALL, ALL), (database, ALL), (ALL, role), (database, role)):
            settings |= self.stored_settings.get(key, {})
        return settings


@dataclass(frozen=True)
class OldCluster:
    original: Path  # The user's directory. For a backup or a standby, `directory` is a copy of it.
    directory: DataDirectory
    databases: tuple[Database, ...]
    schemas: list[DatabaseSchema]
    sizes: dict[str, int]  # The bytes in each relation's main fork, by its path.

    @property
    def is_copy(self) -> bool:
        return self.original != self.directory.path

    @property
    def groups(self) -> list[TableGroup]:
        return [group for schema in self.schemas for group in schema.groups]

    def bytes_of(self, relation: Relation) -> int:
        return self.sizes[str(relation.path)]

    def total_bytes(self, group: TableGroup) -> int:
        return sum(map(self.bytes_of, group.relations()))

    def owner_of(self, table: Relation) -> Relation:
        """Return the table that a TOAST table belongs to. Any other table is its own owner."""
        owners = (one.table for one in self.groups if one.toast and one.toast.table.path == table.path)
        return next(owners, table)


def read_cluster(path: Path, original: Path) -> OldCluster:
    directory = DataDirectory(path, approximate=False)
    if directory.control.index_max_keys != MOST_KEY_COLUMNS:
        detail = f"Its INDEX_MAX_KEYS is {directory.control.index_max_keys}."
        raise Refused(f'"{path}" was written by an unusual build', detail=detail, hint="Dump and restore it.")
    with directory.reading():
        cluster = Cluster(directory)
        valid = [database for database in cluster.databases if database.is_valid]
        schemas = [_read_schema(cluster, database, with_shared=database is valid[0]) for database in valid]
        paths = (str(one.path) for schema in schemas for group in schema.groups for one in group.relations())
        sizes = {path: directory.forks.find(path).blocks * directory.geometry.block_size for path in paths}
    for schema in schemas:
        schema.empty_tables = _empty_tables(schema, sizes)
    return OldCluster(original, directory, cluster.databases, schemas, sizes)


def _read_schema(cluster: Cluster, database: Database, *, with_shared: bool) -> DatabaseSchema:
    relations = {one.oid: one for one in cluster.relations(database)}
    schema = DatabaseSchema(database, CatalogRows(cluster, database), relations)
    indexes = defaultdict(list)
    for index in _read_indexes(schema):
        schema.indexes[index.relation.oid] = index
        indexes[index.relation.table_oid].append(index)
    for child, parent in schema.rows.select("pg_inherits", "inhrelid", "inhparent"):
        if parent in relations and relations[parent].kind.startswith("partitioned"):
            schema.parents[child] = parent
    groups = {
        one.oid: TableGroup(one, schema.rows.columns[one.oid], indexes[one.oid])
        for one in relations.values()
        if one.path and one.kind != "index" and (one.database or with_shared)
    }
    for group in groups.values():
        if group.table.kind == "toast table" and group.table.table_oid in groups:
            groups[group.table.table_oid].toast = group
        else:
            schema.groups.append(group)
    return schema


def _read_indexes(schema: DatabaseSchema) -> Iterator[Index]:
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

    never_null = functools.cache(lambda: _never_null_columns(schema))
    for oid, is_unique, excludes, is_valid, keys, collations, classes, *expressions in rows.select(
        "pg_index", *names
    ):
        if (relation := schema.relations.get(oid)) is None:
            continue
        types, bytewise = keys_of(classes, collations)
        key_columns = memoryview(keys[_VECTOR_HEADER_BYTES:]).cast("h").tolist()
        has_no_nulls = (
            relation.access_method == "hash" and (relation.table_oid, key_columns[0]) in never_null()
        )
        properties = bool(is_unique), bool(is_valid), bool(expressions[-1]), has_no_nulls
        yield Index(
            IndexDefinition(relation, rows.columns[oid], bytewise, *properties),
            enforces_constraint=bool(is_unique or excludes),
            runs_user_code=any(expressions) or max(_oids(classes)) >= FIRST_USER_OID,
            key_types=types,
            table_columns=range(1, MOST_COLUMNS + 1) if any(expressions) else key_columns,
        )


def _never_null_columns(schema: DatabaseSchema) -> set[tuple[int, int]]:
    """Return the NOT NULL columns of the tables that have a hash index, unless that is NOT VALID."""
    tables = {one.table_oid or 0 for one in schema.relations.values() if one.access_method == "hash"}
    for table, kind, is_validated in schema.rows.select(
        "pg_constraint", "conrelid", "contype", "convalidated"
    ):
        if kind == ord("n") and not is_validated:
            tables.discard(table)
    columns = schema.rows.select("pg_attribute", "attrelid", "attnum", "attnotnull", oids=tables)
    return {(table, number) for table, number, is_not_null in columns if is_not_null}


def _empty_tables(schema: DatabaseSchema, sizes: dict[str, int]) -> set[int]:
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
