"""Edits catalog rows as they are copied: relation sizes, freezing horizons, and which indexes are ready."""

import struct
from collections.abc import Iterator

from pagelab.convert.old_cluster.relations import DatabaseSchema, TableGroup
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.pgdata.control import Control
from pagelab.storage import LENGTH_BITS, T_HOFF, Bytes, Integers
from pagelab.storage.rewrite import RowEdit

# These catalogs describe all other relations, so they are written last, in this order.
EDITED_LAST = ("pg_index", "pg_class")

_UINT, _FLOAT = struct.Struct("<I"), struct.Struct("<f")


def horizons(control: Control) -> tuple[int, int]:
    """Return the next transaction and multixact ids. Every row is frozen, so no older id is needed."""
    return control.next_full_xid & 0xFFFFFFFF, max(control.next_multi, 1)


class CatalogEdits:
    def __init__(self, schema: DatabaseSchema, control: Control, log: RelationLog, block_size: int) -> None:
        self._schema, self._ledger, self._block_size = schema, log, block_size
        xid, multixact = horizons(control)
        # VACUUM would discard all commit timestamps from before an advanced horizon.
        self._horizons = None if control.has_commit_timestamps else xid, multixact

    def edit_for(self, group: TableGroup) -> RowEdit | None:
        edits = {"pg_class": self._classes, "pg_database": self._databases, "pg_index": self._indexes}
        return edits.get(group.table.name) if group.table.schema == "pg_catalog" else None

    def _positions(self, catalog: str, *names: str) -> list[int]:
        rows = self._schema.rows
        return [rows.position(catalog, name) for name in names if rows.has_column(catalog, name)]

    def _classes(self, data: Bytes, rows: Integers) -> None:
        pages_at, rows_at, *marked_at = self._positions(
            "pg_class", "relpages", "reltuples", "relallvisible", "relallfrozen"
        )
        horizons_at = self._positions("pg_class", "relfrozenxid", "relminmxid")
        content = data.data
        for at, oid in _starts(data, rows):
            self._advance(content, at, horizons_at)
            relation = self._schema.relations.get(oid)
            size = relation and self._ledger.sizes.get(relation.path)
            if not relation or not size or size.is_rebuilt:
                continue
            blocks = size.new_bytes // self._block_size
            _UINT.pack_into(content, at + pages_at, blocks)
            # Until a table has been counted, the planner does not believe that it is empty, so -1 stays.
            if size.rows or _FLOAT.unpack_from(content, at + rows_at)[0] >= 0:
                _FLOAT.pack_into(content, at + rows_at, size.rows)
            for position in marked_at if relation.kind not in ("index", "sequence") else ():
                _UINT.pack_into(content, at + position, blocks)

    def _databases(self, data: Bytes, rows: Integers) -> None:
        horizons_at = self._positions("pg_database", "datfrozenxid", "datminmxid")
        for at, _ in _starts(data, rows):
            self._advance(data.data, at, horizons_at)

    def _indexes(self, data: Bytes, rows: Integers) -> None:
        """Mark the indexes that were written empty as invalid and not ready, until they are rebuilt."""
        flags_at = self._positions("pg_index", "indisvalid", "indisready")
        for at, oid in _starts(data, rows):
            index = self._schema.relations.get(oid)
            for position in flags_at if index and index.path in self._ledger.unready else ():
                data[at + position] = False

    def _advance(self, content: memoryview, at: int, positions: list[int]) -> None:
        if _UINT.unpack_from(content, at + positions[0])[0]:
            for position, horizon in zip(positions, self._horizons, strict=True):
                if horizon is not None:
                    _UINT.pack_into(content, at + position, horizon)


def _starts(data: Bytes, rows: Integers) -> Iterator[tuple[int, int]]:
    """Yield the position of each row's values, with the OID in its first column."""
    headers = rows >> LENGTH_BITS
    starts = headers + data[headers + T_HOFF]
    return zip(starts.tolist(), data.view("<u4")[starts // _UINT.size].tolist(), strict=True)
