"""Builds a B-tree bottom-up from entries that come in order."""

import functools

import numpy as np

from pagelab.errors import Corrupt
from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.files.forks import INIT_FORK
from pagelab.storage.format import btree
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, NO_PAGE
from pagelab.storage.format.items import item
from pagelab.storage.format.page import ALIGNMENT, PD_LOWER, start_page
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, store_u16
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree import new_level as state
from pagelab.storage.rewrite.btree.new_level import Level, add_entries, end_level, open_page
from pagelab.storage.rewrite.btree.pivots import UNREADABLE
from pagelab.storage.rewrite.carried_index import REINDEX_HINT, IndexSize
from pagelab.storage.rewrite.context import WRITE_BYTES, RewriteContext
from pagelab.storage.rewrite.destination import require_addressable

_LEAF_FILLFACTOR, _INNER_FILLFACTOR = 90, 70
_POSTING_SHARE = 10  # A posting list takes at most a tenth of a page.


class TreeBuilder:
    """Writes one new B-tree. The roles in `key_layout` are those of pivots.py."""

    def __init__(
        self,
        context: RewriteContext,
        index: Relation,
        path: str,
        key_layout: Integers,
        *,
        is_unique: bool = True,
        all_equal_image: bool = True,
    ) -> None:
        self._context, self._index, self._path, self._layout = context, index, path, key_layout
        self._all_equal_image = all_equal_image
        self._merges = all_equal_image and not is_unique and index.switch_option("deduplicate_items", True)
        self._levels: list[Level] = []
        self._next_block = 1
        self._entries = 0

    def add(self, data: Bytes, keys: Integers, tids: Integers, live: int | None = None) -> None:
        """Add entries in key order. If some `tids` are GONE, `live` must be the number of the others."""
        live = len(tids) if live is None else live
        if live:
            self._entries += live
            self._add_to(0, data, keys, tids)

    def finish(self) -> IndexSize:
        root, height = NO_PAGE, 0
        while height < len(self._levels):
            level = self._levels[height]
            self._pass_up(height)
            level.state[state.NEXT_FREE_BLOCK] = self._next_block
            if not end_level(level):
                raise _unreadable()
            self._next_block = int(level.state[state.NEXT_FREE_BLOCK])
            self._pass_up(height)
            root, height = int(level.state[state.BLOCK]), height + 1
            if len(self._levels) > 1:
                self._context.destination.write(self._path, root, level.page.reshape(1, -1))
        # Most trees have one leaf or none, and take one write.
        self._write_metapage(
            self._path, root, max(height - 1, 0), *[self._levels[0].page] if height == 1 else []
        )
        if self._index.persistence == "unlogged":
            self._write_metapage(self._path + INIT_FORK, NO_PAGE, 0)
        return IndexSize(self._next_block, self._entries, height)

    def _add_to(self, height: int, data: Bytes, keys: Integers, tids: Integers) -> None:
        if height == len(self._levels):
            self._levels.append(self._new_level(height))
        level = self._levels[height]
        while True:
            level.state[state.NEXT_FREE_BLOCK] = self._next_block
            taken = add_entries(level, data, keys, tids)
            self._next_block = int(level.state[state.NEXT_FREE_BLOCK])
            if taken == UNREADABLE:
                raise _unreadable()
            if taken == len(keys):
                return
            self._pass_up(height)
            keys, tids = keys[taken:], tids[taken:]

    def _pass_up(self, height: int) -> None:
        """Write a level's closed pages, and give their pivots to the level above."""
        level = self._levels[height]
        if not (closed := level.state[state.CLOSED]):
            return
        require_addressable(self._next_block, self._context.geometry)
        self._context.destination.write_scattered(self._path, level.blocks[:closed], level.pages[:closed])
        if height + 1 == len(self._levels):
            no_bound, first_child = np.zeros(ENTRY_HEADER_BYTES, np.uint8), level.blocks[:1] << OFFSET_BITS
            self._add_to(height + 1, no_bound, np.array([item(0, ENTRY_HEADER_BYTES)]), first_child)
        self._add_to(height + 1, level.pivots, level.pivot_keys[:closed], level.pivot_links[:closed])
        level.state[state.CLOSED] = level.state[state.PIVOT_END] = 0

    def _new_level(self, height: int) -> Level:
        size = self._context.geometry.block_size
        fillfactor = (
            _INNER_FILLFACTOR if height else self._index.number_option("fillfactor", _LEAF_FILLFACTOR)
        )
        fields = np.zeros(state.STATE_LENGTH, np.int64)
        fields[state.LEVEL], fields[state.BLOCK] = height, self._next_block
        fields[state.FREE_TARGET] = size * (100 - fillfactor) // 100
        if self._merges and not height:
            fields[state.POSTING_CAP] = (size // _POSTING_SHARE & -ALIGNMENT) - LINE_POINTER_BYTES
        self._next_block += 1
        capacity = 1 if height else WRITE_BYTES // size
        page, held = np.empty((2, size), np.uint8)
        open_page(page, height, NO_PAGE)
        pages, pivots = np.empty((2, capacity, size), np.uint8)
        blocks, keys, links = np.empty((3, capacity), np.int64)
        values = np.empty(2 * len(self._layout), np.int64)
        return Level(fields, page, held, self._layout, values, pages, blocks, pivots.reshape(-1), keys, links)

    def _write_metapage(self, path: str, root: int, level: int, *following: Bytes) -> None:
        content = btree.META.pack(
            btree.MAGIC, btree.VERSION, root, level, root, level, 0, -1.0, self._all_equal_image
        )
        pages = [_metapage(content, self._context.geometry.block_size), *following]
        self._context.destination.write(path, 0, np.array(pages))


@functools.lru_cache
def _metapage(content: bytes, block_size: int) -> Bytes:
    page = np.empty(block_size, np.uint8)
    _fill_metapage(page, np.frombuffer(content, np.uint8))
    return page


@kernel
def _fill_metapage(page: Bytes, content: Bytes) -> None:
    start_page(page, btree.SPECIAL_BYTES)
    copy_bytes(page, PAGE_HEADER_BYTES, content, 0, len(content))
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + len(content))
    store_u16(page, len(page) - btree.SPECIAL_BYTES + btree.BTPO_FLAGS, btree.BTP_META)


def _unreadable() -> Corrupt:
    return Corrupt("an entry does not match the columns of its index", hint=REINDEX_HINT)
