"""Rewrites a B-tree without sorting or comparing: its entries stay in order, and only their TIDs change."""

import functools

from pagelab.storage.format.items import item_length
from pagelab.storage.format.tuple_values import Column, layout_of
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.rewrite.btree import entry_limits
from pagelab.storage.rewrite.btree.entry_limits import is_compressible
from pagelab.storage.rewrite.btree.new_tree import TreeBuilder
from pagelab.storage.rewrite.btree.old_tree import Entries, OldTree
from pagelab.storage.rewrite.btree.pivots import BYTEWISE, UNPROVABLE
from pagelab.storage.rewrite.carried_index import (
    IndexDefinition,
    IndexSize,
    Renumbering,
    RewrittenIndex,
    block_and_offset,
)
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.results import RewrittenHeap, Unfit, more_unfit
from pagelab.storage.rewrite.tid_map import GONE

_LONGEST_SHORT_VALUE = 130  # Up to this size, with a 4-byte header, an index gives a value a 1-byte header.


def btree_builder(
    context: RewriteContext, index: IndexDefinition, path: str, *, all_equal_image: bool
) -> TreeBuilder:
    layout = key_layout(index)
    return TreeBuilder(
        context, index.relation, path, layout, is_unique=index.is_unique, all_equal_image=all_equal_image
    )


def key_layout(index: IndexDefinition) -> Integers:
    return _key_layout(tuple(index.columns[: len(index.bytewise_keys)]), tuple(index.bytewise_keys))


@functools.lru_cache
def _key_layout(keys: tuple[Column, ...], bytewise: tuple[bool, ...]) -> Integers:
    return layout_of(keys, lambda column: BYTEWISE if bytewise[column.number - 1] else UNPROVABLE)


def btree_may_not_fit(context: RewriteContext, index: IndexDefinition) -> bool:
    return OldTree(context, index.relation).longest_key() > context.geometry.max_index_entry_bytes


def rewrite_btree(
    context: RewriteContext, index: IndexDefinition, path: str, heap: RewrittenHeap
) -> RewrittenIndex:
    old, most_bytes = OldTree(context, index.relation), context.geometry.max_index_entry_bytes
    if not old.orders_by_address:
        pointers = heap.line_pointers
        pointers.require_whole(pointers.loss_shown_by_whole(index.relation, context.buffers.reader))
        context.tick(old.size_bytes)
        return RewrittenIndex(IndexSize(0, 0), why_rebuilt="It was built before PostgreSQL 12.")
    builder = btree_builder(context, index, path, all_equal_image=old.all_equal_image)
    renumbering = Renumbering(index.relation, heap)
    longest = done_bytes = 0
    unfit = expanded = None
    may_expand = entry_limits.may_expand_too_far(index.columns, context.source.geometry, context.geometry)
    for entries in old.entries():
        longest = max(longest, entry_limits.longest_key(entries.keys))
        live, old_tids = renumbering.apply(entries.tids)
        if may_expand:
            expanded = more_unfit(expanded, _too_long_once_expanded(context, index, entries, old_tids))
        if longest > most_bytes:
            unfit = more_unfit(unfit, _leave_out_long(context, index, entries, old_tids))
            live = int((entries.tids != GONE).sum())
        builder.add(*entries, live)
        done_bytes += len(entries.data)
        context.tick(len(entries.data))
    if index.relation.has_every_row:
        renumbering.require_each_row_once()
    size = builder.finish()
    context.tick(old.size_bytes - done_bytes)
    why_rebuilt = None
    if size.entries != renumbering.live_entries:
        why_rebuilt = "Some entries fit only if the server can compress them."
    elif longest > context.geometry.index_compression_bytes and compresses_short_keys(context, index):
        why_rebuilt = "At this size the server compresses short keys, and amcheck expects that."
    return RewrittenIndex(size, most_bytes, unfit, expanded, why_rebuilt)


def compresses_short_keys(context: RewriteContext, index: IndexDefinition) -> bool:
    return (
        index.is_valid
        and context.geometry.index_compression_bytes < _LONGEST_SHORT_VALUE
        and context.geometry.block_size < context.source.geometry.block_size
        and any(map(is_compressible, index.columns))
    )


def _leave_out_long(
    context: RewriteContext, index: IndexDefinition, entries: Entries, old_tids: Integers
) -> Unfit | None:
    old, new = context.source.geometry, context.geometry
    newly_compressed = new.index_compression_bytes, old.index_compression_bytes
    layout, most_bytes = layout_of(index.columns, is_compressible), new.max_index_entry_bytes
    count, first = entry_limits.drop_long_entries(
        *entries, most_bytes, layout, context.buffers.values, newly_compressed
    )
    if not count:
        return None
    return Unfit(count, block_and_offset(int(old_tids[first])), item_length(int(entries.keys[first])))


def _too_long_once_expanded(
    context: RewriteContext, index: IndexDefinition, entries: Entries, old_tids: Integers
) -> Unfit | None:
    old, new = context.source.geometry, context.geometry
    no_longer_compressed = old.index_compression_bytes, new.index_compression_bytes
    layout, most_bytes = layout_of(index.columns, is_compressible), new.max_index_entry_bytes
    count, first, length = entry_limits.count_long_if_expanded(
        *entries, most_bytes, layout, context.buffers.values, no_longer_compressed
    )
    return Unfit(count, block_and_offset(int(old_tids[first])), length) if count else None
