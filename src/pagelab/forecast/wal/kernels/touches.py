"""Notes which slices of which pages a checkpoint cycle changes.

The server logs a page's image with the first change after a checkpoint. The image says how many items the
page has, and most records name their item, so each change has a place in its page.
"""

from typing import Any

from pagelab.forecast.wal.kernels import records, tables
from pagelab.forecast.wal.kernels.page_images import (
    describe_page,
    has_row_bit,
    image_lsn,
    row_in_image,
    set_row_bit,
)
from pagelab.forecast.wal.kernels.records import Rows, u16_at, u32_at
from pagelab.forecast.wal.kernels.tables import NONE, SLICES, page_key, scrambled, slot_of
from pagelab.forecast.wal.kernels.wide_values import note_posting_change, note_row
from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage import Bytes, inline, kernel

_HEAP_OPERATION_MASK = 0x70
_HEAP_INSERT, _HEAP_UPDATE, _HEAP_HOT_UPDATE, _HEAP_CONFIRM, _HEAP_INPLACE = 0x00, 0x20, 0x40, 0x50, 0x70
_HEAP2_VACUUM, _HEAP2_FREEZE, _HEAP2_VISIBLE, _HEAP2_MULTI_INSERT, _HEAP2_LOCK = 0x20, 0x30, 0x40, 0x50, 0x60
_HEAP2_VACUUM_CLEANUP = 0x30  # From PostgreSQL 17, it replaces _HEAP2_VACUUM.
_OLD_OFFSET, _NEW_OFFSET = 4, 12  # These are places in the main data of a heap record.
_LOGGED_ROW_HEADER_BYTES = 6
_BTREE_INSERT_LEAF, _BTREE_SPLIT_L, _BTREE_SPLIT_R, _BTREE_INSERT_POST = 0x00, 0x30, 0x40, 0x50
_BTREE_DEDUP, _BTREE_DELETE, _BTREE_VACUUM = 0x60, 0x70, 0xC0
_GIN_CREATE_TREE, _GIN_INSERT, _GIN_SPLIT, _GIN_VACUUM_PAGE = 0x10, 0x20, 0x30, 0x40
_GIN_IS_DATA, _GIN_IS_LEAF = 0x1, 0x2
_GIN_ENTRY_AT = 4


@kernel
def note_references(
    content: Bytes,
    expanded: Bytes,
    references: Rows,
    pages: Rows,
    page_slots: Rows,
    relations: Rows,
    relation_slots: Rows,
    states: Rows,
) -> int:
    """Note references up to the first that shows a checkpoint, and return how many were noted.

    Compressed images lie in `expanded`. The tables must have room for a new row from every reference.
    """
    state = states[0]
    for index in range(len(references)):
        reference = references[index]
        source = content if reference["method"] == records.UNCOMPRESSED else expanded
        image = source[reference["image_at"] : reference["image_at"] + reference["image_bytes"]]
        if reference["block_id"] == records.NO_BLOCK or _shows_checkpoint(reference, image, state):
            return index

        slot = slot_of(reference["relation"], relation_slots, relations)
        if relation_slots[slot] == NONE:
            relation_slots[slot] = state["relations"]
            state["relations"] += 1
        number = int(relation_slots[slot])
        relation = relations[number]
        _count(reference, relation)

        main = content[reference["main_at"] : reference["main_at"] + reference["main_bytes"]]
        data = content[reference["data_at"] : reference["data_at"] + reference["data_bytes"]]
        _note_values(reference, main, data, image, number, relation, state)
        page = _find_page(reference, image, number, relation, pages, page_slots, state)
        if page == NONE or reference["fork"] != 0:
            continue
        entry = pages[page]
        if reference["manager"] == records.HEAP or reference["manager"] == records.HEAP2:
            _touch_heap(reference, main, data, entry, relation, state)
        elif reference["manager"] == records.BTREE:
            left = references[max(index - 1, 0)]["block"]
            left_page = int(page_slots[slot_of(page_key(number, 0, left), page_slots, pages)])
            _touch_btree(reference, main, data, entry, pages, left_page)
        elif reference["manager"] == records.GIN:
            _touch_gin(reference, main, data, entry, relation)
        elif reference["manager"] == records.XLOG:
            _touch_somewhere(reference, entry, relation)
        else:
            entry["slices"] |= _random_slice(reference["position"])
    return len(references)


@inline
def _shows_checkpoint(reference: Any, image: Bytes, state: Any) -> bool:
    """Tell whether this is an image of a page that has changed during the cycle, so a new one has begun.

    Before PostgreSQL 17 no record marks the start of a checkpoint; only the one at its end says where.
    """
    is_never_forced = records.HEAP2 <= reference["manager"] <= records.BTREE
    is_first_touch = len(image) > 0 and is_never_forced and reference["is_applied"] and reference["fork"] == 0
    return bool(is_first_touch and image_lsn(image) > state["cycle_lsn"])


@inline
def _count(reference: Any, relation: Any) -> None:
    relation["key"], relation["tablespace"] = reference["relation"], reference["tablespace"]
    relation["references"] += 1
    relation["record_bytes"] += reference["record_bytes"]
    relation["image_bytes"] += reference["image_bytes"]
    relation["stored_bytes"] += reference["stored_bytes"]
    if reference["fork"] == 0:
        relation["blocks"] = max(relation["blocks"], reference["block"] + 1)


@inline
def _find_page(
    reference: Any, image: Bytes, number: int, relation: Any, pages: Rows, slots: Rows, state: Any
) -> int:
    """Return the page's row, which its image or its initialization creates. Without either, return NONE."""
    manager, operation = reference["manager"], reference["operation"]
    key = page_key(number, reference["fork"], reference["block"])
    slot = slot_of(key, slots, pages)
    is_forced = not reference["is_applied"] or (manager == records.XLOG and operation == records.XLOG_FPI)
    is_forced |= manager == records.GIN and _GIN_SPLIT <= operation <= _GIN_VACUUM_PAGE
    if is_forced or slots[slot] != NONE:
        relation["forced_bytes"] += len(image)
    if slots[slot] != NONE:
        return int(slots[slot])
    if len(image) == 0 and not reference["will_init"]:
        needs_no_image = manager == records.HEAP2 and operation == _HEAP2_VISIBLE
        relation["unplaced_references"] += not needs_no_image
        return NONE

    page = slots[slot] = state["pages"]
    state["pages"] += 1
    entry = pages[page]
    entry["key"], entry["position"], entry["kind"] = key, reference["position"], tables.FIXED_PAGE
    entry["left"], entry["right"] = NONE, NONE
    entry["origin"], entry["low"], entry["high"] = page, 0.0, 1.0
    if len(image) > 0 and not is_forced:
        entry["image_bytes"], entry["stored_bytes"] = len(image), reference["stored_bytes"]
        entry["previous_lsn"] = image_lsn(image)
        describe_page(image, state["block_size"], number, reference["fork"], entry)
    return int(page)


@inline
def _note_values(
    reference: Any, main: Bytes, data: Bytes, image: Bytes, number: int, relation: Any, state: Any
) -> None:
    """Note a new row's width, and which TOAST table and index belong to which table."""
    if reference["block_id"] != 0:
        return
    recent, operation = reference["xid"] % len(state["toasting_xids"]), reference["operation"]
    toast = state["toasting_tables"][recent] if state["toasting_xids"][recent] == reference["xid"] else 0
    if reference["manager"] == records.BTREE and operation == _BTREE_INSERT_LEAF and toast:
        relation["indexed_toast"] = toast
    operation &= _HEAP_OPERATION_MASK
    is_update = operation in (_HEAP_UPDATE, _HEAP_HOT_UPDATE)
    if reference["manager"] == records.HEAP2 and operation == _HEAP2_MULTI_INSERT:
        row = data[: len(data) // max(u16_at(main, 2), 1)]
    elif reference["manager"] != records.HEAP or not (is_update or operation == _HEAP_INSERT):
        return
    elif len(data) > 0:
        row = data[_LOGGED_ROW_HEADER_BYTES:]
    else:
        offset = u16_at(main, _NEW_OFFSET if is_update else 0)
        start, end = row_in_image(image, state["block_size"], offset)
        row = image[start + ROW_HEADER_BYTES : end]
    is_chunk = note_row(row, len(data) > 0, relation, state)
    if toast and not is_chunk:
        relation["own_toast"] = toast
    state["toasting_xids"][recent] = reference["xid"]
    state["toasting_tables"][recent] = number + 1 if is_chunk else 0


@inline
def _random_slice(seed: int) -> int:
    return 1 << scrambled(seed) % SLICES


@inline
def _slice_at(fraction: float) -> int:
    return 1 << min(max(int(fraction * SLICES), 0), SLICES - 1)


@inline
def _touch_somewhere(reference: Any, entry: Any, relation: Any) -> None:
    """Note a change that names no item. If the block before had the last such change, this is a scan."""
    if reference["image_bytes"] > 0:
        if reference["block"] == relation["last_unplaced_block"] + 1:
            entry["slices"] = tables.WHOLE_PAGE
        relation["last_unplaced_block"] = reference["block"]


@inline
def _touch_row(entry: Any, offset: int, relation: Any) -> None:
    if has_row_bit(entry["new_rows"], offset):  # The place of this row has been touched already.
        return
    if has_row_bit(entry["hot_rows"], offset) or offset > entry["items"]:
        entry["slices"] |= _random_slice(entry["key"] << 12 | offset)
    elif relation["chunks"] > 0:  # A TOAST chunk would be cut into smaller ones, so all its slices count.
        first, last = _slice_at((offset - 1) / entry["items"]), _slice_at((offset - 0.01) / entry["items"])
        entry["slices"] |= 2 * last - first
    else:
        entry["slices"] |= _slice_at((offset - 0.5) / entry["items"])


@inline
def _add_row(entry: Any, offset: int, relation: Any) -> None:
    _touch_row(entry, offset, relation)
    set_row_bit(entry["new_rows"], offset)


@inline
def _touch_heap(reference: Any, main: Bytes, data: Bytes, entry: Any, relation: Any, state: Any) -> None:
    if entry["image_bytes"] == 0:
        return
    operation = reference["operation"] & _HEAP_OPERATION_MASK
    if reference["manager"] == records.HEAP2:
        second_pass = _HEAP2_VACUUM_CLEANUP if state["has_one_prune_record"] else _HEAP2_VACUUM
        if operation == _HEAP2_MULTI_INSERT:
            for at in range(4, len(main), 2):
                _add_row(entry, u16_at(main, at), relation)
        elif operation == _HEAP2_LOCK:
            _touch_row(entry, u16_at(main, _OLD_OFFSET), relation)
        elif operation == second_pass and len(data) > 0:
            for at in range(2 if state["has_one_prune_record"] else 0, len(data), 2):
                _touch_row(entry, u16_at(data, at), relation)
        elif operation == _HEAP2_FREEZE and not state["has_one_prune_record"]:
            entry["slices"] = tables.WHOLE_PAGE
        else:
            _touch_somewhere(reference, entry, relation)
    elif operation == _HEAP_INSERT:
        _add_row(entry, u16_at(main, 0), relation)
    elif operation in (_HEAP_CONFIRM, _HEAP_INPLACE):
        _touch_row(entry, u16_at(main, 0), relation)
    elif operation not in (_HEAP_UPDATE, _HEAP_HOT_UPDATE) or reference["block_id"] == 1:
        _touch_row(entry, u16_at(main, _OLD_OFFSET), relation)
    elif reference["block_ids"] & 1 << 1:  # The old version is on another page.
        _add_row(entry, u16_at(main, _NEW_OFFSET), relation)
    else:  # At any block size the new version stays on the page of the old one.
        _touch_row(entry, u16_at(main, _OLD_OFFSET), relation)
        set_row_bit(entry["new_rows"], u16_at(main, _NEW_OFFSET))


@inline
def _place_in_origin(entry: Any, offset: float) -> float:
    return float(entry["low"] + (entry["high"] - entry["low"]) * min(offset / max(entry["items"], 1), 1.0))


@inline
def _touch_btree(reference: Any, main: Bytes, data: Bytes, entry: Any, pages: Rows, left_page: int) -> None:
    operation, origin = reference["operation"], pages[entry["origin"]]
    is_logged = reference["image_bytes"] == 0  # An image shows the page after the change.
    if operation in (_BTREE_INSERT_LEAF, _BTREE_INSERT_POST):
        entry["items"] += is_logged
        origin["slices"] |= _slice_at(_place_in_origin(entry, u16_at(main, 0) - 0.5))
    elif _BTREE_SPLIT_L <= operation <= _BTREE_SPLIT_R:
        if reference["block_id"] == 0:
            origin["slices"] |= _slice_at(_place_in_origin(entry, u16_at(main, 6) - 0.5))
        elif reference["block_id"] == 1 and left_page != NONE:
            _divide(pages[left_page], entry, u16_at(main, 4))
        elif (
            reference["block_id"] == 2
        ):  # Smaller pages split more often, and each split changes a neighbour.
            origin["slices"] = tables.WHOLE_PAGE
    elif operation == _BTREE_VACUUM:
        for item in range(min(u16_at(main, 0) + u16_at(main, 2), 4 * SLICES)):
            origin["slices"] |= _random_slice(reference["position"] + item)
        entry["items"] -= u16_at(main, 0) if is_logged else 0
    elif operation == _BTREE_DELETE:
        entry["items"] -= u16_at(main, 4) if is_logged else 0
    elif operation == _BTREE_DEDUP:
        for at in range(2, len(data), 4):  # Each interval is its first offset and its number of items.
            entry["items"] -= u16_at(data, at) - 1


@inline
def _divide(left: Any, right: Any, first_right_offset: int) -> None:
    middle = _place_in_origin(left, first_right_offset - 1.0)
    right["origin"], right["low"], right["high"] = left["origin"], middle, left["high"]
    right["items"] = max(left["items"] - first_right_offset + 1, first_right_offset // 9)
    left["high"], left["items"] = middle, first_right_offset


@inline
def _touch_gin(reference: Any, main: Bytes, data: Bytes, entry: Any, relation: Any) -> None:
    if reference["operation"] == _GIN_CREATE_TREE:
        entry["list_bytes"] = u32_at(main, 0)
    elif (
        reference["operation"] == _GIN_INSERT
        and reference["block_id"] == 0
        and u16_at(main, 0) & _GIN_IS_LEAF
    ):
        is_tree = u16_at(main, 0) & _GIN_IS_DATA != 0
        if len(data) > 0:
            list_bytes = entry["list_bytes"] if is_tree else len(data) - _GIN_ENTRY_AT
            note_posting_change(list_bytes, is_tree, len(data), relation)
        if is_tree or len(data) == 0:
            entry["slices"] |= _random_slice(reference["position"])
        else:
            entry["slices"] |= _slice_at(_place_in_origin(entry, u16_at(data, 0) - 0.5))
