"""Reads an old hash index in file order. Its chains are checked afterwards, from the links that were seen."""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.storage.files.forks import split
from pagelab.storage.format import hash as layout
from pagelab.storage.format.faults import Damage, DamagedBlock, fault_reason, fault_subject
from pagelab.storage.format.hash import META, Meta
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.context import TREE_BATCH_BYTES, RewriteContext
from pagelab.storage.rewrite.hash import old_pages

_BROKEN_CHAINS = {
    old_pages.PAST_THE_END: "Bucket {} needs this block, which the index does not have.",
    old_pages.NOT_OF_BUCKET: "Bucket {} leads to this page, but it is not the next page of that bucket.",
    old_pages.UNREACHED: "The page has entries of bucket {}, but that bucket does not lead to it.",
}


class Entries(NamedTuple):
    """Index entries in the thread's buffers. They are valid until the next ones are read."""

    codes: Integers
    tids: Integers
    old_bytes: int


class OldHashIndex:
    """`is_populating` flags each bucket that an unfinished split was filling. It is known after a pass."""

    def __init__(self, context: RewriteContext, index: Relation) -> None:
        self._context, self._index = context, index
        self._fork = context.source.forks.find(str(index.path))
        if not (extents := self._fork.whole()):
            self._fail(0, "The index has no metapage.")
        [batch] = context.buffers.reader.sound_batches(extents[0].part(0, 1))
        fields = META.unpack_from(batch.pages[0].data, PAGE_HEADER_BYTES)
        self.meta = meta = Meta(*fields[: -layout.MOST_PHASES])
        self._spares = np.array(fields[-layout.MOST_PHASES :], np.int64)
        if (meta.magic, meta.version) != (layout.MAGIC, layout.VERSION):
            self._fail(0, "It is not the metapage of a hash index.")
        has_sound_masks = meta.highmask == layout.mask_covering(meta.highmask) == 2 * meta.lowmask + 1
        if not (
            has_sound_masks and 0 < meta.lowmask <= meta.maxbucket <= meta.highmask and meta.ntuples >= 0
        ):
            self._fail(0, "The metapage contradicts itself.")
        if meta.maxbucket >= self._fork.blocks:
            self._fail(self._fork.blocks, f"The file ends here, too soon for {meta.maxbucket + 1:,} buckets.")
        self.is_populating: Bytes = np.zeros(meta.maxbucket + 1, np.uint8)

    def entries(self) -> Iterator[Entries]:
        """Yield the entries that scans would see, if `is_populating` is right, and then correct it."""
        buffers, block_size = self._context.buffers, self._context.source.geometry.block_size
        links = np.empty((self._fork.blocks, old_pages.LINK_COLUMNS), np.uint32)
        for extent in split(self._context.batches_of(self._index), TREE_BATCH_BYTES // block_size):
            [batch] = buffers.reader.sound_batches(extent)
            count, page = old_pages.take_entries(
                batch.pages,
                self.meta.highmask,
                self.is_populating,
                links[extent.first_block :],
                buffers.keys,
                buffers.tids,
            )
            if count < 0:
                self._fail(extent.first_block + page, fault_reason(count, fault_subject(count)))
            yield Entries(buffers.keys[:count], buffers.tids[:count], batch.pages.size)
        outcome, block, bucket = old_pages.check_chains(links, self._spares, self.is_populating)
        if outcome != old_pages.SOUND:
            self._fail(block, _BROKEN_CHAINS[outcome].format(bucket))

    def _fail(self, block: int, reason: str) -> NoReturn:
        extent = self._fork.extent_of(block)
        raise DamagedBlock(Damage(extent.file if extent else self._fork.last_file, block, reason))
