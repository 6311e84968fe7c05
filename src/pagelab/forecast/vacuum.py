"""How many times a serial VACUUM will read a table's indexes."""

from collections.abc import Iterator
from dataclasses import dataclass

from pagelab.forecast.dead_stores import (
    FIRST_TREE_MAJOR,
    MIN_ARRAY_SETTING_KB,
    MIN_TREE_SETTING_KB,
    ArrayStore,
    DeadPages,
    StoreForecast,
    TreeStore,
)
from pagelab.forecast.rules import NEWEST_MAJOR, check_major, check_setting, setting_text
from pagelab.geometry import Geometry
from pagelab.units import MB

DEFAULT_MAINTENANCE_WORK_MEM_KB = 65536

_BYPASS_PAGE_SHARE, _BYPASS_BYTES = 0.02, 32 * MB


@dataclass(frozen=True)
class VacuumForecast:
    """`bytes`, `index_passes` and `one_pass_setting_kb` repeat those of the store that `major` uses."""

    major: int
    block_size: int
    relation: str | None
    indexes: int | None
    blocks: int
    dead_rows: int
    dead_pages: int
    maintenance_work_mem_kb: int
    bytes: int
    index_passes: int
    one_pass_setting_kb: int | None
    array: StoreForecast
    radix_tree: StoreForecast
    warnings: tuple[str, ...]


class Sweep:
    """Both stores, fed in one reading of a table and in memory that does not grow with it."""

    def __init__(self, geometry: Geometry, major: int, setting_kb: int) -> None:
        check_major(major)
        self._uses_tree = major >= FIRST_TREE_MAJOR
        least_kb = MIN_TREE_SETTING_KB if self._uses_tree else MIN_ARRAY_SETTING_KB
        check_setting("maintenance_work_mem", setting_kb, least_kb, major)
        self._geometry, self._major, self._setting_kb = geometry, major, setting_kb
        self._array = ArrayStore(setting_kb, geometry.max_rows_per_page)
        self._tree = TreeStore(setting_kb, major if self._uses_tree else NEWEST_MAJOR)
        self._dead_rows = self._dead_pages = 0

    def add(self, pages: DeadPages) -> None:
        if len(pages.blocks):
            self._array.add(pages)
            self._tree.add(pages)
            self._dead_rows += int(pages.counts.sum())
            self._dead_pages += len(pages.blocks)

    def forecast(
        self, blocks: int, warnings: tuple[str, ...], relation: str | None = None, indexes: int | None = None
    ) -> VacuumForecast:
        """A table that is only described has no name, and is taken to have an index."""
        array, tree = self._array.forecast(), self._tree.forecast()
        if indexes == 0:
            array = StoreForecast(array.bytes, 0, MIN_ARRAY_SETTING_KB)
            tree = StoreForecast(tree.bytes, 0, MIN_TREE_SETTING_KB)
            warnings += ("The table has no index, so VACUUM finishes each page at once and keeps nothing.",)
        used = tree if self._uses_tree else array
        if used.index_passes:
            warnings += (*self._setting_warnings(array), *self._option_warnings(used, blocks, indexes or 1))
        return VacuumForecast(
            major=self._major,
            block_size=self._geometry.block_size,
            relation=relation,
            indexes=indexes,
            blocks=blocks,
            dead_rows=self._dead_rows,
            dead_pages=self._dead_pages,
            maintenance_work_mem_kb=self._setting_kb,
            bytes=used.bytes,
            index_passes=used.index_passes,
            one_pass_setting_kb=used.one_pass_setting_kb,
            array=array,
            radix_tree=tree,
            warnings=warnings,
        )

    def _setting_warnings(self, array: StoreForecast) -> Iterator[str]:
        if self._setting_kb < MIN_ARRAY_SETTING_KB:
            yield f"The array's passes are at {setting_text(MIN_ARRAY_SETTING_KB)}, the least 15 and 16 take."
        if array.one_pass_setting_kb is None:
            yield "The array stops at 1 GB, whatever the setting."
        for settings in self._tree.relapses():
            yield (
                f"From {setting_text(settings[0])} to {setting_text(settings[-1])} the radix tree takes "
                "larger blocks, and needs a second pass again."
            )

    def _option_warnings(self, used: StoreForecast, blocks: int, indexes: int) -> Iterator[str]:
        """Where a VACUUM with its default options would do something else."""
        is_slight = self._dead_pages < int(blocks * _BYPASS_PAGE_SHARE) and used.bytes < _BYPASS_BYTES
        if used.index_passes == 1 and is_slight:
            yield "Under 2% of the pages have dead rows: VACUUM skips the pass unless INDEX_CLEANUP is ON."
        if self._uses_tree and indexes > 1:
            yield "This holds for autovacuum and PARALLEL 0. A parallel VACUUM counts its memory differently."
