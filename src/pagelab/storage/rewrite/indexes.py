"""The kinds of index that are carried over to the new block size. The new server rebuilds all others."""

from collections.abc import Callable
from typing import NamedTuple

from pagelab.storage.rewrite.btree.rewrite import btree_may_not_fit, rewrite_btree
from pagelab.storage.rewrite.carried_index import IndexDefinition, RewrittenIndex
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.gin.entry_limits import gin_may_not_fit
from pagelab.storage.rewrite.gin.rewrite import rewrite_gin
from pagelab.storage.rewrite.hash.rewrite import rewrite_hash
from pagelab.storage.rewrite.results import RewrittenHeap


class CarriedKind(NamedTuple):
    # Writes the index at a path, and calls `context.tick` for all of its old bytes.
    rewrite: Callable[[RewriteContext, IndexDefinition, str, RewrittenHeap], RewrittenIndex]
    # Tells from one quick pass whether an entry may be too long. Only then is the table measured beforehand.
    may_not_fit: Callable[[RewriteContext, IndexDefinition], bool] | None


CARRIED_KINDS: dict[str | None, CarriedKind] = {
    "btree": CarriedKind(rewrite_btree, btree_may_not_fit),
    "gin": CarriedKind(rewrite_gin, gin_may_not_fit),
    "hash": CarriedKind(rewrite_hash, None),
}
