"""Reads an old B-tree's entries in key order.

The sibling links define the order, but following them alone would read one page at a time. So each level is
read in the order that the level above predicts, many pages at once, and a page that the parent does not know
of (an unfinished split or deletion) is fetched when a link leads to it.
"""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from pagelab.storage.files.forks import Extent
from pagelab.storage.files.page_reader import read_ahead, read_blocks
from pagelab.storage.files.read_only import open_read_only
from pagelab.storage.format import btree
from pagelab.storage.format.btree import MAGIC, NO_PAGE, VERSION
from pagelab.storage.format.faults import NO_FAULT, Damage, DamagedBlock, fault_reason, fault_subject
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.kernels.raw import Bytes, Integers, load_u32
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree.entry_limits import longest_key_on
from pagelab.storage.rewrite.btree.old_pages import take_entries
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.destination import runs_of
from pagelab.storage.rewrite.tid_map import KILLED

_MOST_LEVELS = 64
_READ_AHEAD_BYTES = 4 << 20
_FEW_PAGES = 8


class Entries(NamedTuple):
    """Index entries in the thread's buffers. They are valid until the next ones are read."""

    data: Bytes
    keys: Integers
    tids: Integers


class OldTree:
    def __init__(self, context: RewriteContext, index: Relation) -> None:
        self._context, self._index = context, index
        self._block_size = context.source.geometry.block_size
        self._fork = context.source.forks.find(str(index.path))
        self._extents = self._fork.whole()
        if not self._extents:
            self._fail(0, "The index has no metapage.")
        [batch] = context.buffers.reader.sound_batches(self._extents[0].part(0, 1))
        fields = (btree.BTM_MAGIC, btree.BTM_VERSION, btree.BTM_ROOT, btree.BTM_LEVEL)
        magic, version, self._root, self._top = (load_u32(batch.pages[0], at) for at in fields)
        if magic != MAGIC or version > VERSION or self._top > _MOST_LEVELS:
            self._fail(0, "It is not the metapage of a B-tree.")
        self.orders_by_address: bool = version == VERSION
        self.all_equal_image = bool(batch.pages[0, btree.BTM_ALLEQUALIMAGE])
        self.size_bytes = self._fork.blocks * self._block_size
        self._visited = 0

    def longest_key(self) -> int:
        """Return an upper bound on the length of a key, from one pass over the file."""
        longest = 0
        for extent in self._context.batches_of(self._index):
            [batch] = self._context.buffers.reader.sound_batches(extent)
            longest = max(longest, longest_key_on(batch.pages))
            self._context.tick(batch.pages.size)
        return longest

    def entries(self) -> Iterator[Entries]:
        return self._level(0) if self._root != NO_PAGE else iter(())

    def _level(self, level: int) -> Iterator[Entries]:
        sibling = None
        for predicted in self._predictions(level):
            while len(predicted):
                is_expected = sibling is None or sibling == predicted[0]
                if sibling == NO_PAGE:
                    self._fail(int(predicted[0]), "Its parent leads to the page, but no sibling does.")
                entries, taken, sibling = self._read(predicted if is_expected else np.array([sibling]), level)
                predicted = predicted[taken:] if is_expected else predicted
                yield entries
        while sibling:
            entries, _, sibling = self._read(np.array([sibling]), level)
            yield entries

    def _predictions(self, level: int) -> Iterator[Integers]:
        if level == self._top:
            yield np.array([self._root])
            return
        step = _READ_AHEAD_BYTES // self._block_size
        for parents in self._level(level + 1):
            children = (parents.tids & KILLED - 1) >> OFFSET_BITS
            for start in range(0, len(children), step):
                if len(children) > _FEW_PAGES:
                    upcoming = children[start + step if start else 0 : start + 2 * step]
                    read_ahead(self._extents_of(upcoming), self._block_size)
                yield children[start : start + step]

    def _read(self, blocks: Integers, level: int) -> tuple[Entries, int, int]:
        source, buffers = self._context.source, self._context.buffers
        blocks = blocks[: len(buffers.tree_pages)]
        pages = buffers.tree_pages[: len(blocks)]
        self._fetch(blocks, pages)
        has_checksums = source.control.checksum_version != 0
        taken, count, sibling, code = take_entries(
            pages, blocks, level, source.geometry, has_checksums, buffers.keys, buffers.tids
        )
        if code != NO_FAULT:
            self._fail(int(blocks[taken]), fault_reason(code, fault_subject(code)))
        self._visited += taken
        if self._visited >= self._fork.blocks:
            self._fail(int(blocks[0]), "The links between the tree's pages form a loop.")
        return Entries(pages[:taken].reshape(-1), buffers.keys[:count], buffers.tids[:count]), taken, sibling

    def _fetch(self, blocks: Integers, pages: Bytes) -> None:
        for file, extents in itertools.groupby(self._extents_of(blocks), lambda extent: extent.file):
            if (descriptor := open_read_only(file)) is None:
                raise DamagedBlock(Damage(file, int(blocks[0]), "The file is missing."))
            try:
                for extent in extents:
                    pages = pages[read_blocks(descriptor, extent, pages) :]
            finally:
                os.close(descriptor)

    def _extents_of(self, blocks: Integers) -> Iterator[Extent]:
        for start, end in runs_of(blocks):
            while start < end:
                extent = self._extent_at(int(blocks[start]), end - start)
                start += extent.blocks
                yield extent

    def _extent_at(self, block: int, most_blocks: int) -> Extent:
        if not 0 < block < self._fork.blocks:
            self._fail(block, "A link leads to this block, which the index does not have.")
        return self._extents[block // self._extents[0].blocks].part(block, most_blocks)

    def _fail(self, block: int, reason: str) -> NoReturn:
        extent = self._fork.extent_of(block)
        raise DamagedBlock(Damage(extent.file if extent else self._fork.last_file, block, reason))
