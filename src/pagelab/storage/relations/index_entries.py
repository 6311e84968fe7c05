"""Lists the TIDs in an index, page by page in file order, without following its links.

VACUUM removes a row's entries from every page of every ready index before it frees the row's line pointer.
So each of these TIDs, of a live row or a dead one, must still lead to a line pointer in the table.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import Batch, PageReader
from pagelab.storage.format import btree
from pagelab.storage.format.faults import NO_FAULT
from pagelab.storage.format.page import (
    Faults,
    is_new,
    item_fits,
    line_pointer,
    line_pointer_count,
    lp_len,
    lp_off,
    page_lower,
    page_special,
)
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK, TID_BYTES, load_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u8, load_u16, load_u32
from pagelab.storage.relations.relation import Relation

_BTREE, _HASH, _GIST, _SPGIST, _GIN = range(5)
_METHODS = {"btree": _BTREE, "hash": _HASH, "gist": _GIST, "spgist": _SPGIST, "gin": _GIN}

# For each access method: the size of a page's special area, where its flags are, and what they mean.
_SMALL_SPECIAL_BYTES, _LARGE_SPECIAL_BYTES = 8, 16
_HASH_FLAGS, _HASH_OVERFLOW_OR_BUCKET = 12, 0x3
_GIST_FLAGS, _GIST_LEAF, _GIST_DELETED = 12, 0x1, 0x2
_SPGIST_FLAGS, _SPGIST_LEAF = 0, 0x4
_GIN_FLAGS, _GIN_DATA, _GIN_LEAF, _GIN_DELETED, _GIN_LIST, _GIN_COMPRESSED = 6, 0x1, 0x2, 0x4, 0x10, 0x80

_SPGIST_STATE_MASK, _SPGIST_LIVE, _SPGIST_HEAP_TID = 0x3, 0, 6
_GIN_POSTING_TREE = 0xFFFF  # An entry with this count of TIDs points to a posting tree.
_GIN_COMPRESSED_ENTRY = 1 << 31  # This bit is added to the position of a posting list.
_GIN_FIRST_SEGMENT = PAGE_HEADER_BYTES + 8  # In a posting tree's leaf, it follows the page's right bound.
_GIN_SEGMENT_HEADER_BYTES = 8  # The first TID, and the number of bytes of differences that follow.
_GIN_OFFSET_BITS = 11
_SHORTEST_ENTRY_BYTES = 8


class IndexEntries(NamedTuple):
    tids: Integers
    key_lengths: Integers  # There is one for each TID. It is 0 in a GIN posting tree, which has no keys.


def can_list_entries(index: Relation) -> bool:
    return index.access_method in _METHODS


def entries_of_batch(index: Relation, batch: Batch) -> IndexEntries:
    """List the entries of a batch of the index's pages. Damaged pages are left out."""
    method = _METHODS[str(index.access_method)]
    most = batch.pages.size if method == _GIN else batch.pages.size // TID_BYTES
    entries = IndexEntries(*np.empty((2, most), np.int64))
    count = _list_entries(batch.pages, batch.faults, method, entries)
    return IndexEntries(entries.tids[:count], entries.key_lengths[:count])


def read_entries(directory: DataDirectory, reader: PageReader, index: Relation) -> Iterator[IndexEntries]:
    for extent in directory.forks.find(str(index.path)).extents:
        for batch in reader.batches(extent):
            yield entries_of_batch(index, batch)


@kernel
def _list_entries(pages: Bytes, page_faults: Faults, method: int, entries: IndexEntries) -> int:
    count = 0
    for number in range(len(pages)):
        page = pages[number]
        special_bytes = _SMALL_SPECIAL_BYTES if method >= _SPGIST else _LARGE_SPECIAL_BYTES
        if page_faults[number] != NO_FAULT or is_new(page) or page_special(page) != len(page) - special_bytes:
            continue
        if method == _GIN and _is_posting_tree_leaf(page):
            count = _add_posting_tree_leaf(page, entries, count)
            continue
        for offset in range(_first_entry(page, method), line_pointer_count(page) + 1):
            pointer = line_pointer(page, offset)
            if item_fits(pointer, _SHORTEST_ENTRY_BYTES, 0, page_special(page)):
                count = _add_entry(page, method, lp_off(pointer), lp_len(pointer), entries, count)
    return count


@inline
def _first_entry(page: Bytes, method: int) -> int:
    """Return the offset of the first entry that points into the table, or one past the last offset."""
    special, none = page_special(page), line_pointer_count(page) + 1
    if method == _BTREE:
        flags = load_u16(page, special + btree.BTPO_FLAGS)
        if flags & (btree.BTP_LEAF | btree.BTP_DELETED | btree.BTP_HALF_DEAD) != btree.BTP_LEAF:
            return none
        has_high_key = load_u32(page, special + btree.BTPO_NEXT) != btree.NO_PAGE
        return btree.HIGH_KEY + 1 if has_high_key else btree.HIGH_KEY
    if method == _HASH:
        is_leaf = load_u16(page, special + _HASH_FLAGS) & _HASH_OVERFLOW_OR_BUCKET != 0
    elif method == _GIST:
        is_leaf = load_u16(page, special + _GIST_FLAGS) & (_GIST_LEAF | _GIST_DELETED) == _GIST_LEAF
    elif method == _SPGIST:
        is_leaf = load_u16(page, special + _SPGIST_FLAGS) & _SPGIST_LEAF != 0
    else:
        flags = load_u16(page, special + _GIN_FLAGS)
        is_leaf = flags & (_GIN_DATA | _GIN_DELETED) == 0 and flags & (_GIN_LEAF | _GIN_LIST) != 0
    return 1 if is_leaf else none


@inline
def _add_entry(page: Bytes, method: int, at: int, length: int, entries: IndexEntries, count: int) -> int:
    header = load_tid(page, at)
    if method == _SPGIST:
        is_live = load_u8(page, at) & _SPGIST_STATE_MASK == _SPGIST_LIVE
        if not is_live or length < _SPGIST_HEAP_TID + TID_BYTES:
            return count
        return _add(load_tid(page, at + _SPGIST_HEAP_TID), length, entries, count)
    if method == _BTREE and load_u16(page, at + btree.T_INFO) & btree.INDEX_ALT_TID_MASK:
        return _add_tid_array(
            page, at, length, header >> OFFSET_BITS, header & btree.BT_OFFSET_MASK, entries, count
        )
    if method != _GIN or load_u16(page, page_special(page) + _GIN_FLAGS) & _GIN_LIST:
        return _add(header, length, entries, count)
    start, tids = header >> OFFSET_BITS, header & OFFSET_MASK
    if tids == 0 or tids == _GIN_POSTING_TREE:
        return count
    if start & _GIN_COMPRESSED_ENTRY:
        start -= _GIN_COMPRESSED_ENTRY
        return _add_segment(page, at + start, at + length, start, entries, count)
    return _add_tid_array(page, at, length, start, tids, entries, count)


@inline
def _add_tid_array(
    page: Bytes, at: int, length: int, key_length: int, tids: int, entries: IndexEntries, count: int
) -> int:
    for number in range(tids if key_length + tids * TID_BYTES <= length else 0):
        count = _add(load_tid(page, at + key_length + number * TID_BYTES), key_length, entries, count)
    return count


@inline
def _is_posting_tree_leaf(page: Bytes) -> bool:
    wanted = _GIN_DATA | _GIN_LEAF | _GIN_COMPRESSED
    return load_u16(page, page_special(page) + _GIN_FLAGS) & (wanted | _GIN_DELETED) == wanted


@inline
def _add_posting_tree_leaf(page: Bytes, entries: IndexEntries, count: int) -> int:
    at, end = _GIN_FIRST_SEGMENT, page_lower(page)
    while at + _GIN_SEGMENT_HEADER_BYTES <= end:
        count = _add_segment(page, at, end, 0, entries, count)
        at += _GIN_SEGMENT_HEADER_BYTES + (load_u16(page, at + TID_BYTES) + 1 & -2)
    return count


@inline
def _add_segment(page: Bytes, at: int, limit: int, key_length: int, entries: IndexEntries, count: int) -> int:
    """Decode a segment of a GIN posting list: a TID, then the distances to the next ones, 7 bits a byte."""
    start = at + _GIN_SEGMENT_HEADER_BYTES
    if start > limit:
        return count
    tid = load_tid(page, at)
    count = _add(tid, key_length, entries, count)
    packed, shift = tid >> OFFSET_BITS << _GIN_OFFSET_BITS | tid & OFFSET_MASK, 0
    for position in range(start, min(start + load_u16(page, at + TID_BYTES), limit)):
        byte = load_u8(page, position)
        packed += (byte & 0x7F) << shift
        shift = shift + 7 if byte & 0x80 else 0
        if shift == 0:
            tid = packed >> _GIN_OFFSET_BITS << OFFSET_BITS | packed & (1 << _GIN_OFFSET_BITS) - 1
            count = _add(tid, key_length, entries, count)
    return count


@inline
def _add(tid: int, key_length: int, entries: IndexEntries, count: int) -> int:
    if count == len(entries.tids):  # Only overlapping entries on a damaged page can fill the arrays.
        return count
    entries.tids[count], entries.key_lengths[count] = tid, key_length
    return count + 1
