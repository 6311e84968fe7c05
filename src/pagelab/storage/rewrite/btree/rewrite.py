"""Rewrites a B-tree without sorting or comparing: its entries stay in order, and only their TIDs change."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pagelab.errors import Corrupt
from pagelab.storage.format.items import item_length
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.format.tuple_values import Column, layout_of
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree import entry_limits
from pagelab.storage.rewrite.btree.entry_limits import is_compressible
from pagelab.storage.rewrite.btree.new_tree import REINDEX_HINT, TreeBuilder, TreeSize
from pagelab.storage.rewrite.btree.old_tree import Entries, OldTree
from pagelab.storage.rewrite.btree.pivots import BYTEWISE, UNPROVABLE
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.results import RewrittenHeap, Unfit, more_unfit
from pagelab.storage.rewrite.tid_map import GONE, KILLED, TidDigest, renumber


class Tree(NamedTuple):
    relation: Relation
    columns: Sequence[Column]
    bytewise_keys: Sequence[bool]  # For each key column: do equal values always have equal bytes?
    is_unique: bool

    def builder(self, context: RewriteContext, path: str, all_equal_image: bool) -> TreeBuilder:
        layout = _key_layout(tuple(self.columns[: len(self.bytewise_keys)]), tuple(self.bytewise_keys))
        return TreeBuilder(
            context, self.relation, path, layout, is_unique=self.is_unique, all_equal_image=all_equal_image
        )


@functools.lru_cache
def _key_layout(keys: tuple[Column, ...], bytewise: tuple[bool, ...]) -> Integers:
    return layout_of(keys, lambda column: BYTEWISE if bytewise[column.number - 1] else UNPROVABLE)


class RewrittenTree(NamedTuple):
    size: TreeSize
    longest_key: int
    is_complete: bool  # False if entries were left out for their length.
    unfit: Unfit | None  # The entries left out that would not fit after a REINDEX either.
    unfit_if_inserted: Unfit | None  # These fit only because a smaller block size had compressed them.


def rewrite_tree(
    context: RewriteContext, tree: Tree, old: OldTree, path: str, heap: RewrittenHeap
) -> RewrittenTree:
    builder, tid_digest = tree.builder(context, path, old.all_equal_image), TidDigest()
    longest = done_bytes = 0
    unfit = expanded = None
    may_expand = entry_limits.may_expand_too_far(tree.columns, context.source.geometry, context.geometry)
    for entries in old.entries():
        longest = max(longest, entry_limits.longest_key(entries.keys))
        old_tids = entries.tids & KILLED - 1
        live, digest, wrongly_killed = renumber(entries.tids, *heap.tid_map)
        if live < len(old_tids):
            pointers = heap.line_pointers
            pointers.require_whole(pointers.loss_shown_by(tree.relation, old_tids[entries.tids == GONE]))
        if wrongly_killed:
            detail = f"Row {_block_and_offset(wrongly_killed)} is live, but its entry is marked as dead."
            raise Corrupt("the index does not match its table", detail=detail, hint=REINDEX_HINT)
        tid_digest = tid_digest.plus(live, digest)
        if may_expand:
            expanded = more_unfit(expanded, _too_long_once_expanded(context, tree, entries, old_tids))
        if longest > context.geometry.max_index_entry_bytes:
            unfit = more_unfit(unfit, _leave_out_long(context, tree, entries, old_tids))
            live = int((entries.tids != GONE).sum())
        builder.add(*entries, live)
        done_bytes += len(entries.data)
        context.tick(len(entries.data))
    if tree.relation.has_every_row and tid_digest != heap.tid_digest:
        raise _mismatch(tid_digest.count_of_rows, heap.tid_digest.count_of_rows)
    size = builder.finish()
    context.tick(old.size_bytes - done_bytes)
    return RewrittenTree(size, longest, size.entries == tid_digest.count_of_rows, unfit, expanded)


def _leave_out_long(
    context: RewriteContext, tree: Tree, entries: Entries, old_tids: Integers
) -> Unfit | None:
    old, new = context.source.geometry, context.geometry
    newly_compressed = new.index_compression_bytes, old.index_compression_bytes
    layout, most_bytes = layout_of(tree.columns, is_compressible), new.max_index_entry_bytes
    count, first = entry_limits.drop_long_entries(
        *entries, most_bytes, layout, context.buffers.values, newly_compressed
    )
    if not count:
        return None
    return Unfit(count, _block_and_offset(int(old_tids[first])), item_length(int(entries.keys[first])))


def _too_long_once_expanded(
    context: RewriteContext, tree: Tree, entries: Entries, old_tids: Integers
) -> Unfit | None:
    old, new = context.source.geometry, context.geometry
    no_longer_compressed = old.index_compression_bytes, new.index_compression_bytes
    layout, most_bytes = layout_of(tree.columns, is_compressible), new.max_index_entry_bytes
    count, first, length = entry_limits.count_long_if_expanded(
        *entries, most_bytes, layout, context.buffers.values, no_longer_compressed
    )
    return Unfit(count, _block_and_offset(int(old_tids[first])), length) if count else None


def _block_and_offset(tid: int) -> tuple[int, int]:
    return divmod(tid & KILLED - 1, 1 << OFFSET_BITS)


def _mismatch(index_rows: int, table_rows: int) -> Corrupt:
    detail = f"It has entries for {index_rows:,} live rows, and the table has {table_rows:,}."
    if index_rows == table_rows:
        detail = "It has some rows twice, and lacks others."
    elif index_rows > table_rows:
        detail += " The table may have lost rows whose TIDs were then reused."
    return Corrupt("the index does not match its table", detail=detail, hint=REINDEX_HINT)
