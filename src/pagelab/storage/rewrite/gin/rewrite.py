"""Rewrites a GIN index without sorting or comparing: its keys stay in order, and only their TIDs change."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from pagelab.storage.format import gin
from pagelab.storage.rewrite.carried_index import IndexDefinition, IndexSize, RewrittenIndex
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.gin.entry_limits import long_entries
from pagelab.storage.rewrite.gin.new_index import NewIndex, write_init_fork
from pagelab.storage.rewrite.gin.old_index import Entries, OldIndex
from pagelab.storage.rewrite.gin.renumbering import ListRenumbering
from pagelab.storage.rewrite.results import RewrittenHeap, Unfit, more_unfit


def rewrite_gin(
    context: RewriteContext, index: IndexDefinition, path: str, heap: RewrittenHeap
) -> RewrittenIndex:
    most_bytes = gin.most_entry_bytes(context.geometry.block_size)
    unfit: Unfit | None = None
    why_rebuilt = None

    def measured(batches: Iterator[Entries]) -> Iterator[Entries]:
        nonlocal unfit, why_rebuilt
        for entries in batches:
            if entries.longest_key > most_bytes:
                found = long_entries(context, entries, heap.tid_map)
                unfit = more_unfit(unfit, found.unfit)
                if found.may_compress:
                    why_rebuilt = "Some entries fit only if the server can compress them."
            yield entries

    new, renumbering = NewIndex(context, path), ListRenumbering(context, index.relation, heap)
    with closing(OldIndex(context, index)) as old:
        held = np.empty(0, np.int64)
        for entries in measured(old.entries()):
            held = new.add_keys(renumbering.apply(entries, held))
        for entries in measured(old.pending_entries()):
            new.add_pending(renumbering.apply(entries, held))
    if old.version < gin.FIRST_VERSION_WITH_NULLS:
        why_rebuilt = "It was built before PostgreSQL 9.1."
    elif index.is_valid and not index.is_partial:
        renumbering.require_every_row()
    if old.has_lz4 and context.seeks_lz4:
        why_rebuilt = "It has keys in lz4, which the new build lacks."
    blocks = new.finish()
    if index.relation.persistence == "unlogged":
        write_init_fork(context, path)
    return RewrittenIndex(
        IndexSize(blocks, renumbering.indexed_rows),
        most_bytes,
        unfit,
        why_rebuilt=why_rebuilt,
        possible_loss=renumbering.possible_loss,
    )
