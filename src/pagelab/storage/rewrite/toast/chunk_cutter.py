"""Cuts sorted pieces of TOAST values into rows with chunks of the new size.

A value must be whole, and is kept only if a row points at it.
"""

from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage.format.heap_tuple import HEAP_HASVARWIDTH, T_HOFF, T_INFOMASK, T_INFOMASK2, T_XMIN
from pagelab.storage.format.items import item
from pagelab.storage.format.page import aligned
from pagelab.storage.format.tuple_values import VARLENA_HEADER_BYTES
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.toast import chunk_records
from pagelab.storage.rewrite.toast.chunk_records import (
    CHUNK_COLUMNS,
    CHUNK_KEY_BYTES,
    FIRST_CHUNK,
    POINTER,
    UNCOMPRESSED,
)
from pagelab.storage.visibility.transaction_status import FROZEN_XID

# The cutter's state: the value being read, the chunk being filled, and the rows made so far.
VALUE, EXPECTED, RECEIVED, NEXT_NUMBER, POINTER_BLOCK = range(5)
CHUNK_VALUE, CHUNK_NUMBER, FILLED, ROWS, USED = range(5, 10)
UNCLAIMED = 10  # The number of chunks that no row points at.
STATE_LENGTH = 11
NOTHING = -1

# These are the reasons why the cutting kernels return.
DONE, FULL, INCOMPLETE, DAMAGED, TOO_LONG = range(5)

ROOM_FOR_A_RECORD = 64 << 10  # This holds the rows that the largest old chunk is cut into.
SHORTEST_ROW_BYTES = 40

_BYTES_START = ROW_HEADER_BYTES + CHUNK_KEY_BYTES + VARLENA_HEADER_BYTES
_COMPRESSED_VALUE = 2  # This bit is in the length word of a value that is compressed in line.


@kernel
def cut_toast(
    records: Bytes, bounds: Integers, state: Integers, chunk: Bytes, data: Bytes, rows: Integers
) -> tuple[int, int]:
    """Cut records into chunks as long as `chunk`. Return why it stopped, and how many records it took."""
    for index in range(len(bounds) - 1):
        if state[USED] + ROOM_FOR_A_RECORD > len(data):
            return FULL, index
        at = bounds[index]
        value, number, size = header_of(records, at)
        if value != state[VALUE]:
            if state[RECEIVED] != state[EXPECTED]:
                return INCOMPLETE, index
            if number == POINTER:
                state[VALUE], state[EXPECTED], state[RECEIVED] = value, size, 0
                state[NEXT_NUMBER], state[POINTER_BLOCK] = (
                    FIRST_CHUNK,
                    raw.load_u32(records, at + chunk_records.NOTE),
                )
            else:
                state[UNCLAIMED] += 1
        elif number == POINTER:
            if size != state[EXPECTED]:
                return INCOMPLETE, index
        elif number != state[NEXT_NUMBER] or raw.load_u32(records, at + chunk_records.NOTE) != UNCOMPRESSED:
            return INCOMPLETE, index
        else:
            payload = records[at + chunk_records.HEADER_BYTES : bounds[index + 1]]
            _put(state, state[RECEIVED], payload, size, chunk, data, rows)
            state[RECEIVED] += size
            state[NEXT_NUMBER] += 1
    return DONE, len(bounds) - 1


@inline
def header_of(records: Bytes, at: int) -> tuple[int, int, int]:
    return (
        raw.load_u32(records, at + chunk_records.VALUE_ID),
        raw.load_u32(records, at + chunk_records.NUMBER),
        raw.load_u32(records, at + chunk_records.SIZE),
    )


@inline
def _put(
    state: Integers, position: int, payload: Bytes, size: int, chunk: Bytes, data: Bytes, rows: Integers
) -> None:
    """Append bytes to the value being cut. An empty payload stands for `size` bytes that are only counted."""
    done = 0
    while True:
        number, within = divmod(position + done, len(chunk))
        if state[CHUNK_VALUE] != state[VALUE] or state[CHUNK_NUMBER] != number:
            end_chunk(state, chunk, data, rows)
            state[CHUNK_VALUE], state[CHUNK_NUMBER], state[FILLED] = state[VALUE], number, 0
        taken = min(size - done, len(chunk) - within)
        if len(payload):
            raw.copy_bytes(chunk, within, payload, done, taken)
        state[FILLED], done = within + taken, done + taken
        if done == size:
            return


@kernel
def end_chunk(state: Integers, chunk: Bytes, data: Bytes, rows: Integers) -> None:
    if state[CHUNK_VALUE] != NOTHING:
        add_row(state, chunk[: state[FILLED]], False, data, rows)


@inline
def add_row(state: Integers, content: Bytes, is_compressed: bool, data: Bytes, rows: Integers) -> None:
    """End the chunk being filled with a row that holds `content`."""
    row, length = state[USED], _BYTES_START + len(content)
    length_word = len(content) + VARLENA_HEADER_BYTES << 2 | (_COMPRESSED_VALUE if is_compressed else 0)
    raw.fill_bytes(data, row, ROW_HEADER_BYTES, 0)
    raw.store_u32(data, row + T_XMIN, FROZEN_XID)
    raw.store_u16(data, row + T_INFOMASK2, CHUNK_COLUMNS)
    raw.store_u16(data, row + T_INFOMASK, HEAP_HASVARWIDTH)
    raw.store_u8(data, row + T_HOFF, ROW_HEADER_BYTES)
    raw.store_u32(data, row + ROW_HEADER_BYTES, state[CHUNK_VALUE])
    raw.store_u32(data, row + ROW_HEADER_BYTES + 4, state[CHUNK_NUMBER])
    raw.store_u32(data, row + ROW_HEADER_BYTES + CHUNK_KEY_BYTES, length_word)
    raw.copy_bytes(data, row + _BYTES_START, content, 0, len(content))
    rows[state[ROWS]] = item(row, length)
    state[ROWS] += 1
    state[USED] += aligned(length)
    state[CHUNK_VALUE] = NOTHING
