"""Turns the chunks of TOAST values and large objects into records for the external sort.

A record is a header and a payload. Its first eight bytes sort by the value's id, then by the piece's number.
A row's pointer to a TOAST value becomes a record too, which sorts just before the chunks that it expects.
"""

from pagelab.storage.format import faults, heap_tuple, tuple_values
from pagelab.storage.format.compression import LZ4, SIZE_BITS
from pagelab.storage.format.faults import NO_FAULT, fault
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.tuple_values import LENGTH, NULL, SIZE_MASK, VARLENA
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, load_i32, load_u32, store_u32
from pagelab.storage.sort import IntegerKey

NUMBER, VALUE_ID, SIZE, NOTE = 0, 4, 8, 12
HEADER_BYTES = 16
KEY = IntegerKey(signed=False)

# These are values of a record's NUMBER field. Chunks count from FIRST_CHUNK.
POINTER = 0  # Its SIZE is that of the whole value, and its NOTE is the block of the row.
FIRST_CHUNK = WHOLE_VALUE = 1
UNCOMPRESSED = 0  # A chunk's NOTE is this, or one more than its compression method.

CHUNK_COLUMNS = 3  # The id, the number and the bytes.
CHUNK_KEY_BYTES = 8


@inline
def put_record(
    records: Bytes, at: int, value_id: int, number: int, note: int, data: Bytes, payload: int
) -> int:
    """Write a record at `at`, and return where it ends."""
    store_u32(records, at + NUMBER, number)
    store_u32(records, at + VALUE_ID, value_id)
    store_u32(records, at + SIZE, item_length(payload))
    store_u32(records, at + NOTE, note)
    copy_bytes(records, at + HEADER_BYTES, data, item_position(payload), item_length(payload))
    return at + HEADER_BYTES + item_length(payload)


@kernel
def assign_value_ids(
    data: Bytes, id_positions: Integers, records: Bytes, bounds: Integers, ids: Integers
) -> None:
    """Give moved values their ids, in their records and in the pointers to them."""
    for index in range(len(ids)):
        store_u32(data, id_positions[index], ids[index])
        store_u32(records, bounds[index] + VALUE_ID, ids[index])


@kernel
def record_chunks(
    data: Bytes, rows: Integers, most_bytes: int, keeps_payload: bool, records: Bytes, bounds: Integers
) -> int:
    """Make a record of each row of a TOAST table or pg_largeobject. Return a damaged row's index, or -1."""
    bounds[0] = 0
    for index in range(len(rows)):
        row, at = item_position(rows[index]), bounds[index]
        key, end = row + heap_tuple.header_length(data, row), row + item_length(rows[index])
        start = key + CHUNK_KEY_BYTES
        is_whole = (
            heap_tuple.stored_columns(data, row) == CHUNK_COLUMNS
            and not heap_tuple.infomask(data, row) & heap_tuple.HEAP_HASNULL
        )
        if not is_whole or not 0 < tuple_values.varlena_length(data, start, end) == end - start:
            return index
        content, note = tuple_values.content_of(data, item(start, end - start)), UNCOMPRESSED
        size = item_length(content)
        if tuple_values.is_compressed(data, start):
            header = load_u32(data, item_position(content))
            size, note = header & SIZE_MASK, 1 + (header >> SIZE_BITS)
            content = item(item_position(content) + 4, item_length(content) - 4)
        if tuple_values.is_pointer(data, start) or size > most_bytes or load_i32(data, key + 4) < 0:
            return index
        value_id, number = load_u32(data, key), FIRST_CHUNK + load_i32(data, key + 4)
        payload = content if keeps_payload else NULL
        bounds[index + 1] = put_record(records, at, value_id, number, note, data, payload)
        store_u32(records, at + SIZE, size)
    return -1


@kernel
def record_pointers(
    data: Bytes,
    rows: Integers,
    first_block: int,
    block_shift: int,
    layout: Integers,
    toast_oid: int,
    seeks_lz4: bool,
    values: Integers,
    records: Bytes,
    page_faults: Integers,
) -> tuple[int, bool]:
    """Make a record of each TOAST pointer.

    Return their number, and whether a value compressed with lz4 was seen. Rows without pointers are examined
    only with `seeks_lz4`. Damage is noted in `page_faults`.
    """
    count, has_lz4 = 0, False
    for row in rows:
        if not seeks_lz4 and not heap_tuple.infomask(data, item_position(row)) & heap_tuple.HEAP_HASEXTERNAL:
            continue
        page, stored = (
            item_position(row) >> block_shift,
            tuple_values.locate_row_values(data, row, layout, values),
        )
        if stored < 0:
            page_faults[page] = fault(faults.BAD_VALUES, 0)
        for column in range(stored):
            at = item_position(values[column])
            if values[column] == NULL or layout[column, LENGTH] != VARLENA:
                continue
            if tuple_values.is_compressed(data, at):
                has_lz4 |= load_u32(data, at + 4) >> SIZE_BITS == LZ4
            elif tuple_values.is_pointer(data, at) and page_faults[page] == NO_FAULT:
                if load_u32(data, at + tuple_values.VA_TOASTRELID) != toast_oid:
                    page_faults[page] = fault(
                        faults.FOREIGN_POINTER, load_u32(data, at + tuple_values.VA_TOASTRELID)
                    )
                record, size_and_method = count * HEADER_BYTES, load_u32(data, at + tuple_values.VA_EXTINFO)
                put_record(
                    records,
                    record,
                    load_u32(data, at + tuple_values.VA_VALUEID),
                    POINTER,
                    first_block + page,
                    data,
                    NULL,
                )
                store_u32(records, record + SIZE, size_and_method & SIZE_MASK)
                count, has_lz4 = count + 1, has_lz4 | (size_and_method >> SIZE_BITS == LZ4)
    return count, has_lz4
