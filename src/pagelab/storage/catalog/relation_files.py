"""Reads the few catalog columns that lead to every relation's files.

pg_filenode.map gives the files of pg_database and pg_class, and pg_class gives all the others.
"""

import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pagelab.errors import Corrupt
from pagelab.pgdata.control import crc32c
from pagelab.pgdata.majors import major_version
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import HeapRules, PageReader
from pagelab.storage.files.read_only import read_file
from pagelab.storage.format import varlena
from pagelab.storage.format.faults import Damage, DamagedBlock, DamagedCatalog, damaged_file
from pagelab.storage.format.heap_tuple import HEAP_HASNULL, T_BITS, T_HOFF, T_INFOMASK
from pagelab.storage.relations.names import ENCODINGS, decode_name
from pagelab.storage.relations.relation import FIRST_USER_OID, Database, Relation
from pagelab.storage.visibility.tuple_state import LIVE

_Parsed = TypeVar("_Parsed")

_PG_TABLESPACE, _PG_CLASS, _PG_DATABASE, _PG_AM, _PG_INDEX, _PG_NAMESPACE = 1213, 1259, 1262, 2601, 2610, 2615
_PG_CATALOG_SCHEMA, _BTREE_METHOD, _HEAP_HANDLER = 11, 403, 3
_INVALID_DATABASE = -2  # The datconnlimit of a database whose drop was interrupted.
_MAP_MAGIC = 0x592717

_STORED_KINDS = {"r": "table", "m": "materialized view", "t": "toast table", "S": "sequence", "i": "index"}
_KINDS = _STORED_KINDS | {
    "p": "partitioned table",
    "I": "partitioned index",
    "v": "view",
    "f": "foreign table",
    "c": "composite type",
}
_PERSISTENCES = {"p": "permanent", "u": "unlogged", "t": "temporary"}


_DATABASE_ROW = struct.Struct("<I64s4xI4xi8xI")  # oid, name, encoding, connection limit, tablespace
_NAMED_ROW = struct.Struct("<I64s")
_METHOD_ROW = struct.Struct("<I64sI")  # oid, name, handler
_INDEX_ROW = struct.Struct("<II10x?x?")  # index, table, is valid, is ready
_INDPRED_COLUMN = 20  # Columns are counted from 0.


class _ClassRow(NamedTuple):
    oid: int
    name: bytes
    namespace: int
    access_method: int
    filenode: int
    tablespace: int
    recorded_blocks: int
    toast_table: int
    is_shared: bool
    persistence: str
    kind: str
    options: list[bytes]


class _IndexRow(NamedTuple):
    table: int
    is_ready: bool
    is_complete: bool  # It is valid and not partial.


class Catalog:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        self._major = major_version(directory.control.major)
        self._class_row = struct.Struct(self._major.pg_class_format)
        self._global = directory.path / "global"

    def databases(self) -> list[Database]:
        path = self._global / str(self._shared_map[_PG_DATABASE])
        # Half-written changes can leave two live versions of a row.
        with naming_catalog("pg_database", None):
            by_oid = {database.oid: database for database in self._rows(path, _parse_database)}
            if not any(database.is_valid for database in by_oid.values()):
                raise damaged_file(path, "It lists no database.")
        return sorted(by_oid.values(), key=lambda database: database.name)

    def relations(self, database: Database) -> list[Relation]:
        """List a database's relations and the shared catalogs, but not leftover temporary tables."""
        home = self._directory.directory_of(database.tablespace_oid, database.oid)
        mapped = self._read_map(home, _PG_CLASS) | self._shared_map
        class_path = home / str(mapped[_PG_CLASS])
        with naming_catalog("pg_class", database):
            classes = {row.oid: row for row in self._rows(class_path, self._parse_class)}

        @cache
        def directory_in(tablespace: int) -> str:
            return str(self._directory.directory_of(tablespace, database.oid) if tablespace else home)

        @cache
        def shared_name(raw: bytes) -> str:
            return decode_name(raw, database.encoding)

        def path_of(oid: int) -> str:
            if oid not in classes or not (filenode := classes[oid].filenode or mapped.get(oid)):
                raise _lacks("pg_class", database, class_path, f"relation {oid}")
            return f"{directory_in(classes[oid].tablespace)}/{filenode}"

        def read(name: str, oid: int, parse: Callable[[bytes], Any]) -> dict[int, Any]:
            path = path_of(oid)
            with naming_catalog(name, None if classes[oid].is_shared else database):
                return dict(self._rows(path, parse))

        schemas = read("pg_namespace", _PG_NAMESPACE, _parse_named)
        tablespaces = read("pg_tablespace", _PG_TABLESPACE, _parse_named)
        methods = read("pg_am", _PG_AM, _parse_method)
        indexes = read("pg_index", _PG_INDEX, _parse_index)
        owners = {row.toast_table: row.oid for row in classes.values()}
        owners |= {oid: index.table for oid, index in indexes.items()}
        if self._directory.is_exact:
            index_oids = {row.oid for row in classes.values() if row.kind == "index"}
            references = (
                ("pg_class", _PG_CLASS, "relation", classes, {*owners, *owners.values()}),
                ("pg_index", _PG_INDEX, "index", indexes, index_oids),
                ("pg_am", _PG_AM, "access method", methods, {r.access_method for r in classes.values()}),
                ("pg_namespace", _PG_NAMESPACE, "schema", schemas, {_PG_CATALOG_SCHEMA}),
            )
            for name, oid, subject, present, wanted in references:
                if missing := wanted - present.keys() - {0}:
                    raise _lacks(name, database, path_of(oid), f"{subject} {min(missing)}")

        def describe(row: _ClassRow) -> Relation:
            method, handler = methods.get(row.access_method, (None, None))
            tablespace = row.tablespace or database.tablespace_oid
            index = indexes.get(row.oid)
            options = (decode_name(option, database.encoding).partition("=") for option in row.options)
            return Relation(
                oid=row.oid,
                database=None if row.is_shared else database,
                schema=shared_name(schemas.get(row.namespace) or b"%d" % row.namespace),
                name=decode_name(row.name, database.encoding),
                kind=row.kind,
                persistence=row.persistence,
                access_method=method and shared_name(method),
                tablespace=decode_name(tablespaces.get(tablespace, b"%d" % tablespace)),
                path=path_of(row.oid) if row.kind in _STORED_KINDS.values() else None,
                recorded_blocks=row.recorded_blocks,
                is_heap=handler == _HEAP_HANDLER or row.kind == "sequence",
                is_system=row.oid < FIRST_USER_OID,
                table_oid=owners.get(row.oid),
                is_ready=index is None or index.is_ready,
                options=tuple((name, value) for name, _, value in options),
                has_every_row=row.access_method == _BTREE_METHOD and bool(index and index.is_complete),
            )

        relations = [describe(row) for row in classes.values() if row.persistence != "temporary"]
        return sorted(relations, key=lambda relation: (relation.schema, relation.name))

    @cached_property
    def _shared_map(self) -> dict[int, int]:
        return self._read_map(self._global, _PG_DATABASE)

    def _read_map(self, directory: Path, needed_oid: int) -> dict[int, int]:
        path, size = directory / "pg_filenode.map", 8 + 8 * self._major.filenode_map_slots
        content = read_file(path, size + 4)
        if content is None:
            hint = " Is its tablespace mounted?" if "pg_tblspc" in directory.parts else ""
            raise damaged_file(path, "The file is missing." + hint)
        if content[size:] == struct.pack("<I", crc32c(content[:size])):
            magic, count = struct.unpack_from("<II", content)
            mapped = dict(list(struct.iter_unpack("<II", content[8:size]))[:count])
            if magic == _MAP_MAGIC and needed_oid in mapped:
                return mapped
        raise damaged_file(path, "It is truncated, or its CRC does not match.")

    def _rows(self, path: Path | str, parse: Callable[[bytes], _Parsed]) -> Iterator[_Parsed]:
        return parsed_rows(self._directory, str(path), parse)

    def _parse_class(self, row: bytes) -> _ClassRow:
        relacl = self._major.pg_class_relacl_column  # The reloptions column comes right after it.
        *columns, persistence, kind = self._class_row.unpack_from(row, row[T_HOFF])
        options = []
        if has_value(row, relacl + 1):
            end = row[T_HOFF] + self._class_row.size
            if has_value(row, relacl):
                _, end = varlena.value_span(row, end, self._major.aclitem_alignment)
            start, end = varlena.value_span(row, end, 4)
            options = varlena.text_array(varlena.payload(row[start:end]))
        return _ClassRow._make(
            [*columns, _PERSISTENCES[persistence.decode()], _KINDS[kind.decode()], options]
        )


@contextmanager
def naming_catalog(name: str, database: Database | None) -> Iterator[None]:
    """Add the catalog's name to an error about its files."""
    try:
        yield
    except DamagedCatalog:
        raise
    except Corrupt as error:
        raise DamagedCatalog(name, database.name if database else None, error) from None


def _lacks(catalog: str, database: Database, path: object, subject: str) -> DamagedCatalog:
    detail = f"It has no row for {subject}, which other catalogs refer to."
    return DamagedCatalog(catalog, database.name, Corrupt(f'rows are missing from "{path}"', detail=detail))


def parsed_rows(
    directory: DataDirectory,
    path: str,
    parse: Callable[[bytes], _Parsed],
    least_oid: int = 0,
    oids: Collection[int] | None = None,
) -> Iterator[_Parsed]:
    """Parse the live rows of a catalog whose first column is at least `least_oid`, or else among `oids`."""
    reader = PageReader(directory)
    for extent in directory.forks.find(path).whole():
        for batch in reader.sound_batches(extent, HeapRules()):
            (starts, ends), content = batch.live_spans(), batch.pages.tobytes()
            firsts = batch.first_columns(starts)
            wanted = firsts >= least_oid if oids is None else np.isin(firsts, list(oids))
            for start, end in zip(starts[wanted].tolist(), ends[wanted].tolist(), strict=True):
                try:
                    yield parse(content[start:end])
                except (ValueError, LookupError, struct.error):
                    indexes, offsets = (batch.states == LIVE).nonzero()
                    row = starts.tolist().index(start)
                    reason = f"Row {offsets[row]} is not a valid row of this catalog."
                    block = batch.extent.first_block + int(indexes[row])
                    raise DamagedBlock(Damage(extent.file, block, reason)) from None


def _parse_database(row: bytes) -> Database:
    oid, name, encoding, connection_limit, tablespace = _DATABASE_ROW.unpack_from(row, row[T_HOFF])
    is_valid = connection_limit != _INVALID_DATABASE
    return Database(oid, decode_name(name), ENCODINGS[encoding][0], tablespace, is_valid)


def _parse_named(row: bytes) -> tuple[Any, ...]:
    return _NAMED_ROW.unpack_from(row, row[T_HOFF])


def _parse_method(row: bytes) -> tuple[int, tuple[bytes, int]]:
    oid, name, handler = _METHOD_ROW.unpack_from(row, row[T_HOFF])
    return oid, (name, handler)


def _parse_index(row: bytes) -> tuple[int, _IndexRow]:
    oid, table, is_valid, is_ready = _INDEX_ROW.unpack_from(row, row[T_HOFF])
    return oid, _IndexRow(table, is_ready, is_valid and is_ready and not has_value(row, _INDPRED_COLUMN))


def has_value(row: bytes, column: int) -> bool:
    return not row[T_INFOMASK] & HEAP_HASNULL or bool(row[T_BITS + column // 8] >> column % 8 & 1)
