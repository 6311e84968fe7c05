"""Reads an old B-tree's entries in key order.

The sibling links are the truth, but following them alone would read one page at a time. So each level is
read in the order that the level above predicts, many pages at once, and a page that the parent does not know
of (an unfinished split or deletion) is fetched when a link leads to it.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.faults import NO_FAULT, Damage, DamagedBlock, fault_reason, fault_subject
from pagelab.storage.forks import Extent
from pagelab.storage.raw import Bytes
from pagelab.storage.reader import read_blocks
from pagelab.storage.reading import open_read_only
from pagelab.storage.relation import Relation
from pagelab.storage.rewrite.btree_entries import take_entries
from pagelab.storage.rewrite.btree_format import MAGIC, META, NO_PAGE, VERSION
from pagelab.storage.rewrite.btree_limits import longest_key_on
from pagelab.storage.rewrite.destination import runs_of
from pagelab.storage.rewrite.items import Integers
from pagelab.storage.rewrite.tid_map import KILLED
from pagelab.storage.rewrite.workshop import Workshop
from pagelab.storage.tidstore.addresses import OFFSET_BITS

_MOST_LEVELS = 64
_FEW_RUNS = 4  # With more in a batch, the kernel's own read-ahead is of no use.


class Entries(NamedTuple):
    """Views of the thread's buffers, which hold until the next are read."""

    data: Bytes
    keys: Integers
    tids: Integers


class OldTree:
    def __init__(self, shop: Workshop, index: Relation) -> None:
        self._shop, self._index = shop, index
        self._fork = shop.source.forks.find(str(index.path))
        self._extents = self._fork.whole()
        if not self._extents:
            self._fail(0, "The index has no metapage.")
        [batch] = shop.buffers.reader.sound_batches(self._extents[0].part(0, 1))
        magic, version, self._root, self._top, *_, all_equal_image = META.unpack_from(
            batch.pages[0].data, PAGE_HEADER_BYTES
        )
        if magic != MAGIC or version > VERSION or self._top > _MOST_LEVELS:
            self._fail(0, "It is not the metapage of a B-tree.")
        self.orders_by_address: bool = version == VERSION
        self.all_equal_image: bool = all_equal_image
        self.size_bytes = self._fork.blocks << shop.source.geometry.block_shift
        self._visited = 0

    def longest_key(self) -> int:
        """At least that of any entry. One pass in file order."""
        longest = 0
        for extent in self._shop.batches_of(self._index):
            [batch] = self._shop.buffers.reader.sound_batches(extent)
            longest = max(longest, longest_key_on(batch.pages))
            self._shop.tick(batch.pages.size)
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
                predicted = predicted[taken * is_expected :]
                yield entries
        while sibling:
            entries, _, sibling = self._read(np.array([sibling]), level)
            yield entries

    def _predictions(self, level: int) -> Iterator[Integers]:
        if level == self._top:
            yield np.array([self._root])
        else:
            for parents in self._level(level + 1):
                yield (parents.tids & KILLED - 1) >> OFFSET_BITS

    def _read(self, blocks: Integers, level: int) -> tuple[Entries, int, int]:
        source, own = self._shop.source, self._shop.buffers
        blocks = blocks[: len(own.tree_pages)]
        pages = own.tree_pages[: len(blocks)]
        self._fetch(blocks, pages)
        has_checksums = source.control.checksum_version != 0
        taken, count, sibling, found = take_entries(
            pages, blocks, level, source.geometry, has_checksums, own.lanes, own.keys, own.tids
        )
        if found != NO_FAULT:
            self._fail(int(blocks[taken]), fault_reason(found, fault_subject(found)))
        self._visited += taken
        if self._visited >= self._fork.blocks:
            self._fail(int(blocks[0]), "The links between the tree's pages form a loop.")
        return Entries(pages[:taken].reshape(-1), own.keys[:count], own.tids[:count]), taken, sibling

    def _fetch(self, blocks: Integers, pages: Bytes) -> None:
        shift = self._shop.source.geometry.block_shift
        by_file: dict[str, list[tuple[Extent, int]]] = {}
        runs = runs_of(blocks)
        for start, end in runs:
            while start < end:
                extent = self._extent_at(int(blocks[start]), end - start)
                by_file.setdefault(extent.file, []).append((extent, start))
                start += extent.blocks
        for file, parts in by_file.items():
            if (descriptor := open_read_only(file)) is None:
                self._fail(parts[0][0].first_block, "The file is missing.")
            try:
                for extent, _ in parts if len(runs) > _FEW_RUNS else ():
                    os.posix_fadvise(
                        descriptor,
                        extent.first_in_file << shift,
                        extent.blocks << shift,
                        os.POSIX_FADV_WILLNEED,
                    )
                for extent, start in parts:
                    read_blocks(descriptor, extent, pages[start:])
            finally:
                os.close(descriptor)

    def _extent_at(self, block: int, most_blocks: int) -> Extent:
        if not 0 < block < self._fork.blocks:
            self._fail(block, "A link leads to this block, which the index does not have.")
        return self._extents[block // self._extents[0].blocks].part(block, most_blocks)

    def _fail(self, block: int, reason: str) -> NoReturn:
        extent = self._fork.extent_of(block)
        raise DamagedBlock(Damage(extent.file if extent else self._fork.last_file, block, reason))
