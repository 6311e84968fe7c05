"""Writes a new GIN index: first all keys in order, then the pending list."""

from collections.abc import Callable

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.forks import INIT_FORK
from pagelab.storage.format import gin
from pagelab.storage.format.gin import NO_PAGE
from pagelab.storage.format.page import PD_LOWER, page_lower, page_upper, start_page
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, store_u16
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.destination import require_addressable
from pagelab.storage.rewrite.gin import new_entries as fields
from pagelab.storage.rewrite.gin.new_entries import Batch, add_keys, add_pending
from pagelab.storage.rewrite.gin.new_file import FIRST_BLOCK, LATE_PAGES, NEXT_BLOCK, NewFile, put_page
from pagelab.storage.rewrite.gin.new_tree import PAGES, NewTree, add_level, finish_tree


class NewIndex:
    def __init__(self, context: RewriteContext, path: str) -> None:
        self._context, self._path, size = context, path, context.geometry.block_size
        self._file = NewFile.of(size)
        self._entry_tree, self._posting_tree = NewTree.of(0, size), NewTree.of(gin.GIN_DATA, size)
        self._tail, self._scratch = np.empty((2, size), np.uint8)
        self._state = np.zeros(fields.STATE_LENGTH, np.int64)
        self._state[fields.MOST_ENTRY_BYTES] = gin.most_entry_bytes(size)
        self._state[fields.HEAD] = self._state[fields.TAIL] = NO_PAGE
        _start_tree(self._entry_tree)

    def add_keys(self, batch: Batch) -> Integers:
        """Add keys to the entry tree. Return the TIDs that the next batch must start with."""
        trees = self._entry_tree, self._posting_tree
        self._run(lambda: add_keys(self._state, batch, self._file, *trees, self._scratch))
        return batch.packed_tids[self._state[fields.NEXT_TID] :]

    def add_pending(self, batch: Batch) -> None:
        self._run(lambda: add_pending(self._state, batch, self._file, self._tail, self._scratch))

    def finish(self) -> int:
        """Write the rest, and return the number of blocks."""
        state, file = self._state, self._file
        finish_tree(file, self._entry_tree)
        tail_free_bytes = 0
        if state[fields.TAIL] != NO_PAGE:
            tail_free_bytes = page_upper(self._tail) - page_lower(self._tail)
        blocks = int(file.state[NEXT_BLOCK])
        require_addressable(blocks, self._context.geometry)
        head, tail, pages, rows = state[fields.HEAD : fields.PENDING_ROWS + 1]
        tree_pages = self._entry_tree.state[PAGES], self._posting_tree.state[PAGES]
        keys = state[fields.KEYS_WRITTEN]
        meta = gin.META.pack(head, tail, tail_free_bytes, pages, rows, blocks, *tree_pages, keys, gin.VERSION)
        _put_last_pages(state, file, self._tail, np.frombuffer(meta, np.uint8))
        self._write_window()
        return blocks

    def _run(self, add: Callable[[], bool]) -> None:
        self._state[fields.NEXT_KEY] = self._state[fields.NEXT_TID] = 0
        while not add():
            self._write_window()

    def _write_window(self) -> None:
        file, destination = self._file, self._context.destination
        first, end, late = file.state.tolist()
        require_addressable(end, self._context.geometry)
        if end > first:
            destination.write(self._path, first, file.window[: end - first])
        destination.write_scattered(self._path, file.late_blocks[:late], file.late_pages[:late])
        file.state[FIRST_BLOCK], file.state[LATE_PAGES] = end, 0


def write_init_fork(context: RewriteContext, path: str) -> None:
    """Write the empty index that replaces an unlogged one after a crash."""
    NewIndex(context, path + INIT_FORK).finish()


@kernel
def _start_tree(tree: NewTree) -> None:
    add_level(tree)


@kernel
def _put_last_pages(state: Integers, file: NewFile, page: Bytes, meta: Bytes) -> None:
    """Finish the pending list's tail, which is in `page`, and then the metapage."""
    if state[fields.TAIL] != NO_PAGE:
        flags = gin.GIN_LIST | gin.GIN_LIST_FULLROW
        put_page(file, state[fields.TAIL], page, NO_PAGE, state[fields.TAIL_ROWS], flags)
    start_page(page, gin.SPECIAL_BYTES)
    copy_bytes(page, PAGE_HEADER_BYTES, meta, 0, len(meta))
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + len(meta))
    put_page(file, gin.META_BLOCK, page, NO_PAGE, 0, gin.GIN_META)
