"""Cuts large objects into chunks of the new size, and keeps them compressed.

Each chunk of a large object is compressed by itself. Before the sort, on all threads, the old chunks become
*pieces* that lie within one old chunk and one new one. After it, the pieces of a new chunk are joined
without compressing anything again. So the new size follows from the pieces' headers alone.

A large object may have holes, which read as zeros. It ends with its last chunk, even an empty one.
"""

from pagelab.storage.format import pglz_writer as pglz
from pagelab.storage.format.compression import PGLZ, expand
from pagelab.storage.format.items import item, item_length, item_position
from pagelab.storage.format.pglz_writer import Tail
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, load_u32, store_u32
from pagelab.storage.rewrite.toast import chunk_cutter as cutter
from pagelab.storage.rewrite.toast.chunk_cutter import (
    CHUNK_NUMBER,
    CHUNK_VALUE,
    DAMAGED,
    DONE,
    FILLED,
    FULL,
    NEXT_NUMBER,
    ROOM_FOR_A_RECORD,
    TOO_LONG,
    VALUE,
    header_of,
)
from pagelab.storage.rewrite.toast.chunk_records import (
    FIRST_CHUNK,
    HEADER_BYTES,
    NOTE,
    SIZE,
    UNCOMPRESSED,
    put_record,
)

LAST_CHUNK_NUMBER = 2**31 - 1
RAW_SIZE_BYTES = 4  # A compressed value has its raw size and its method before the stream.
_SHORTEST_COMPRESSED_BYTES = 32

# The cutter's state goes on with the tail of the stream for the chunk being filled, if it has one.
_STREAM_BYTES, _STREAM_ITEMS, _STREAM_CONTROL = range(cutter.STATE_LENGTH, cutter.STATE_LENGTH + 3)
STATE_LENGTH = cutter.STATE_LENGTH + 3


@kernel
def make_pieces(
    chunks: Bytes,
    chunk_bounds: Integers,
    new_bytes: int,
    keeps_payload: bool,
    workspace: tuple[Bytes, Bytes, Bytes],
    pieces: Bytes,
    bounds: Integers,
) -> tuple[int, int, int]:
    """Turn records of old chunks into records of pieces. Return why it stopped, and the numbers of both.

    `workspace` has room for one old chunk, for its stream, and for the compressor. The NOTE of a compressed
    piece packs its stream's number of items and its length.
    """
    old_chunk, stream, scratch = workspace
    step, count = min(len(old_chunk), new_bytes), 0
    bounds[0] = 0
    for index in range(len(chunk_bounds) - 1):
        if bounds[count] + ROOM_FOR_A_RECORD > len(pieces):
            return FULL, index, count
        at = chunk_bounds[index]
        value, number, size = header_of(chunks, at)
        stored, method = chunks[at + HEADER_BYTES : chunk_bounds[index + 1]], load_u32(chunks, at + NOTE) - 1
        position, is_compressed = (number - FIRST_CHUNK) * len(old_chunk), method + 1 != UNCOMPRESSED
        if position + size > LAST_CHUNK_NUMBER * new_bytes:
            return TOO_LONG, index, count
        if is_compressed and not expand(method, stored, old_chunk[:size]):
            return DAMAGED, index, count
        content = old_chunk[:size] if is_compressed else stored
        # The old server has tried to compress every full chunk, and none of the shorter ones.
        may_shrink = is_compressed or size < len(old_chunk)
        for start in range(0, max(size, 1), step):
            piece = content[start : start + step]
            payload, items = piece, 0
            if method == PGLZ and size <= step:
                payload, items = stored, pglz.count_items(stored)
            elif may_shrink and len(piece) >= _SHORTEST_COMPRESSED_BYTES:
                length, new_items, _ = pglz.compress(piece, stream, scratch)
                if length + RAW_SIZE_BYTES < len(piece):
                    payload, items = stream[:length], new_items
            note = item(items, len(payload)) if items else UNCOMPRESSED
            kept = item(0, len(payload) if keeps_payload else 0)
            piece_number = FIRST_CHUNK + (position + start) // step
            bounds[count + 1] = put_record(pieces, bounds[count], value, piece_number, note, payload, kept)
            store_u32(pieces, bounds[count] + SIZE, len(piece))
            count += 1
    return DONE, len(chunk_bounds) - 1, count


@kernel
def join_pieces(
    records: Bytes,
    bounds: Integers,
    state: Integers,
    chunk: Bytes,
    data: Bytes,
    rows: Integers,
    stream: Bytes,
    step: int,
) -> tuple[int, int]:
    """Join sorted pieces of `step` bytes into rows. Return why it stopped, and how many records it took."""
    for index in range(len(bounds) - 1):
        if state[cutter.USED] + ROOM_FOR_A_RECORD > len(data):
            return FULL, index
        at = bounds[index]
        value, number, size = header_of(records, at)
        if value == state[VALUE] and number < state[NEXT_NUMBER]:
            return DAMAGED, index
        state[VALUE], state[NEXT_NUMBER] = value, number + 1
        chunk_number, within = divmod((number - FIRST_CHUNK) * step, len(chunk))
        if state[CHUNK_VALUE] != value or state[CHUNK_NUMBER] != chunk_number:
            end_chunk(state, chunk, data, rows, stream)
            state[CHUNK_VALUE], state[CHUNK_NUMBER], state[FILLED] = value, chunk_number, 0
        payload = records[at + HEADER_BYTES : bounds[index + 1]]
        _add_piece(state, payload, load_u32(records, at + NOTE), within, size, chunk, stream)
    return DONE, len(bounds) - 1


@inline
def _add_piece(
    state: Integers, payload: Bytes, note: int, within: int, size: int, chunk: Bytes, stream: Bytes
) -> None:
    """Add a piece to the chunk, which becomes a stream with its first compressed piece or hole.

    Without a payload the piece is only counted.
    """
    filled, state[FILLED] = state[FILLED], within + size
    tail: Tail = state[_STREAM_BYTES], state[_STREAM_ITEMS], state[_STREAM_CONTROL]
    if note == UNCOMPRESSED:
        copy_bytes(chunk, within, payload, 0, len(payload))
        if not state[_STREAM_ITEMS] and within == filled:
            return
    if not state[_STREAM_ITEMS]:
        tail = pglz.append_literals(stream, tail, chunk[:filled])
    tail = pglz.append_zeros(stream, tail, within - filled)
    if note == UNCOMPRESSED:
        tail = pglz.append_literals(stream, tail, chunk[within : within + size])
    elif len(payload) and size < len(chunk):
        tail = pglz.append_stream(stream, tail, payload, item_position(note))
    else:  # The piece is the whole chunk, or is only counted.
        copy_bytes(stream, 0, payload, 0, len(payload))
        tail = pglz.tail_after(tail, item_length(note), item_position(note))
    state[_STREAM_BYTES], state[_STREAM_ITEMS], state[_STREAM_CONTROL] = tail


@kernel
def end_chunk(state: Integers, chunk: Bytes, data: Bytes, rows: Integers, stream: Bytes) -> None:
    """Make a row of the chunk being filled, if there is one, in the shorter of its two forms."""
    length, size = state[_STREAM_BYTES], state[FILLED]
    state[_STREAM_BYTES] = state[_STREAM_ITEMS] = 0
    if 0 < length < size - RAW_SIZE_BYTES:
        store_u32(chunk, 0, size)  # The method above the size is 0, for pglz.
        copy_bytes(chunk, RAW_SIZE_BYTES, stream, 0, length)
        cutter.add_row(state, chunk[: RAW_SIZE_BYTES + length], True, data, rows)
        return
    if length:
        expand(PGLZ, stream[:length], chunk[:size])
    cutter.end_chunk(state, chunk, data, rows)
