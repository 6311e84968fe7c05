"""Reads an old GIN index as the server does: only what its links lead to, in batches of bounded size."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.read_only import open_read_only
from pagelab.storage.format import faults, gin
from pagelab.storage.format.faults import Damage, DamagedBlock, fault_kind, fault_reason, fault_subject
from pagelab.storage.format.page import page_special
from pagelab.storage.format.tuple_values import layout_of
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.btree.entry_limits import is_compressible
from pagelab.storage.rewrite.carried_index import REINDEX_HINT, IndexDefinition
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.gin import old_entries, old_file
from pagelab.storage.rewrite.gin.old_entries import Walk, take_entries, take_pending
from pagelab.storage.rewrite.gin.old_file import NO_SEGMENT, OPEN_SEGMENTS, SEGMENT_WANTED, OldFile
from pagelab.storage.rewrite.gin.old_tree import AT_END, OldTree, start_at

# A batch has room for this much, and for one page more.
BATCH_TIDS, BATCH_KEYS, BATCH_KEY_BYTES = 1 << 16, 1 << 14, 1 << 19


class Entries(NamedTuple):
    """Keys with their TIDs, as `Walk` describes them. They are valid until the next ones are read."""

    data: Bytes
    keys: Integers
    ends: Integers
    compressible_bytes: Integers
    packed_tids: Integers
    longest_key: int
    goes_on: bool  # The next batch starts with the last key again, and has the rest of its TIDs.


class OldIndex:
    """Close it when done. Reading calls `context.tick`."""

    def __init__(self, context: RewriteContext, index: IndexDefinition) -> None:
        self._context, geometry = context, context.source.geometry
        self._block_size = size = geometry.block_size
        self._fork = context.source.forks.find(str(index.relation.path))
        self._extents = self._fork.whole()
        self._head, self._tail, _, self._pending_pages, *_, self.version = self._read_metapage()
        fields = np.zeros(old_file.STATE_LENGTH, np.int64)
        fields[old_file.BLOCKS], fields[old_file.SEGMENT_BLOCKS] = self._fork.blocks, self._extents[0].blocks
        fields[old_file.HAS_CHECKSUMS] = context.source.control.checksum_version != 0
        segments, descriptors = np.full((2, OPEN_SEGMENTS), NO_SEGMENT)
        visited = np.zeros(self._fork.blocks // 8 + 1, np.uint8)
        self._file = OldFile(fields, geometry, segments, descriptors, visited)
        keys, ends, compressible_bytes = np.empty((3, BATCH_KEYS), np.int64)
        self._walk = Walk(
            np.zeros(old_entries.STATE_LENGTH, np.int64),
            layout_of(index.columns, is_compressible),
            np.empty(1, np.int64),
            np.empty(BATCH_KEY_BYTES + size, np.uint8),
            keys,
            ends,
            compressible_bytes,
            np.empty(BATCH_TIDS + size, np.int64),
        )
        self._ticked_blocks = 0

    @property
    def has_lz4(self) -> bool:
        return bool(self._walk.state[old_entries.HAS_LZ4])

    def entries(self) -> Iterator[Entries]:
        """Yield the keys of the entry tree in order, each with its rising TIDs."""
        entry_tree, posting_tree = (OldTree.of(kind, self._block_size) for kind in (0, gin.GIN_DATA))
        start_at(entry_tree, gin.ROOT_BLOCK)
        return self._batches(lambda: take_entries(self._walk, self._file, entry_tree, posting_tree))

    def pending_entries(self) -> Iterator[Entries]:
        """Yield the entries of the pending list in their order, after all of `entries`."""
        state, page = self._walk.state, np.empty(self._block_size, np.uint8)
        state[old_entries.NEXT_PENDING] = self._head
        yield from self._batches(lambda: take_pending(self._walk, self._file, page))
        last = gin.NO_PAGE if self._head == gin.NO_PAGE else self._file.state[old_file.BLOCK]
        if (last, state[old_entries.PENDING_PAGES]) != (self._tail, self._pending_pages):
            self._fail(gin.META_BLOCK, "The pending list does not have the pages that the metapage records.")
        self._tick_up_to(self._fork.blocks)

    def close(self) -> None:
        for descriptor in self._file.descriptors[self._file.segments != NO_SEGMENT].tolist():
            os.close(descriptor)
        self._file.segments[:] = NO_SEGMENT

    def _read_metapage(self) -> tuple[int, ...]:
        if not self._extents:
            self._fail(gin.META_BLOCK, "The index has no metapage.")
        [batch] = self._context.buffers.reader.sound_batches(self._extents[0].part(gin.META_BLOCK, 1))
        page = batch.pages[0]
        fields = gin.META.unpack_from(page.data, PAGE_HEADER_BYTES)
        is_meta = page_special(page) == len(page) - gin.SPECIAL_BYTES and gin.page_flags(page) == gin.GIN_META
        if not is_meta or not 0 <= fields[-1] <= gin.VERSION:
            self._fail(gin.META_BLOCK, "It is not the metapage of a GIN index.")
        return fields

    def _batches(self, take: Callable[[], int]) -> Iterator[Entries]:
        walk, is_at_end = self._walk, False
        while not is_at_end:
            walk.state[: old_entries.HAS_LZ4] = 0
            while (result := take()) == SEGMENT_WANTED:
                self._open_wanted_segment()
            if result < 0:
                self._report(result)
            is_at_end = result == AT_END
            keys, tids, _, longest_key, _, goes_on = walk.state[: old_entries.IN_POSTING_TREE + 1].tolist()
            for_each_key = walk.keys[:keys], walk.ends[:keys], walk.compressible_bytes[:keys]
            yield Entries(walk.data, *for_each_key, walk.packed_tids[:tids], longest_key, bool(goes_on))
            self._tick_up_to(int(self._file.state[old_file.PAGES_READ]))

    def _tick_up_to(self, blocks: int) -> None:
        self._context.tick((blocks - self._ticked_blocks) * self._block_size)
        self._ticked_blocks = blocks

    def _open_wanted_segment(self) -> None:
        file, block = self._file, int(self._file.state[old_file.BLOCK])
        segment = block // self._extents[0].blocks
        if (descriptor := open_read_only(self._extents[segment].file)) is None:
            self._fail(block, "The file is missing.")
        slot = segment % OPEN_SEGMENTS
        if file.segments[slot] != NO_SEGMENT:
            os.close(file.descriptors[slot])
        file.segments[slot], file.descriptors[slot] = segment, descriptor

    def _report(self, code: int) -> NoReturn:
        block = int(self._file.state[old_file.BLOCK])
        if fault_kind(code) == faults.UNREADABLE_PAGE and (extent := self._fork.extent_of(block)):
            list(self._context.buffers.reader.sound_batches(extent))  # This raises an error that says why.
        self._fail(block, fault_reason(code, fault_subject(code)))

    def _fail(self, block: int, reason: str) -> NoReturn:
        extent = self._fork.extent_of(block)
        error = DamagedBlock(Damage(extent.file if extent else self._fork.last_file, block, reason))
        error.hint = REINDEX_HINT
        raise error
