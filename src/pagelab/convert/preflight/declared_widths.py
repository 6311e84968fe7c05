"""Estimates lengths from column types alone. The functions named `may_...` err on the long side."""

import math
from collections.abc import Iterable, Sequence

from pagelab.convert.old_cluster.relations import BPCHAR, Index, TableGroup
from pagelab.geometry import ROW_HEADER_BYTES, Geometry
from pagelab.storage import (
    ALIGNMENT,
    ENTRY_HEADER_BYTES,
    NAME_BYTES,
    POINTER_BYTES,
    VARLENA_HEADER_BYTES,
    Column,
    aligned,
)
from pagelab.storage.rewrite import DROPPED, MOVABLE, STAYS, role_of

_VARCHAR, _BIT, _VARBIT, _NUMERIC, _CSTRING = 1043, 1560, 1562, 1700, 2275
_LONGEST_CHARACTER_BYTES = 4
_MOST_PADDING_BYTES = ALIGNMENT - 1
_LONGEST_HEADER_BYTES = 16  # No index entry, numeric or bit string has a longer header.


def may_have_unfit_rows(group: TableGroup, geometry: Geometry) -> bool:
    roles = [role_of(column, group.toast is not None) for column in group.columns]
    kept = (
        column for column, role in zip(group.columns, roles, strict=True) if role not in (DROPPED, MOVABLE)
    )
    pointers = roles.count(MOVABLE) * (POINTER_BYTES + _MOST_PADDING_BYTES)
    return _row_header_bytes(group) + _longest(kept) + pointers > geometry.max_row_bytes


def may_have_unfit_entries(index: Index, geometry: Geometry) -> bool:
    return (
        _LONGEST_HEADER_BYTES + _longest(index.definition.columns) + _MOST_PADDING_BYTES
        > geometry.max_index_entry_bytes
    )


def may_need_toast_table(group: TableGroup, geometry: Geometry) -> bool:
    """Tell whether a table without a TOAST table might get one at the new block size."""
    roles = (role_of(column, has_toast_table=True) for column in group.columns)
    if group.toast or group.table.is_system or MOVABLE not in roles:
        return False
    longest = _row_header_bytes(group) + _longest(one for one in group.columns if not one.is_dropped)
    return longest + _MOST_PADDING_BYTES > geometry.toast_threshold_bytes


def declared_row_bytes(columns: Sequence[Column]) -> int:
    """Return the least that a row takes if it has no null and every value is of its declared width."""
    kept = (column for column in columns if role_of(column, has_toast_table=True) == STAYS)
    return _packed(ROW_HEADER_BYTES, kept)


def declared_entry_bytes(columns: Sequence[Column]) -> int:
    """Return the length of an index entry whose values have their declared widths and do not compress."""
    return aligned(_packed(ENTRY_HEADER_BYTES, columns))


def _packed(length: int, columns: Iterable[Column]) -> int:
    for column in columns:
        if column.type_oid in (BPCHAR, _VARCHAR):
            length += max(column.modifier, 0)  # The typmod counts a header and a byte per character.
        elif column.type_oid in (_BIT, _VARBIT):
            length += max(column.modifier, 0) // 8
        elif column.length > 0:
            length += -length % column.alignment + column.length
    return length


def _row_header_bytes(group: TableGroup) -> int:
    return ROW_HEADER_BYTES + len(group.columns) // 8 + 8


def _longest(columns: Iterable[Column]) -> float:
    return sum(column.alignment - 1 + _longest_value(column) for column in columns)


def _longest_value(column: Column) -> float:
    if column.length > 0:
        return column.length
    if column.type_oid == _CSTRING:  # An index stores a name as a cstring.
        return NAME_BYTES
    if column.modifier < 0:
        return math.inf
    if column.type_oid in (BPCHAR, _VARCHAR):
        return VARLENA_HEADER_BYTES + (column.modifier - VARLENA_HEADER_BYTES) * _LONGEST_CHARACTER_BYTES
    if column.type_oid == _NUMERIC:
        return _LONGEST_HEADER_BYTES + (column.modifier >> 16) // 2
    return _LONGEST_HEADER_BYTES + column.modifier // 8 if column.type_oid in (_BIT, _VARBIT) else math.inf
