"""Finds the GIN keys that are too long for another block size.

An entry has one key, and its TIDs can always move to a posting tree. So only the key's own length counts. A
larger block size compresses fewer keys, but only stops at lengths far below its limit.
"""

from typing import NamedTuple

import numpy as np

from pagelab.storage.format import gin
from pagelab.storage.format.items import LENGTH_MASK
from pagelab.storage.format.page import aligned, line_pointer, line_pointer_count, lp_len
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes
from pagelab.storage.rewrite.carried_index import IndexDefinition, block_and_offset
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.gin.old_index import Entries
from pagelab.storage.rewrite.results import Unfit
from pagelab.storage.rewrite.tid_map import GONE, TidMap, renumber


class LongEntries(NamedTuple):
    """The entries of live rows whose keys are too long as they are stored."""

    unfit: Unfit | None  # These would not fit after a REINDEX either.
    may_compress: bool  # Are there others, which the new server would be the first to try to compress?


def gin_may_not_fit(context: RewriteContext, index: IndexDefinition) -> bool:
    most_bytes = gin.most_entry_bytes(context.geometry.block_size)
    for extent in context.batches_of(index.relation):
        [batch] = context.buffers.reader.sound_batches(extent)
        if longest_gin_key_on(batch.pages) > most_bytes:
            return True
        context.tick(batch.pages.size)
    return False


@kernel
def longest_gin_key_on(pages: Bytes) -> int:
    """Return the longest key on checked pages in any order. Keys without a live row count too."""
    longest = 0
    for index in range(len(pages)):
        page = pages[index]
        kind = gin.page_flags(page) & (gin.GIN_DATA | gin.GIN_LEAF | gin.GIN_DELETED | gin.GIN_LIST)
        for offset in range(1, line_pointer_count(page) + 1 if kind in (gin.GIN_LEAF, gin.GIN_LIST) else 0):
            pointer = line_pointer(page, offset)
            if lp_len(pointer) > longest and gin.is_sound_entry(page, pointer):
                length = lp_len(pointer) if kind == gin.GIN_LIST else gin.leaf_key_length(page, pointer)
                longest = max(longest, length)
    return longest


def long_entries(context: RewriteContext, entries: Entries, tid_map: TidMap) -> LongEntries:
    old, new = context.source.geometry, context.geometry
    key_of_tid = np.repeat(np.arange(len(entries.keys)), np.diff(entries.ends, prepend=0))
    lengths = (entries.keys & LENGTH_MASK)[key_of_tid]
    new_tids = np.array(gin.unpack(entries.packed_tids))  # type: ignore[arg-type]
    renumber(new_tids, *tid_map)
    is_long = (lengths > gin.most_entry_bytes(new.block_size)) & (new_tids != GONE)
    values = entries.compressible_bytes[key_of_tid]
    may_compress = is_long & (values > new.index_compression_bytes) & (values <= old.index_compression_bytes)
    unfit = None
    if len(positions := np.flatnonzero(is_long & ~may_compress)):
        address = block_and_offset(gin.unpack(int(entries.packed_tids[positions[0]])))
        unfit = Unfit(len(positions), address, aligned(int(lengths[positions[0]])))
    return LongEntries(unfit, bool(may_compress.any()))
