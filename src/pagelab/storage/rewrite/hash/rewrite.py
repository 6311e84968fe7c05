"""Rewrites a hash index from the hash codes that it stores, so no hash function is called.

The number of buckets must be chosen before the first entry is sorted, and an unfinished split shows only
when its primary page is read. So the first pass assumes that there is no such split, and that the live
entries are as many as the metapage and the table suggest. If either proves wrong, a second pass knows better.
"""

from contextlib import closing

from pagelab.storage.rewrite.carried_index import IndexDefinition, Renumbering, RewrittenIndex
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.hash.new_index import HashBuilder
from pagelab.storage.rewrite.hash.old_index import OldHashIndex
from pagelab.storage.rewrite.results import RewrittenHeap


def rewrite_hash(
    context: RewriteContext, index: IndexDefinition, path: str, heap: RewrittenHeap
) -> RewrittenIndex:
    old = OldHashIndex(context, index.relation)
    expected_entries, is_first_pass = int(min(old.meta.ntuples, heap.size.rows)), True
    while True:
        renumbering, old_bytes = Renumbering(index.relation, heap), 0
        with closing(HashBuilder(context, index.relation, path, expected_entries)) as builder:
            for entries in old.entries():
                live, _ = renumbering.apply(entries.tids)
                builder.add(entries.codes, entries.tids, live)
                old_bytes += entries.old_bytes
                context.tick(entries.old_bytes / 2 if is_first_pass else 0)
            missed_a_split = is_first_pass and old.is_populating.any()
            if not missed_a_split and builder.suits(renumbering.live_entries):
                needs_every_row = index.is_valid and not index.is_partial and index.has_no_null_keys
                if needs_every_row or renumbering.live_entries >= heap.size.rows:
                    renumbering.require_each_row_once()
                return RewrittenIndex(builder.finish(old.meta.procid, old_bytes / 2))
        expected_entries, is_first_pass = renumbering.live_entries, False
