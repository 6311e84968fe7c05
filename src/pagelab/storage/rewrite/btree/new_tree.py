"""Builds a B-tree bottom-up from entries that come in order."""

import numpy as np

from pagelab.errors import Corrupt
from pagelab.storage.files.forks import INIT_FORK
from pagelab.storage.format import btree
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, NO_PAGE
from pagelab.storage.format.items import item
from pagelab.storage.format.page import PD_LOWER, start_page
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, store_u8, store_u16, store_u32, store_u64
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree import new_level as state
from pagelab.storage.rewrite.btree.new_level import Level, add_entries, end_level, start_level
from pagelab.storage.rewrite.btree.pivots import UNREADABLE
from pagelab.storage.rewrite.carried_index import REINDEX_HINT, IndexSize
from pagelab.storage.rewrite.context import WRITE_BYTES, RewriteContext
from pagelab.storage.rewrite.destination import require_addressable

_LEAF_FILLFACTOR = 90
_MINUS_ONE_AS_DOUBLE = int(np.float64(-1).view(np.int64))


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
        self._merges = all_equal_image and may_merge_entries(index, is_unique=is_unique)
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
        fields = np.empty(state.STATE_LENGTH, np.int64)
        page, held = np.empty((2, size), np.uint8)
        start_level(fields, page, height, self._next_block, leaf_fillfactor(self._index), self._merges)
        self._next_block += 1
        capacity = 1 if height else WRITE_BYTES // size
        pages, pivots = np.empty((2, capacity, size), np.uint8)
        blocks, keys, links = np.empty((3, capacity), np.int64)
        values = np.empty(2 * len(self._layout), np.int64)
        return Level(fields, page, held, self._layout, values, pages, blocks, pivots.reshape(-1), keys, links)

    def _write_metapage(self, path: str, root: int, level: int, *following: Bytes) -> None:
        pages = np.array([np.empty(self._context.geometry.block_size, np.uint8), *following])
        fill_metapage(pages[0], root, level, self._all_equal_image)
        self._context.destination.write(path, 0, pages)


def leaf_fillfactor(index: Relation) -> int:
    return index.number_option("fillfactor", _LEAF_FILLFACTOR)


def may_merge_entries(index: Relation, *, is_unique: bool) -> bool:
    """Tell whether equal keys may share a posting list, provided that the index has `allequalimage`."""
    return not is_unique and index.switch_option("deduplicate_items", True)


@kernel
def fill_metapage(page: Bytes, root: int, level: int, all_equal_image: bool) -> None:
    start_page(page, btree.SPECIAL_BYTES)
    store_u32(page, btree.BTM_MAGIC, btree.MAGIC)
    store_u32(page, btree.BTM_VERSION, btree.VERSION)
    store_u32(page, btree.BTM_ROOT, root)
    store_u32(page, btree.BTM_LEVEL, level)
    store_u32(page, btree.BTM_FASTROOT, root)
    store_u32(page, btree.BTM_FASTLEVEL, level)
    store_u64(page, btree.BTM_LAST_CLEANUP_NUM_HEAP_TUPLES, _MINUS_ONE_AS_DOUBLE)
    store_u8(page, btree.BTM_ALLEQUALIMAGE, all_equal_image)
    store_u16(page, PD_LOWER, btree.META_END)
    store_u16(page, len(page) - btree.SPECIAL_BYTES + btree.BTPO_FLAGS, btree.BTP_META)


def _unreadable() -> Corrupt:
    return Corrupt("an entry does not match the columns of its index", hint=REINDEX_HINT)
