"""The vacuum forecast from a table's own pages."""

import os

import numpy as np

from pagelab.forecast.dead_stores import DeadPages
from pagelab.forecast.vacuum import DEFAULT_MAINTENANCE_WORK_MEM_KB, Sweep, VacuumForecast
from pagelab.progress import Progress, silent
from pagelab.storage import DeadItems, Relation, open_cluster, scan_dead_items
from pagelab.storage.jit import announce_compilation


def forecast_vacuum(
    directory: str | os.PathLike[str],
    relation: str,
    *,
    database: str | None = None,
    maintenance_work_mem_kb: int = DEFAULT_MAINTENANCE_WORK_MEM_KB,
    major: int | None = None,
    approximate: bool = False,
    progress: Progress = silent,
) -> VacuumForecast:
    """Reads the table once and writes nothing. `major` asks what another release would do with it."""
    cluster = open_cluster(directory, approximate=approximate, progress=progress)
    major = cluster.control.major if major is None else major
    sweep = Sweep(cluster.geometry, major, maintenance_work_mem_kb)
    table = cluster.find_relation(relation, database)
    indexes = sum(index.is_ready for index in cluster.indexes(table))
    warnings = cluster.warnings
    if indexes and _skips_index_cleanup(table):
        warnings += ("Its vacuum_index_cleanup is off: VACUUM makes no pass unless INDEX_CLEANUP is ON.",)
    blocks = 0
    with announce_compilation(progress):
        for items in scan_dead_items(cluster, table, progress=progress):
            sweep.add(dead_pages(items))
            blocks += items.scanned_blocks
    return sweep.forecast(blocks, warnings, table.qualified_name, indexes)


def dead_pages(items: DeadItems) -> DeadPages:
    last_offsets = items.offsets[items.starts[1:] - 1]
    return DeadPages(items.blocks.astype(np.int64), np.diff(items.starts), last_offsets.astype(np.int64))


def _skips_index_cleanup(table: Relation) -> bool:
    return dict(table.options).get("vacuum_index_cleanup", "").lower() in ("off", "false", "no", "0")
