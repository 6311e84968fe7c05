"""PostgreSQL's files, read without a server. docs/storage.md is the manual.

Each name is imported when it is first used, because Numba takes a while to load.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pagelab.storage.catalog.cluster import Cluster, open_cluster
    from pagelab.storage.catalog.relation import Database, Relation
    from pagelab.storage.format.faults import Damage
    from pagelab.storage.inspect.cluster_report import (
        DatabaseReport,
        Inspection,
        RelationReport,
        inspect_cluster,
    )
    from pagelab.storage.inspect.dead_items import DeadItems, scan_dead_items
    from pagelab.storage.inspect.page_report import Item, PageReport, inspect_block
    from pagelab.storage.sort import BytesKey, ExternalSort, IntegerKey, Records, SortSummary
    from pagelab.storage.tidstore import (
        TidStore,
        TidStoreFull,
        pack_tids,
        tid_is_member,
        tid_rank,
        unpack_tids,
    )

__all__ = [
    "BytesKey",
    "Cluster",
    "Damage",
    "Database",
    "DatabaseReport",
    "DeadItems",
    "ExternalSort",
    "Inspection",
    "IntegerKey",
    "Item",
    "PageReport",
    "Records",
    "Relation",
    "RelationReport",
    "SortSummary",
    "TidStore",
    "TidStoreFull",
    "inspect_block",
    "inspect_cluster",
    "open_cluster",
    "pack_tids",
    "scan_dead_items",
    "tid_is_member",
    "tid_rank",
    "unpack_tids",
]

_MODULES = {
    "anatomy": ("Item", "PageReport", "inspect_block"),
    "cluster": ("Cluster", "open_cluster"),
    "dead_items": ("DeadItems", "scan_dead_items"),
    "faults": ("Damage",),
    "inspection": ("DatabaseReport", "Inspection", "RelationReport", "inspect_cluster"),
    "relation": ("Database", "Relation"),
    "sort": ("BytesKey", "ExternalSort", "IntegerKey", "Records", "SortSummary"),
    "tidstore": ("TidStore", "TidStoreFull", "pack_tids", "tid_is_member", "tid_rank", "unpack_tids"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
