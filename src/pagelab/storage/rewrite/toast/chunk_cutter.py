"""Cuts sorted pieces of values into rows with chunks of the new size.

A TOAST value must be whole, and is kept only if a row points at it. A large object may have holes, which read
as zeros, and its length is the end of its last chunk, even an empty one.
"""

from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage.format.compression import expand
from pagelab.storage.format.heap_tuple import HEAP_HASVARWIDTH, T_HOFF, T_INFOMASK, T_INFOMASK2, T_XMIN
from pagelab.storage.format.items import item
from pagelab.storage.format.page import aligned
from pagelab.storage.format.tuple_values import VARLENA_HEADER_BYTES
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import (
    Bytes,
    Integers,
    copy_bytes,
    fill_bytes,
    load_u32,
    store_u8,
    store_u16,
    store_u32,
)
from pagelab.storage.rewrite.toast.chunk_records import (
    CHUNK_COLUMNS,
    CHUNK_KEY_BYTES,
    FIRST_CHUNK,
    HEADER_BYTES,
    NOTE,
    NUMBER,
    POINTER,
    SIZE,
    UNCOMPRESSED,
    VALUE_ID,
)
from pagelab.storage.visibility.transaction_status import FROZEN_XID

# The cutter's state: the value being read, the chunk being filled, and the rows made so far.
VALUE, EXPECTED, RECEIVED, NEXT_NUMBER, POINTER_BLOCK = range(5)
CHUNK_VALUE, CHUNK_NUMBER, FILLED, ROWS, USED = range(5, 10)
UNCLAIMED = 10  # The number of chunks that no row points at.
STATE_LENGTH = 11
NOTHING = -1

# Why a call returned.
DONE, FULL, INCOMPLETE, DAMAGED, TOO_LONG = range(5)

ROOM_FOR_A_RECORD = 64 << 10  # The rows that the largest piece makes at the smallest size.
SHORTEST_ROW_BYTES = 40

_BYTES_START = ROW_HEADER_BYTES + CHUNK_KEY_BYTES + VARLENA_HEADER_BYTES
LAST_CHUNK_NUMBER = 2**31 - 1


@kernel
def cut_toast(
    records: Bytes, bounds: Integers, state: Integers, chunk: Bytes, data: Bytes, rows: Integers
) -> tuple[int, int]:
    """`chunk` has the new chunk size. Returns why it stopped, and how many records it took."""
    for index in range(len(bounds) - 1):
        if state[USED] + ROOM_FOR_A_RECORD > len(data):
            return FULL, index
        at = bounds[index]
        value, number, size = _header(records, at)
        if value != state[VALUE]:
            if state[RECEIVED] != state[EXPECTED]:
                return INCOMPLETE, index
            if number == POINTER:
                state[VALUE], state[EXPECTED], state[RECEIVED] = value, size, 0
                state[NEXT_NUMBER], state[POINTER_BLOCK] = FIRST_CHUNK, load_u32(records, at + NOTE)
            else:
                state[UNCLAIMED] += 1
        elif number == POINTER:
            if size != state[EXPECTED]:
                return INCOMPLETE, index
        elif number != state[NEXT_NUMBER] or load_u32(records, at + NOTE) != UNCOMPRESSED:
            return INCOMPLETE, index
        else:
            _put(
                state,
                state[RECEIVED],
                records[at + HEADER_BYTES : bounds[index + 1]],
                size,
                chunk,
                data,
                rows,
            )
            state[RECEIVED] += size
            state[NEXT_NUMBER] += 1
    return DONE, len(bounds) - 1


@kernel
def cut_large_objects(
    records: Bytes,
    bounds: Integers,
    state: Integers,
    chunk: Bytes,
    data: Bytes,
    rows: Integers,
    old_chunk: Bytes,
) -> tuple[int, int]:
    """As `cut_toast`. `old_chunk` has the old chunk size, and is room to expand one in."""
    for index in range(len(bounds) - 1):
        if state[USED] + ROOM_FOR_A_RECORD > len(data):
            return FULL, index
        at = bounds[index]
        value, number, size = _header(records, at)
        payload, note = records[at + HEADER_BYTES : bounds[index + 1]], load_u32(records, at + NOTE)
        is_repeated = value == state[VALUE] and number < state[NEXT_NUMBER]
        state[VALUE], state[NEXT_NUMBER] = value, number + 1
        if note != UNCOMPRESSED and len(payload):
            if not expand(note - 1, payload, old_chunk[:size]):
                return DAMAGED, index
            payload = old_chunk[:size]
        position = (number - FIRST_CHUNK) * len(old_chunk)
        if is_repeated:
            return DAMAGED, index
        if position + size >= LAST_CHUNK_NUMBER * len(chunk):
            return TOO_LONG, index
        _put(state, position, payload, size, chunk, data, rows)
    return DONE, len(bounds) - 1


@inline
def _header(records: Bytes, at: int) -> tuple[int, int, int]:
    return load_u32(records, at + VALUE_ID), load_u32(records, at + NUMBER), load_u32(records, at + SIZE)


@inline
def _put(
    state: Integers, position: int, payload: Bytes, size: int, chunk: Bytes, data: Bytes, rows: Integers
) -> None:
    """An empty payload stands for `size` bytes that only a count is wanted of."""
    done = 0
    while True:
        number, within = divmod(position + done, len(chunk))
        if state[CHUNK_VALUE] != state[VALUE] or state[CHUNK_NUMBER] != number:
            end_chunk(state, chunk, data, rows)
            state[CHUNK_VALUE], state[CHUNK_NUMBER], state[FILLED] = state[VALUE], number, 0
        taken = min(size - done, len(chunk) - within)
        fill_bytes(chunk, state[FILLED], within - state[FILLED], 0)
        if len(payload):
            copy_bytes(chunk, within, payload, done, taken)
        state[FILLED], done = within + taken, done + taken
        if done == size:
            return


@kernel
def end_chunk(state: Integers, chunk: Bytes, data: Bytes, rows: Integers) -> None:
    if state[CHUNK_VALUE] == NOTHING:
        return
    row, length = state[USED], _BYTES_START + state[FILLED]
    fill_bytes(data, row, ROW_HEADER_BYTES, 0)
    store_u32(data, row + T_XMIN, FROZEN_XID)
    store_u16(data, row + T_INFOMASK2, CHUNK_COLUMNS)
    store_u16(data, row + T_INFOMASK, HEAP_HASVARWIDTH)
    store_u8(data, row + T_HOFF, ROW_HEADER_BYTES)
    store_u32(data, row + ROW_HEADER_BYTES, state[CHUNK_VALUE])
    store_u32(data, row + ROW_HEADER_BYTES + 4, state[CHUNK_NUMBER])
    store_u32(data, row + ROW_HEADER_BYTES + CHUNK_KEY_BYTES, state[FILLED] + VARLENA_HEADER_BYTES << 2)
    copy_bytes(data, row + _BYTES_START, chunk, 0, state[FILLED])
    rows[state[ROWS]] = item(row, length)
    state[ROWS] += 1
    state[USED] += aligned(length)
    state[CHUNK_VALUE] = NOTHING
