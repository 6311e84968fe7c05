"""A set of TIDs in an adaptive radix tree. docs/reference/storage.md has the design."""

from pagelab.storage.tidstore.lookup import tid_is_member, tid_rank
from pagelab.storage.tidstore.store import TidStore, TidStoreFull
from pagelab.storage.tidstore.tid_arrays import pack_tids, unpack_tids

__all__ = ["TidStore", "TidStoreFull", "pack_tids", "tid_is_member", "tid_rank", "unpack_tids"]
