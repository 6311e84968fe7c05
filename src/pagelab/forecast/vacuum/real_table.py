"""Forecasts a VACUUM from the pages of a real table."""

import os

import numpy as np

from pagelab.base.units import KB
from pagelab.forecast.vacuum.dead_stores import DeadPages
from pagelab.forecast.vacuum.forecast import (
    DEFAULT_MAINTENANCE_WORK_MEM_KB,
    Choice,
    VacuumForecast,
    VacuumModel,
    check_choice,
)
from pagelab.progress import Progress, reporting_to
from pagelab.storage import Cluster, DeadItems, Relation, announce_compilation, open_cluster, scan_dead_items

_MIN_PARALLEL_INDEX_BYTES = 512 * KB  # The default of min_parallel_index_scan_size.
# The access methods whose indexes a worker can take: when dead entries are removed, and in the cleanup.
_PARALLEL_METHODS = (
    ("btree", "gin", "gist", "spgist", "bloom", "hash"),
    ("btree", "gin", "gist", "spgist", "bloom", "brin"),
)


def forecast_vacuum(
    directory: str | os.PathLike[str],
    relation: str,
    *,
    database: str | None = None,
    maintenance_work_mem_kb: int = DEFAULT_MAINTENANCE_WORK_MEM_KB,
    major: int | None = None,
    approximate: bool = False,
    index_cleanup: Choice | None = None,
    parallel: Choice = "auto",
    progress: Progress | None = None,
) -> VacuumForecast:
    """Read the table once and predict its VACUUM. `major` asks what another release would do with it."""
    with reporting_to(progress):
        check_choice("index_cleanup", index_cleanup or "auto")
        check_choice("parallel", parallel)
        cluster = open_cluster(directory, approximate=approximate)
        major = cluster.control.major if major is None else major
        table = cluster.find_relation(relation, database)
        indexes = [index for index in cluster.indexes(table) if index.is_ready]
        model = VacuumModel(
            cluster.geometry,
            major,
            maintenance_work_mem_kb,
            _index_cleanup_option(table) if index_cleanup is None else index_cleanup,
            parallel=_goes_parallel(cluster, indexes) if parallel == "auto" else parallel == "on",
        )
        blocks = 0
        with announce_compilation():
            for items in scan_dead_items(cluster, table):
                model.add(dead_pages(items))
                blocks += items.scanned_blocks
        return model.forecast(blocks, cluster.warnings, table.qualified_name, len(indexes))


def dead_pages(items: DeadItems) -> DeadPages:
    last_offsets = items.offsets[items.starts[1:] - 1]
    return DeadPages(items.blocks.astype(np.int64), np.diff(items.starts), last_offsets.astype(np.int64))


def _index_cleanup_option(table: Relation) -> Choice:
    typed = dict(table.options).get("vacuum_index_cleanup", "auto").lower()
    if typed == "auto":
        return "auto"
    return "on" if table.switch_option("vacuum_index_cleanup", default=True) else "off"


def _goes_parallel(cluster: Cluster, indexes: list[Relation]) -> bool:
    """Tell whether two indexes are large enough for workers in the same phase, as a plain VACUUM asks."""
    methods = [index.access_method for index in indexes if _is_large(cluster, index)]
    return any(sum(method in capable for method in methods) > 1 for capable in _PARALLEL_METHODS)


def _is_large(cluster: Cluster, index: Relation) -> bool:
    try:
        return (
            bool(index.path) and (cluster.path / str(index.path)).stat().st_size >= _MIN_PARALLEL_INDEX_BYTES
        )
    except FileNotFoundError:  # A running server has dropped it.
        return False
