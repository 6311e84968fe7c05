"""Counts the values that another block size would store differently: wide rows, TOAST and posting lists."""

from typing import Any

from pagelab.forecast.wal.kernels.records import u32_at
from pagelab.forecast.wal.kernels.tables import CHUNK_SIZES, GIN_ENTRY_LIMITS, TOAST_THRESHOLDS
from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage import Bytes, inline

_CHUNK_SEQ, _CHUNK_LENGTH, _CHUNK_DATA = 4, 8, 12
_MOST_CHUNKS = 1 << 23
_REST_OF_ROW_BYTES = 100  # A guess at what a row holds beside its wide value.
_POSTING_CHANGE_BYTES = 16  # What a record needs to add a TID to a posting tree.


@inline
def note_row(row: Bytes, is_logged: bool, relation: Any, state: Any) -> bool:
    """Count a new row, given without its header, and tell whether it is a TOAST chunk.

    A table is taken for a TOAST table once it gets a first chunk of exactly the full size.
    """
    sequence, chunk_bytes = u32_at(row, _CHUNK_SEQ), len(row) - _CHUNK_DATA
    could_be_chunk = u32_at(row, _CHUNK_LENGTH) == chunk_bytes + 4 << 2 and sequence < _MOST_CHUNKS
    is_first = sequence == 0 and chunk_bytes == state["chunk_bytes"]
    if not could_be_chunk or not (is_first or relation["chunks"] > 0):
        relation["row_bytes"] += len(row)
        for size in range(len(TOAST_THRESHOLDS)):
            if len(row) + ROW_HEADER_BYTES > TOAST_THRESHOLDS[size]:
                relation["wide_row_bytes"][size] += len(row)
        return False

    relation["chunks"] += 1
    relation["chunk_bytes"] += chunk_bytes
    relation["logged_chunk_bytes"] += chunk_bytes if is_logged else 0
    # The value's length is not known yet, so each chunk replaces what was counted for the value so far.
    before = sequence * state["chunk_bytes"]
    for size in range(len(CHUNK_SIZES)):
        is_larger = CHUNK_SIZES[size] > state["chunk_bytes"]
        inline_limit = TOAST_THRESHOLDS[size] - _REST_OF_ROW_BYTES if is_larger else 0
        for value_bytes, sign in ((before, -1), (before + chunk_bytes, 1)):
            if value_bytes <= inline_limit:
                relation["inline_bytes"][size] += sign * value_bytes
            else:
                relation["chunks_at"][size] += sign * -(-value_bytes // CHUNK_SIZES[size])
    return True


@inline
def note_posting_change(list_bytes: int, is_tree: bool, logged_bytes: int, relation: Any) -> None:
    """A GIN list within its entry is logged whole at each change, but one in a tree only by what is added."""
    for size in range(len(GIN_ENTRY_LIMITS)):
        if is_tree and 0 < list_bytes <= GIN_ENTRY_LIMITS[size]:
            relation["record_change"][size] += list_bytes - logged_bytes
        elif not is_tree and list_bytes > GIN_ENTRY_LIMITS[size]:
            relation["record_change"][size] += _POSTING_CHANGE_BYTES - logged_bytes
