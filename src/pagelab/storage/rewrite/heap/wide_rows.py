"""Makes rows fit a smaller page: dropped columns become null, and the largest values move out of line.

A row is changed in place, in the reader's buffer. It keeps its place in the order, and nothing is
compressed or expanded.
"""

from pagelab.storage.format import heap_tuple, tuple_values
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.page import aligned
from pagelab.storage.format.tuple_values import (
    ALIGN,
    LENGTH,
    NULL,
    POINTER_BYTES,
    POINTER_HEADER,
    ROLE,
    SIZE_MASK,
    VARLENA,
    VARLENA_HEADER_BYTES,
    Column,
)
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.toast.chunk_records import WHOLE_VALUE, put_record

STAYS, MOVABLE, DROPPED = range(3)  # These are the roles that a column can have.

_MOVED = 1 << 62  # This bit marks the item of a value that moves out of line.


def role_of(column: Column, has_toast_table: bool) -> int:
    if column.is_dropped:
        return DROPPED
    return MOVABLE if has_toast_table and column.length == VARLENA and column.storage != "p" else STAYS


@kernel
def slim_rows(
    data: Bytes,
    rows: Integers,
    layout: Integers,
    most_bytes: int,
    toast_oid: int,
    values: Integers,
    scratch: Bytes,
    records: Bytes,
    bounds: Integers,
    id_positions: Integers,
) -> tuple[int, int]:
    """Shorten the rows that exceed `most_bytes`, and make a sort record of each value moved out of line.

    Return the number of moved values, and the index of a damaged row or -1. The records, and the TOAST
    pointers at `id_positions`, still lack their value IDs. A row that cannot fit keeps its content, and its
    item gets the least length that it could have.
    """
    moved = bounds[0] = 0
    for index in range(len(rows)):
        if item_length(rows[index]) <= most_bytes:
            continue
        row, count = (
            item_position(rows[index]),
            tuple_values.locate_row_values(data, rows[index], layout, values),
        )
        if count < 0:
            return moved, index
        row_values = values[:count]
        length = min(_choose_moves(data, row_values, layout, most_bytes), item_length(rows[index]))
        rows[index] = item(row, length)
        if length > most_bytes:
            continue
        at = _write_header(data, row, row_values, scratch, length)
        for column in range(count):
            at = _start_of(data, row_values[column], layout, column, at)
            if row_values[column] & _MOVED:
                content = _write_pointer(data, row_values[column] - _MOVED, toast_oid, scratch, at)
                bounds[moved + 1] = put_record(records, bounds[moved], 0, WHOLE_VALUE, 0, data, content)
                id_positions[moved] = row + at + tuple_values.VA_VALUEID
                moved += 1
            else:
                raw.copy_bytes(
                    scratch, at, data, item_position(row_values[column]), item_length(row_values[column])
                )
            at += _stored_length(row_values[column])
        raw.copy_bytes(data, row, scratch, 0, length)
    return moved, -1


@kernel
def blank_rows(data: Bytes, rows: Integers, most_bytes: int) -> None:
    """Replace rows that cannot fit by rows without columns, so that a check can go on to the indexes."""
    for index in range(len(rows)):
        if item_length(rows[index]) > most_bytes:
            raw.store_u16(data, item_position(rows[index]) + heap_tuple.T_INFOMASK2, 0)
            rows[index] = item(item_position(rows[index]), most_bytes)


@inline
def _choose_moves(data: Bytes, values: Integers, layout: Integers, most_bytes: int) -> int:
    """Mark the largest values as moved until the row fits, and return the length that it will have."""
    for column in range(len(values)):
        if layout[column, ROLE] == DROPPED:
            values[column] = NULL
    while True:
        length, largest, largest_length = _header_length(values), -1, POINTER_BYTES
        for column in range(len(values)):
            stored = _stored_length(values[column])
            length = _start_of(data, values[column], layout, column, length) + stored
            if layout[column, ROLE] == MOVABLE and stored > largest_length:
                largest, largest_length = column, stored
        if length <= most_bytes or largest < 0:
            return length
        values[largest] |= _MOVED


@inline
def _stored_length(value: int) -> int:
    return POINTER_BYTES if value & _MOVED else item_length(value)


@inline
def _start_of(data: Bytes, value: int, layout: Integers, column: int, at: int) -> int:
    if value == NULL or value & _MOVED:
        return at
    if layout[column, LENGTH] == VARLENA and tuple_values.is_unaligned(data, item_position(value)):
        return at
    alignment: int = layout[column, ALIGN]
    return at + alignment - 1 & -alignment


@inline
def _has_nulls(values: Integers) -> bool:
    for value in values:  # noqa: SIM110  # Numba has no generators to give `any`.
        if value == NULL:
            return True
    return False


@inline
def _header_length(values: Integers) -> int:
    return aligned(heap_tuple.T_BITS + (len(values) + 7 >> 3 if _has_nulls(values) else 0))


@inline
def _write_header(data: Bytes, row: int, values: Integers, scratch: Bytes, length: int) -> int:
    raw.fill_bytes(scratch, 0, length, 0)
    raw.copy_bytes(scratch, 0, data, row, heap_tuple.T_HOFF)
    raw.store_u8(scratch, heap_tuple.T_HOFF, _header_length(values))
    if _has_nulls(values):
        raw.store_u16(
            scratch, heap_tuple.T_INFOMASK, heap_tuple.infomask(scratch, 0) | heap_tuple.HEAP_HASNULL
        )
        for column in range(len(values)):
            at = heap_tuple.T_BITS + (column >> 3)
            raw.store_u8(scratch, at, raw.load_u8(scratch, at) | (values[column] != NULL) << (column & 7))
    else:
        raw.store_u16(
            scratch, heap_tuple.T_INFOMASK, heap_tuple.infomask(scratch, 0) & ~heap_tuple.HEAP_HASNULL
        )
    return _header_length(values)


@inline
def _write_pointer(data: Bytes, value: int, toast_oid: int, row: Bytes, at: int) -> int:
    """Write a TOAST pointer, and return the item that must be stored out of line for it."""
    content = tuple_values.content_of(data, value)
    size_and_method = item_length(content)
    if tuple_values.is_compressed(data, item_position(value)):
        size_and_method = raw.load_u32(data, item_position(content))
    raw.store_u16(row, at, POINTER_HEADER)
    raw.store_u32(row, at + tuple_values.VA_RAWSIZE, (size_and_method & SIZE_MASK) + VARLENA_HEADER_BYTES)
    raw.store_u32(row, at + tuple_values.VA_EXTINFO, item_length(content) | size_and_method & ~SIZE_MASK)
    raw.store_u32(row, at + tuple_values.VA_TOASTRELID, toast_oid)
    raw.store_u16(row, heap_tuple.T_INFOMASK, heap_tuple.infomask(row, 0) | heap_tuple.HEAP_HASEXTERNAL)
    return content
