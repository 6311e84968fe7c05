"""Lays out frozen rows on new heap pages. A plan is made from their lengths first, and then filled in."""

import numpy as np

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES, Geometry
from pagelab.storage.format import heap_tuple
from pagelab.storage.format.items import item_length, item_position
from pagelab.storage.format.page import (
    PD_ALL_VISIBLE,
    PD_FLAGS,
    PD_LOWER,
    PD_UPPER,
    aligned,
    set_line_pointer,
    start_page,
)
from pagelab.storage.format.tid import OFFSET_BITS, store_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, store_u16, store_u64
from pagelab.storage.rewrite.tid_map import RowCounts

_CONTENT_BITS = 0x000F  # The infomask bits that describe the tuple's data, not its transactions.
_CATEGORY_BITS = 8
_EMPTY_CATEGORY = 255


@kernel
def plan_pages(rows: Integers, reserved_bytes: int, geometry: Geometry, page_rows: RowCounts) -> int:
    """Put each page's number of rows in `page_rows`, and count the pages. Each row must fit an empty page."""
    pages = room = on_page = 0
    for row in rows:
        needed = aligned(item_length(row)) + LINE_POINTER_BYTES
        if needed + reserved_bytes > room or on_page == geometry.max_rows_per_page:
            pages, room, on_page = pages + 1, geometry.block_size - PAGE_HEADER_BYTES, 0
        room, on_page = room - needed, on_page + 1
        page_rows[pages - 1] = on_page
    return pages


@kernel
def fill_pages(
    data: Bytes,
    rows: Integers,
    page_rows: RowCounts,
    first_block: int,
    geometry: Geometry,
    pages: Bytes,
    categories: Bytes,
) -> int:
    """Fill a page and its free space category for each of `page_rows`. Return the number of rows used."""
    taken = 0
    for index in range(len(page_rows)):
        page, count, upper = pages[index], int(np.int64(page_rows[index])), geometry.block_size
        start_page(page, 0)
        for offset in range(1, count + 1):
            length = item_length(rows[taken])
            upper -= aligned(length)
            copy_bytes(page, upper, data, item_position(rows[taken]), length)
            freeze(page, upper, first_block + index << OFFSET_BITS | offset)
            set_line_pointer(page, offset, upper, length)
            taken += 1
        lower = PAGE_HEADER_BYTES + count * LINE_POINTER_BYTES
        store_u16(page, PD_FLAGS, PD_ALL_VISIBLE)
        store_u16(page, PD_LOWER, lower)
        store_u16(page, PD_UPPER, upper)
        free = max(upper - lower - LINE_POINTER_BYTES, 0) if count < geometry.max_rows_per_page else 0
        categories[index] = min(free >> geometry.block_shift - _CATEGORY_BITS, _EMPTY_CATEGORY - 1)
    return taken


@inline
def freeze(page: Bytes, row: int, tid: int) -> None:
    """Freeze a tuple. As in VACUUM FREEZE, xmin is kept, since applications and commit timestamps use it."""
    store_u64(page, row + heap_tuple.T_XMAX, 0)  # This clears the command id too.
    store_tid(page, row + heap_tuple.T_CTID, tid)
    store_u16(page, row + heap_tuple.T_INFOMASK2, heap_tuple.stored_columns(page, row))
    store_u16(
        page,
        row + heap_tuple.T_INFOMASK,
        heap_tuple.infomask(page, row) & _CONTENT_BITS
        | heap_tuple.HEAP_XMIN_FROZEN
        | heap_tuple.HEAP_XMAX_INVALID,
    )


@kernel
def list_tids(page_rows: RowCounts, first_block: int, tids: Integers) -> None:
    count = 0
    for index in range(len(page_rows)):
        for offset in range(1, np.int64(page_rows[index]) + 1):
            tids[count] = first_block + index << OFFSET_BITS | offset
            count += 1
