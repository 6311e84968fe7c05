"""The old cluster's relations, grouped as they are rewritten: a table with its TOAST table and indexes."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.errors import Refused
from pagelab.storage.catalog_rows import CatalogRows, Column
from pagelab.storage.cluster import Cluster
from pagelab.storage.directory import DataDirectory
from pagelab.storage.relation import FIRST_UNPINNED_OID, Database, Relation
from pagelab.storage.rewrite.btree_format import MOST_KEY_COLUMNS
from pagelab.storage.rewrite.btree_rewrite import Tree

BTREE = "btree"
BPCHAR = 1042

# Under a built-in operator class, equal values of these types have equal bytes: bool, bytea, "char", the
# integers, oid, tid, money, date, time, both timestamps, uuid, pg_lsn and xid8.
_BYTEWISE_TYPES = frozenset((16, 17, 18, 20, 21, 23, 26, 27, 790, 1082, 1083, 1114, 1184, 2950, 3220, 5069))
_COLLATED_TYPES = frozenset((19, 25))  # name and text: so too, if the collation is deterministic.
_OID_VECTOR_HEADER_BYTES = 20


@dataclass(frozen=True)
class Index:
    tree: Tree  # Its keys mean something only for a B-tree.
    is_valid: bool
    key_types: tuple[int, ...]  # Of the operator classes.

    @property
    def relation(self) -> Relation:
        return self.tree.relation


@dataclass
class Family:
    table: Relation  # Or a sequence.
    columns: list[Column]
    indexes: list[Index]
    toast: "Family | None" = None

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
    families: list[Family] = field(default_factory=list)


@dataclass(frozen=True)
class OldCluster:
    directory: DataDirectory
    databases: tuple[Database, ...]
    schemas: list[Schema]
    sizes: dict[str, int]  # Of each relation's main fork, by path.

    @property
    def families(self) -> list[Family]:
        return [family for schema in self.schemas for family in schema.families]

    def bytes_of(self, relation: Relation) -> int:
        return self.sizes[str(relation.path)]

    def total_bytes(self, family: Family) -> int:
        return sum(map(self.bytes_of, family.relations()))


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
    return OldCluster(directory, cluster.databases, schemas, sizes)


def _read_schema(cluster: Cluster, database: Database, *, with_shared: bool) -> Schema:
    relations = {one.oid: one for one in cluster.relations(database)}
    schema = Schema(database, CatalogRows(cluster, database), relations)
    indexes = defaultdict(list)
    for index in _read_indexes(schema):
        indexes[index.relation.table_oid].append(index)
    families = {
        one.oid: Family(one, schema.rows.columns[one.oid], indexes[one.oid])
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
    names = ("indexrelid", "indisunique", "indisvalid", "indcollation", "indclass", "indpred")

    @functools.cache
    def keys_of(classes: bytes, collations: bytes) -> tuple[tuple[int, ...], list[bool]]:
        types = tuple(class_types.get(one, 0) for one in _oids(classes))
        return types, [
            one < FIRST_UNPINNED_OID
            and (kind in _BYTEWISE_TYPES or (kind in _COLLATED_TYPES and collation not in loose))
            for one, kind, collation in zip(_oids(classes), types, _oids(collations), strict=True)
        ]

    for oid, is_unique, is_valid, collations, classes, predicate in rows.select("pg_index", *names):
        if (relation := schema.relations.get(oid)) is None or relation.path is None:
            continue
        types, bytewise = keys_of(classes, collations)
        tree = Tree(relation, rows.columns[oid], bytewise, bool(is_unique), predicate is not None)
        yield Index(tree, bool(is_valid), types)


def _oids(vector: bytes) -> list[int]:
    return memoryview(vector[_OID_VECTOR_HEADER_BYTES:]).cast("I").tolist()
