"""Locates the values in a heap or index tuple. Every length is checked against the end of the tuple."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pagelab.storage.format.compression import SIZE_BITS
from pagelab.storage.format.heap_tuple import HEAP_HASNULL, T_BITS, header_length, infomask, stored_columns
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, Integers, load_u8, load_u32

# A *layout* is an array with these fields for each column. The caller decides what the role means.
LENGTH, ALIGN, ROLE = range(3)

MOST_COLUMNS = 1600
VARLENA, CSTRING = -1, -2  # The values of attlen for types of variable length.
NULL = 0  # The item that stands for a null value.
NO_BITMAP = -1
VARLENA_HEADER_BYTES = 4
SIZE_MASK = (1 << SIZE_BITS) - 1

# A pointer to a value in a TOAST table.
POINTER_BYTES = 18
POINTER_HEADER = 0x1201
VA_RAWSIZE, VA_EXTINFO, VA_VALUEID, VA_TOASTRELID = 2, 6, 10, 14


class Column(NamedTuple):
    number: int
    name: bytes  # The name is in the database's encoding.
    type_oid: int
    modifier: int
    length: int
    alignment: int
    storage: str  # attstorage: plain, external, main or extended, as p, e, m or x.
    is_dropped: bool


def layout_of(columns: Sequence[Column], role: Callable[[Column], int]) -> Integers:
    rows = [(column.length, column.alignment, role(column)) for column in columns]
    return np.array(rows, np.int64).reshape(-1, 3)


@inline
def is_pointer(data: Bytes, at: int) -> bool:
    return load_u8(data, at) == 1


@inline
def is_unaligned(data: Bytes, at: int) -> bool:
    """Tell whether the value is a TOAST pointer or has a one-byte header. Neither is aligned."""
    return load_u8(data, at) & 1 != 0


@inline
def is_compressed(data: Bytes, at: int) -> bool:
    return load_u8(data, at) & 3 == 2


@inline
def content_of(data: Bytes, value: int) -> int:
    """Return the bytes that follow the header of an inline varlena, as an item."""
    header = 1 if is_unaligned(data, item_position(value)) else VARLENA_HEADER_BYTES
    return item(item_position(value) + header, item_length(value) - header)


@inline
def varlena_length(data: Bytes, at: int, end: int) -> int:
    """Return the length of a varlena with its header, or 0 if the header is impossible."""
    if at >= end:
        return 0
    if is_unaligned(data, at):
        if not is_pointer(data, at):
            return load_u8(data, at) >> 1
        return POINTER_BYTES if at + 2 <= end and load_u8(data, at + 1) == POINTER_HEADER >> 8 else 0
    length = load_u32(data, at) >> 2 if at + VARLENA_HEADER_BYTES <= end else 0
    shortest = 2 * VARLENA_HEADER_BYTES if is_compressed(data, at) else VARLENA_HEADER_BYTES
    return length if length >= shortest else 0


@inline
def locate_values(data: Bytes, at: int, end: int, bitmap: int, layout: Integers, values: Integers) -> bool:
    """Put an item or NULL in `values` for each column of `layout`. Return False if they overrun `end`."""
    for column in range(len(layout)):
        if bitmap != NO_BITMAP and not load_u8(data, bitmap + (column >> 3)) >> (column & 7) & 1:
            values[column] = NULL
            continue
        length, alignment = layout[column, LENGTH], layout[column, ALIGN]
        # Padding is zero, and an unaligned header never is.
        if length > 0 or (at < end and load_u8(data, at) == 0):
            at = at + alignment - 1 & -alignment
        if length == CSTRING:
            length = 1
            while at + length <= end and load_u8(data, at + length - 1):
                length += 1
        elif length < 0:
            length = varlena_length(data, at, end)
        if length == 0 or at + length > end:
            return False
        values[column] = item(at, length)
        at += length
    return True


@inline
def locate_row_values(data: Bytes, row: int, layout: Integers, values: Integers) -> int:
    """Locate the values of a heap tuple. Return how many columns it stores, or -1 if it is damaged."""
    at = item_position(row)
    count, header = stored_columns(data, at), header_length(data, at)
    has_nulls = infomask(data, at) & HEAP_HASNULL
    if count > len(layout) or (has_nulls and 8 * (header - T_BITS) < count):
        return -1
    bitmap = at + T_BITS if has_nulls else NO_BITMAP
    fits = locate_values(data, at + header, at + item_length(row), bitmap, layout[:count], values)
    return count if fits else -1
