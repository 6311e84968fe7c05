"""Makes rows fit a smaller page: dropped columns become null, and the largest values move out of line.

A row is changed where it lies, in the reader's buffer. It keeps its place in the order, and nothing is
compressed or expanded.
"""

from pagelab.storage.format.heap_tuple import (
    HEAP_HASEXTERNAL,
    HEAP_HASNULL,
    T_BITS,
    T_HOFF,
    T_INFOMASK,
    T_INFOMASK2,
    infomask,
)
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
    VA_EXTINFO,
    VA_RAWSIZE,
    VA_TOASTRELID,
    VA_VALUEID,
    VARLENA,
    VARLENA_HEADER_BYTES,
    Column,
    content_of,
    is_compressed,
    is_unaligned,
    locate_row_values,
)
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import (
    Bytes,
    Integers,
    copy_bytes,
    fill_bytes,
    load_u8,
    load_u32,
    store_u8,
    store_u16,
    store_u32,
)
from pagelab.storage.rewrite.toast.chunk_records import WHOLE_VALUE, put_record

STAYS, MOVABLE, DROPPED = range(3)  # A column's role.

_MOVED = 1 << 62  # Added to a value's item.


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
    """Each moved value becomes a record; it and the place in `id_positions` still lack the value's id.

    Returns their number, and the index of a damaged row or -1. A row that cannot fit keeps its content, and
    its item gets the least length it could have.
    """
    moved = bounds[0] = 0
    for index in range(len(rows)):
        if item_length(rows[index]) <= most_bytes:
            continue
        row, count = item_position(rows[index]), locate_row_values(data, rows[index], layout, values)
        if count < 0:
            return moved, index
        own = values[:count]
        length = min(_choose_moves(data, own, layout, most_bytes), item_length(rows[index]))
        rows[index] = item(row, length)
        if length > most_bytes:
            continue
        at = _write_header(data, row, own, scratch, length)
        for column in range(count):
            at = _start_of(data, own[column], layout, column, at)
            if own[column] & _MOVED:
                content = _write_pointer(data, own[column] - _MOVED, toast_oid, scratch, at)
                bounds[moved + 1] = put_record(records, bounds[moved], 0, WHOLE_VALUE, 0, data, content)
                id_positions[moved] = row + at + VA_VALUEID
                moved += 1
            else:
                copy_bytes(scratch, at, data, item_position(own[column]), item_length(own[column]))
            at += _stored_length(own[column])
        copy_bytes(data, row, scratch, 0, length)
    return moved, -1


@kernel
def blank_rows(data: Bytes, rows: Integers, most_bytes: int) -> None:
    """Rows of no columns stand in for those that cannot fit, so that a check can go on to the indexes."""
    for index in range(len(rows)):
        if item_length(rows[index]) > most_bytes:
            store_u16(data, item_position(rows[index]) + T_INFOMASK2, 0)
            rows[index] = item(item_position(rows[index]), most_bytes)


@inline
def _choose_moves(data: Bytes, values: Integers, layout: Integers, most_bytes: int) -> int:
    """Returns the length that the row will have."""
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
    if layout[column, LENGTH] == VARLENA and is_unaligned(data, item_position(value)):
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
    return aligned(T_BITS + (len(values) + 7 >> 3 if _has_nulls(values) else 0))


@inline
def _write_header(data: Bytes, row: int, values: Integers, scratch: Bytes, length: int) -> int:
    fill_bytes(scratch, 0, length, 0)
    copy_bytes(scratch, 0, data, row, T_HOFF)
    store_u8(scratch, T_HOFF, _header_length(values))
    if _has_nulls(values):
        store_u16(scratch, T_INFOMASK, infomask(scratch, 0) | HEAP_HASNULL)
        for column in range(len(values)):
            at = T_BITS + (column >> 3)
            store_u8(scratch, at, load_u8(scratch, at) | (values[column] != NULL) << (column & 7))
    else:
        store_u16(scratch, T_INFOMASK, infomask(scratch, 0) & ~HEAP_HASNULL)
    return _header_length(values)


@inline
def _write_pointer(data: Bytes, value: int, toast_oid: int, row: Bytes, at: int) -> int:
    """Returns what must be stored for it."""
    content = content_of(data, value)
    size_and_method = item_length(content)
    if is_compressed(data, item_position(value)):
        size_and_method = load_u32(data, item_position(content))
    store_u16(row, at, POINTER_HEADER)
    store_u32(row, at + VA_RAWSIZE, (size_and_method & SIZE_MASK) + VARLENA_HEADER_BYTES)
    store_u32(row, at + VA_EXTINFO, item_length(content) | size_and_method & ~SIZE_MASK)
    store_u32(row, at + VA_TOASTRELID, toast_oid)
    store_u16(row, T_INFOMASK, infomask(row, 0) | HEAP_HASEXTERNAL)
    return content
