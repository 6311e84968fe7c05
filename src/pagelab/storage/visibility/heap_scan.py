"""Scans a batch of heap pages, finds the state of every line pointer, and counts the rows."""

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import ROW_HEADER_BYTES, Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.faults import NO_FAULT, at_offset, fault, fault_kind
from pagelab.storage.format.heap_tuple import (
    HEAP_XMAX_INVALID,
    T_CTID_OFFSET,
    header_length,
    is_heap_only,
    is_hot_updated,
)
from pagelab.storage.format.page import (
    ALIGNMENT,
    LP_DEAD,
    LP_NORMAL,
    LP_REDIRECT,
    Faults,
    is_new,
    item_fits,
    line_pointer,
    line_pointer_count,
    lp_flags,
    lp_len,
    lp_off,
    page_lower,
    page_special,
    page_upper,
)
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, fill_bytes, load_u8, load_u16, store_u8
from pagelab.storage.visibility.slru import Logs
from pagelab.storage.visibility.transaction_status import UNKNOWN_XID, History
from pagelab.storage.visibility.tuple_state import (
    DEAD_POINTER,
    DELETED,
    LIVE,
    PENDING,
    RECENTLY_DELETED,
    REDIRECT,
    ROLLED_BACK,
    UNUSED,
    deleting_xid,
    inserting_xid,
    insertion_stamp,
    tuple_state,
)

Counts = NDArray[np.int64]

# The columns of a page's counts.
LIVE_ROWS, PENDING_ROWS, DEAD_ROWS, DEAD_ITEMS, FREE_BYTES = range(5)
COUNT_COLUMNS = 5

# This bit in a state says that pruning would leave the line pointer dead, for VACUUM to collect.
DEAD_ITEM = 0x80


@kernel
def scan_pages(
    pages: Bytes,
    special_bytes: int,
    horizon: int,
    history: History,
    logs: Logs,
    geometry: Geometry,
    states: Bytes,
    counts: Counts,
    page_faults: Faults,
    is_retry: bool,
) -> None:
    """Fill `states[page, offset]` and `counts[page]`, or put a fault in `page_faults` and count nothing.

    `page_faults` comes from `check_pages`. A retry scans only the pages that wanted a log segment.
    """
    if not is_retry:
        fill_bytes(states, 0, states.size, UNUSED)
    for index in range(len(pages)):
        if is_retry:
            if fault_kind(page_faults[index]) != faults.LOG_SEGMENT_WANTED:
                continue
            page_faults[index] = NO_FAULT
        page, page_states, page_counts = pages[index], states[index], counts[index]
        if page_faults[index] == NO_FAULT and not is_new(page):
            result = _layout_fault(page, special_bytes, geometry)
            if result == NO_FAULT:
                result = _scan_page(page, horizon, history, logs, geometry, page_states, page_counts)
            page_faults[index] = result
            if result == NO_FAULT:
                continue
        fill_bytes(page_counts, 0, 8 * COUNT_COLUMNS, 0)


@inline
def _layout_fault(page: Bytes, special_bytes: int, geometry: Geometry) -> int:
    if geometry.block_size - page_special(page) != special_bytes:
        return fault(faults.BAD_SPECIAL_AREA, geometry.block_size - page_special(page))
    if line_pointer_count(page) > geometry.max_rows_per_page:
        return fault(faults.TOO_MANY_LINE_POINTERS, line_pointer_count(page))
    return NO_FAULT


@inline
def _scan_page(
    page: Bytes, horizon: int, history: History, logs: Logs, geometry: Geometry, states: Bytes, counts: Counts
) -> int:
    last_offset, upper, special = line_pointer_count(page), page_upper(page), page_special(page)
    live = pending = dead = redirects = 0
    live_stamp = -1  # Neighbours often come from one transaction, and then need no pg_xact lookup.
    for offset in range(1, last_offset + 1):
        pointer = line_pointer(page, offset)
        if lp_flags(pointer) == LP_NORMAL:
            state = _storage_fault(page, pointer, upper, special)
            if state == NO_FAULT:
                stamp, state = insertion_stamp(page, lp_off(pointer)), LIVE
                if stamp != live_stamp:
                    state = tuple_state(page, lp_off(pointer), horizon, history, logs, geometry)
                    if state == LIVE and stamp & HEAP_XMAX_INVALID:
                        live_stamp = stamp
            if state < 0:
                return at_offset(state, offset)
        elif lp_flags(pointer) == LP_DEAD:
            state = DEAD_POINTER
        else:
            state = REDIRECT if lp_flags(pointer) == LP_REDIRECT else UNUSED
        store_u8(states, offset, state)
        if state == LIVE:
            live += 1
        else:
            pending += state == PENDING
            dead += state >= DEAD_POINTER
            redirects += state == REDIRECT
    dead_items = _mark_dead_items(page, history, logs, geometry, states) if dead or redirects else 0
    counts[LIVE_ROWS], counts[PENDING_ROWS], counts[DEAD_ROWS] = live, pending, dead
    counts[DEAD_ITEMS], counts[FREE_BYTES] = dead_items, upper - page_lower(page)
    return min(dead_items, NO_FAULT)


@inline
def _storage_fault(page: Bytes, pointer: int, upper: int, special: int) -> int:
    if not item_fits(pointer, ROW_HEADER_BYTES, upper, special):
        return fault(faults.BAD_LINE_POINTER, 0)
    length = header_length(page, lp_off(pointer))
    if not ROW_HEADER_BYTES <= length <= lp_len(pointer) or length % ALIGNMENT:
        return fault(faults.BAD_ROW_HEADER, length)
    return NO_FAULT


@inline
def _mark_dead_items(page: Bytes, history: History, logs: Logs, geometry: Geometry, states: Bytes) -> int:
    """Mark dead line pointers and the roots of wholly dead HOT chains. Return their number, or a fault."""
    marked = 0
    for offset in range(1, line_pointer_count(page) + 1):
        state = load_u8(states, offset)
        if state != REDIRECT and state < DEAD_POINTER:
            continue
        if state != DEAD_POINTER:
            first = offset
            if state == REDIRECT:
                first = lp_off(line_pointer(page, offset))
                if not _holds_heap_only_row(page, first):
                    return at_offset(fault(faults.BAD_REDIRECT, first), offset)
            elif is_heap_only(page, lp_off(line_pointer(page, offset))):
                continue
            end = chain_end(page, first, history, logs, geometry, states)
            if end < 0:
                return at_offset(end, offset)
            if load_u8(states, end) < DELETED:
                continue
        store_u8(states, offset, state | DEAD_ITEM)
        marked += 1
    return marked


@inline
def _holds_heap_only_row(page: Bytes, offset: int) -> bool:
    if not 1 <= offset <= line_pointer_count(page):
        return False
    pointer = line_pointer(page, offset)
    return lp_flags(pointer) == LP_NORMAL and is_heap_only(page, lp_off(pointer))


@inline
def chain_end(
    page: Bytes, offset: int, history: History, logs: Logs, geometry: Geometry, states: Bytes
) -> int:
    """Follow the HOT chain from `offset`, and return the offset of its newest tuple or a fault."""
    for _ in range(line_pointer_count(page)):
        state, row = load_u8(states, offset), lp_off(line_pointer(page, offset))
        if not RECENTLY_DELETED <= state < ROLLED_BACK or not is_hot_updated(page, row):
            return offset
        newer = load_u16(page, row + T_CTID_OFFSET)
        if not _holds_heap_only_row(page, newer):
            return offset
        # Pruning may have given the line pointer to an unrelated row.
        updater = deleting_xid(page, row, history, logs, geometry)
        if updater != UNKNOWN_XID and updater != inserting_xid(page, lp_off(line_pointer(page, newer))):
            return offset
        offset = newer
    return fault(faults.CHAIN_LOOP, 0)
