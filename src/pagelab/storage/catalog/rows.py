"""Reads any column of any catalog by name. Only the layout of pg_attribute has to be known beforehand."""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pagelab.pgdata.majors import major_version
from pagelab.storage.catalog.cluster import Cluster
from pagelab.storage.catalog.relation_files import has_value, naming_catalog, parsed_rows
from pagelab.storage.files.page_reader import PageReader
from pagelab.storage.format import varlena
from pagelab.storage.format.faults import damaged_file
from pagelab.storage.format.heap_tuple import T_HOFF
from pagelab.storage.format.tuple_values import SIZE_MASK, Column
from pagelab.storage.relations.lost_rows import LinePointers
from pagelab.storage.relations.relation import Database, Relation
from pagelab.storage.relations.value_sizes import live_batches

_ALIGNMENTS = {b"c": 1, b"s": 2, b"i": 4, b"d": 8}
_NUMBER_CODES = {1: "B", 2: "h", 4: "I", 8: "q"}
_POINTER = struct.Struct("<2xiIII")  # full size, stored size and method, value, TOAST table
_CHUNK = struct.Struct("<Ii")


class CatalogRows:
    """The catalogs of one database, and the shared ones. Values are integers, bytes or None."""

    def __init__(self, cluster: Cluster, database: Database) -> None:
        self._directory = cluster._directory
        self._relations = relations = cluster.relations(database)
        self._catalogs = {table.name: table for table in relations if table.schema == "pg_catalog"}
        self._chunks: dict[int, dict[int, dict[int, bytes]]] = {}
        # These two catalogs describe all the others, so first make sure that they have lost no rows.
        for name in ("pg_class", "pg_attribute"):
            with naming_catalog(name, database):
                self._require_whole(self._catalogs[name], cluster.indexes(self._catalogs[name]))
        with naming_catalog("pg_attribute", database):
            self.columns = self._read_columns(
                struct.Struct(major_version(cluster.control.major).pg_attribute_format)
            )

    def has_column(self, catalog: str, name: str) -> bool:
        return any(column.name == name.encode() for column in self.columns[self._catalogs[catalog].oid])

    def position(self, catalog: str, name: str) -> int:
        """Return the position of a fixed-width column, counted from the start of a row's values."""
        return self._fixed_positions(self._catalogs[catalog])[name]

    def select(
        self, catalog: str, *names: str, least_oid: int = 0, oids: Collection[int] | None = None
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the named columns of each live row. `least_oid` and `oids` filter on the first column."""
        relation = self._catalogs[catalog]
        columns, positions = self.columns[relation.oid], self._fixed_positions(relation)
        numbers = [[column.name.decode() for column in columns].index(name) for name in names]
        read, layout = sorted(number for number in numbers if number < len(positions)), "<"
        for number in read:
            layout += f"{[*positions.values()][number] - struct.calcsize(layout)}x{_code(columns[number])}"
        unpack = struct.Struct(layout).unpack_from
        rest = columns[len(positions) : max(numbers) + 1]
        rest_at = max(positions.values()) + columns[len(positions) - 1].length
        read += (column.number - 1 for column in rest)
        order = [read.index(number) for number in numbers]

        def parse_fixed(row: bytes) -> tuple[Any, ...]:
            return unpack(row, row[T_HOFF])

        def parse(row: bytes) -> tuple[Any, ...]:
            stored = [*unpack(row, row[T_HOFF]), *_split(row, row[T_HOFF] + rest_at, rest)]
            return tuple(
                stored[at] if number < len(positions) else self._value(stored[at], columns[number])
                for at, number in zip(order, numbers, strict=True)
            )

        is_simple = not rest and read == numbers
        with naming_catalog(catalog, relation.database):
            yield from parsed_rows(
                self._directory, str(relation.path), parse_fixed if is_simple else parse, least_oid, oids
            )

    def _require_whole(self, catalog: Relation, indexes: Iterable[Relation]) -> None:
        pointers, reader = LinePointers(self._directory, catalog), PageReader(self._directory)
        for batch in live_batches(self._directory, reader, catalog):
            pointers.add(batch)
        for index in indexes:
            pointers.require_whole(pointers.loss_shown_by_whole(index, reader))

    def _read_columns(self, layout: struct.Struct) -> dict[int, list[Column]]:
        def parse(row: bytes) -> tuple[int, Column]:
            table, name, kind, length, number, modifier, align, storage, is_dropped = layout.unpack_from(
                row, row[T_HOFF]
            )
            name, alignment = name.partition(b"\0")[0], _ALIGNMENTS[align]
            return table, Column(
                number, name, kind, modifier, length, alignment, storage.decode(), is_dropped
            )

        path = str(self._catalogs["pg_attribute"].path)
        columns = defaultdict(list)
        for table, column in parsed_rows(self._directory, path, parse):
            if column.number > 0:
                columns[table].append(column)
        for table, listed in columns.items():
            listed.sort()
            if listed[-1].number != len(listed):
                raise damaged_file(path, f"It is pg_attribute, and lacks columns of relation {table}.")
        return columns

    def _fixed_positions(self, relation: Relation) -> dict[str, int]:
        """Locate the columns before the first one of variable width. In a catalog they are never null."""
        positions, at = {}, 0
        for column in self.columns[relation.oid]:
            if column.length < 0:
                break
            positions[column.name.decode()] = at = at + -at % column.alignment
            at += column.length
        return positions

    def _value(self, stored: bytes | None, column: Column) -> Any:
        if stored is None:
            return None
        if column.length > 0:
            return struct.unpack(f"<{_code(column)}", stored)[0]
        if not _is_pointer(stored, 0):
            return varlena.payload(stored)
        full_size, stored_size, value, table = _POINTER.unpack(stored)
        content = b"".join(chunk for _, chunk in sorted(self._chunks_of(table)[value].items()))
        return varlena.expanded(content) if stored_size & SIZE_MASK < full_size - 4 else content

    def _chunks_of(self, table: int) -> dict[int, dict[int, bytes]]:
        def parse(row: bytes) -> tuple[Any, ...]:
            return *_CHUNK.unpack_from(row, row[T_HOFF]), varlena.payload(row[row[T_HOFF] + _CHUNK.size :])

        if table not in self._chunks:
            [path] = [str(toast.path) for toast in self._relations if toast.oid == table]
            chunks = self._chunks.setdefault(table, {})
            for value, number, chunk in parsed_rows(self._directory, path, parse):
                chunks.setdefault(value, {})[number] = chunk
        return self._chunks[table]


def _code(column: Column) -> str:
    return _NUMBER_CODES.get(column.length, f"{column.length}s")


def _is_pointer(data: bytes, at: int) -> bool:
    return data[at] == 1


def _split(row: bytes, end: int, columns: list[Column]) -> list[bytes | None]:
    """Cut out the stored value of each column. `end` is where the value before the first of them ends."""
    values: list[bytes | None] = []
    for column in columns:
        if not has_value(row, column.number - 1):
            values.append(None)
            continue
        if column.length > 0:
            start = end + -end % column.alignment
            end = start + column.length
        elif _is_pointer(row, end):
            start, end = end, end + _POINTER.size
        else:
            start, end = varlena.value_span(row, end, column.alignment)
        values.append(row[start:end])
    return values
