"""PostgreSQL's files, read without a server. docs/storage.md is the manual.

Each name is imported when it is first used, because Numba takes a while to load.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pagelab.storage.anatomy import Item, PageReport, inspect_block
    from pagelab.storage.cluster import Cluster, open_cluster
    from pagelab.storage.dead_items import DeadItems, scan_dead_items
    from pagelab.storage.faults import Damage
    from pagelab.storage.inspection import DatabaseReport, Inspection, RelationReport, inspect_cluster
    from pagelab.storage.relation import Database, Relation

__all__ = [
    "Cluster",
    "Damage",
    "Database",
    "DatabaseReport",
    "DeadItems",
    "Inspection",
    "Item",
    "PageReport",
    "Relation",
    "RelationReport",
    "inspect_block",
    "inspect_cluster",
    "open_cluster",
    "scan_dead_items",
]

_MODULES = {
    "anatomy": ("Item", "PageReport", "inspect_block"),
    "cluster": ("Cluster", "open_cluster"),
    "dead_items": ("DeadItems", "scan_dead_items"),
    "faults": ("Damage",),
    "inspection": ("DatabaseReport", "Inspection", "RelationReport", "inspect_cluster"),
    "relation": ("Database", "Relation"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
