"""Reads the few catalog columns that lead to every relation's files.

pg_filenode.map gives the files of pg_database and pg_class, and pg_class gives all the others.
"""

import struct
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pagelab.control import crc32c
from pagelab.storage import varlena
from pagelab.storage.directory import DataDirectory
from pagelab.storage.faults import Damage, DamagedBlock, damaged_file
from pagelab.storage.names import ENCODINGS, decode_name
from pagelab.storage.reader import HeapRules, PageReader
from pagelab.storage.reading import read_file
from pagelab.storage.relation import FIRST_USER_OID, Database, Relation
from pagelab.storage.row import HEAP_HASNULL, LIVE, T_BITS, T_HOFF, T_INFOMASK

_Parsed = TypeVar("_Parsed")

_PG_TABLESPACE, _PG_CLASS, _PG_DATABASE, _PG_AM, _PG_INDEX, _PG_NAMESPACE = 1213, 1259, 1262, 2601, 2610, 2615
_HEAP_HANDLER = 3
_INVALID_DATABASE = -2  # As its connection limit.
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


class _Layout(NamedTuple):
    map_slots: int
    pg_class: struct.Struct  # All of its fixed-width columns.
    relacl_column: int  # From 0. reloptions follows it.
    acl_alignment: int


_CLASS_15 = struct.Struct("<I64sI12xIIII8xIx?cc24x")
_CLASS_18 = struct.Struct("<I64sI12xIIII12xIx?cc24x")
_LAYOUTS = {
    15: _Layout(62, _CLASS_15, 30, 4),
    16: _Layout(64, _CLASS_15, 30, 8),
    17: _Layout(64, _CLASS_15, 30, 8),
    18: _Layout(64, _CLASS_18, 31, 8),
}
_DATABASE_ROW = struct.Struct("<I64s4xI4xi8xI")  # oid, name, encoding, connection limit, tablespace
_NAMED_ROW = struct.Struct("<I64s")
_METHOD_ROW = struct.Struct("<I64sI")  # oid, name, handler
_INDEX_ROW = struct.Struct("<II12x?")  # index, table, is ready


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


class Catalog:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        self._layout = _LAYOUTS[directory.control.major]
        self._global = directory.path / "global"

    def databases(self) -> list[Database]:
        path = self._global / str(self._shared_map[_PG_DATABASE])
        # Half-written changes can leave two live versions of a row.
        by_oid = {database.oid: database for database in self._rows(path, _parse_database)}
        return sorted(by_oid.values(), key=lambda database: database.name)

    def relations(self, database: Database) -> list[Relation]:
        """With the shared catalogs, and without what temporary tables have left behind."""
        home = self._directory.directory_of(database.tablespace_oid, database.oid)
        mapped = self._read_map(home, _PG_CLASS) | self._shared_map
        class_path = home / str(mapped[_PG_CLASS])
        classes = {row.oid: row for row in self._rows(class_path, self._parse_class)}

        @cache
        def directory_in(tablespace: int) -> str:
            return str(self._directory.directory_of(tablespace, database.oid) if tablespace else home)

        @cache
        def shared_name(raw: bytes) -> str:
            return decode_name(raw, database.encoding)

        def path_of(oid: int) -> str:
            if oid not in classes or not (filenode := classes[oid].filenode or mapped.get(oid)):
                raise damaged_file(class_path, f"It is pg_class, and does not lead to relation {oid}.")
            return f"{directory_in(classes[oid].tablespace)}/{filenode}"

        schemas = dict(self._columns(path_of(_PG_NAMESPACE), _NAMED_ROW))
        tablespaces = dict(self._columns(path_of(_PG_TABLESPACE), _NAMED_ROW))
        methods = {oid: rest for oid, *rest in self._columns(path_of(_PG_AM), _METHOD_ROW)}
        indexes = list(self._columns(path_of(_PG_INDEX), _INDEX_ROW))
        owners = {row.toast_table: row.oid for row in classes.values()} | {
            i: table for i, table, _ in indexes
        }
        unready = {index for index, _, is_ready in indexes if not is_ready}

        def describe(row: _ClassRow) -> Relation:
            method, handler = methods.get(row.access_method, (None, None))
            tablespace = row.tablespace or database.tablespace_oid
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
                is_ready=row.oid not in unready,
                options=tuple((name, value) for name, _, value in options),
            )

        relations = [describe(row) for row in classes.values() if row.persistence != "temporary"]
        return sorted(relations, key=lambda relation: (relation.schema, relation.name))

    @cached_property
    def _shared_map(self) -> dict[int, int]:
        return self._read_map(self._global, _PG_DATABASE)

    def _read_map(self, directory: Path, needed_oid: int) -> dict[int, int]:
        path, size = directory / "pg_filenode.map", 8 + 8 * self._layout.map_slots
        content = read_file(path, size + 4)
        if content is None:
            hint = " Is its tablespace mounted?" if "pg_tblspc" in directory.parts else ""
            raise damaged_file(path, "The file is missing." + hint)
        if content[size:] == struct.pack("<I", crc32c(content[:size])):
            magic, count = struct.unpack_from("<II", content)
            mapped = dict(list(struct.iter_unpack("<II", content[8:size]))[:count])
            if magic == _MAP_MAGIC and needed_oid in mapped:
                return mapped
        raise damaged_file(path, "It is cut short, or its CRC does not match.")

    def _columns(self, path: str, layout: struct.Struct) -> Iterator[tuple[Any, ...]]:
        return self._rows(path, lambda row: layout.unpack_from(row, row[T_HOFF]))

    def _rows(self, path: Path | str, parse: Callable[[bytes], _Parsed]) -> Iterator[_Parsed]:
        return parsed_rows(self._directory, str(path), parse)

    def _parse_class(self, row: bytes) -> _ClassRow:
        layout = self._layout
        *columns, persistence, kind = layout.pg_class.unpack_from(row, row[T_HOFF])
        options = []
        if has_value(row, layout.relacl_column + 1):
            end = row[T_HOFF] + layout.pg_class.size
            if has_value(row, layout.relacl_column):
                _, end = varlena.value_span(row, end, layout.acl_alignment)
            start, end = varlena.value_span(row, end, 4)
            options = varlena.text_array(varlena.payload(row[start:end]))
        return _ClassRow._make(
            [*columns, _PERSISTENCES[persistence.decode()], _KINDS[kind.decode()], options]
        )


def parsed_rows(
    directory: DataDirectory,
    path: str,
    parse: Callable[[bytes], _Parsed],
    least_oid: int = 0,
    oids: Collection[int] | None = None,
) -> Iterator[_Parsed]:
    """The live rows of a catalog whose first column is at least `least_oid`, or else among `oids`."""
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


def has_value(row: bytes, column: int) -> bool:
    return not row[T_INFOMASK] & HEAP_HASNULL or bool(row[T_BITS + column // 8] >> column % 8 & 1)
