"""Finds the B-tree entries that are too long for another block size."""

from collections.abc import Sequence

from pagelab.geometry import Geometry
from pagelab.storage.format import btree, tuple_values
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, locate_entry_values
from pagelab.storage.format.items import item_length, item_position
from pagelab.storage.format.page import item_fits, line_pointer, line_pointer_count, lp_len, lp_off
from pagelab.storage.format.tid import OFFSET_BITS, load_tid
from pagelab.storage.format.tuple_values import NULL, ROLE, SIZE_MASK, VARLENA, VARLENA_HEADER_BYTES, Column
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u16, load_u32
from pagelab.storage.rewrite.tid_map import GONE


def is_compressible(column: Column) -> bool:
    return column.length == VARLENA and column.storage in "mx"


def may_expand_too_far(columns: Sequence[Column], old: Geometry, new: Geometry) -> bool:
    """Tell whether a key could outgrow a larger block size, which compresses only longer values."""
    growth = sum(map(is_compressible, columns)) * new.index_compression_bytes
    return new.block_size > old.block_size and old.max_index_entry_bytes + growth > new.max_index_entry_bytes


@kernel
def longest_key(keys: Integers) -> int:
    longest = 0
    for index in range(len(keys)):
        longest = max(longest, item_length(keys[index]))
    return longest


@kernel
def longest_key_on(pages: Bytes) -> int:
    """Return the longest key on checked pages in any order. Dead entries and high keys count too."""
    longest = 0
    for index in range(len(pages)):
        page = pages[index]
        if (
            load_u16(page, len(page) - btree.SPECIAL_BYTES + btree.BTPO_FLAGS)
            & (btree.BTP_LEAF | btree.BTP_DELETED)
            != btree.BTP_LEAF
        ):
            continue
        for offset in range(1, line_pointer_count(page) + 1):
            pointer = line_pointer(page, offset)
            if lp_len(pointer) > longest and item_fits(pointer, ENTRY_HEADER_BYTES, 0, len(page)):
                header, info = load_tid(page, lp_off(pointer)), load_u16(page, lp_off(pointer) + btree.T_INFO)
                is_posting = info & btree.INDEX_ALT_TID_MASK != 0 and header & btree.BT_IS_POSTING != 0
                longest = max(longest, header >> OFFSET_BITS if is_posting else lp_len(pointer))
    return longest


@kernel
def drop_long_entries(
    data: Bytes,
    keys: Integers,
    tids: Integers,
    most_bytes: int,
    layout: Integers,
    values: Integers,
    newly_compressed: tuple[int, int],
) -> tuple[int, int]:
    """Mark the entries that are longer than `most_bytes` as GONE.

    Return how many of them could not fit even after a REINDEX, and the index of the first. A REINDEX would
    try to compress the values whose length is in the range `newly_compressed`.
    """
    unfit, first = 0, -1
    for index in range(len(keys)):
        if tids[index] == GONE or item_length(keys[index]) <= most_bytes:
            continue
        tids[index] = GONE
        if (
            item_length(keys[index])
            - _newly_compressible_bytes(data, keys[index], layout, values, newly_compressed)
            > most_bytes
        ):
            first = first if unfit else index
            unfit += 1
    return unfit, first


@kernel
def count_long_if_expanded(
    data: Bytes,
    keys: Integers,
    tids: Integers,
    most_bytes: int,
    layout: Integers,
    values: Integers,
    no_longer_compressed: tuple[int, int],
) -> tuple[int, int, int]:
    """Count the live entries that the new server could not insert again, with the first's index and length.

    The new server would not compress values whose raw length is in the range `no_longer_compressed`.
    """
    count, first, first_length = 0, -1, 0
    for index in range(len(keys)):
        if tids[index] == GONE or not locate_entry_values(data, keys[index], layout, values):
            continue
        length = item_length(keys[index])
        for column in range(len(layout)):
            at = item_position(values[column])
            if values[column] != NULL and layout[column, ROLE] and tuple_values.is_compressed(data, at):
                full = (load_u32(data, at + VARLENA_HEADER_BYTES) & SIZE_MASK) + VARLENA_HEADER_BYTES
                if no_longer_compressed[0] < full <= no_longer_compressed[1]:
                    length += full - item_length(values[column])
        if length > most_bytes:
            if count == 0:
                first, first_length = index, length
            count += 1
    return count, first, first_length


@inline
def _newly_compressible_bytes(
    data: Bytes, key: int, layout: Integers, values: Integers, lengths: tuple[int, int]
) -> int:
    total = 0
    for column in range(len(layout) if locate_entry_values(data, key, layout, values) else 0):
        value = values[column]
        if (
            value != NULL
            and layout[column, ROLE]
            and not tuple_values.is_compressed(data, item_position(value))
        ):
            length = item_length(tuple_values.content_of(data, value)) + VARLENA_HEADER_BYTES
            total += length if lengths[0] < length <= lengths[1] else 0
    return total
