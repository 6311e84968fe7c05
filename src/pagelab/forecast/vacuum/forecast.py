"""Predicts how many times a VACUUM will read a table's indexes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pagelab.base.units import MB
from pagelab.errors import Refused
from pagelab.forecast.limits import check_major, check_setting, setting_text
from pagelab.forecast.vacuum.dead_stores import (
    MIN_ARRAY_SETTING_KB,
    MIN_TREE_SETTING_KB,
    ArrayStore,
    DeadPages,
    SharedTreeStore,
    StoreForecast,
    TreeStore,
    relapses,
)
from pagelab.geometry import Geometry
from pagelab.pgdata.majors import NEWEST_MAJOR, major_version

Choice = Literal["auto", "on", "off"]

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
    index_cleanup: Choice
    parallel: bool
    bytes: int
    index_passes: int
    one_pass_setting_kb: int | None
    array: StoreForecast
    radix_tree: StoreForecast
    warnings: tuple[str, ...]


def check_choice(name: str, choice: str) -> None:
    if choice not in get_args(Choice):
        raise Refused(f'invalid value "{choice}" for {name}', hint="Choose auto, on or off.")


class VacuumModel:
    """Feeds a table's dead pages to both the array and the radix tree, in constant memory."""

    def __init__(
        self, geometry: Geometry, major: int, setting_kb: int, index_cleanup: Choice, *, parallel: bool
    ) -> None:
        check_major(major)
        self._uses_tree = major_version(major).keeps_dead_tids_in_tree
        least_kb = MIN_TREE_SETTING_KB if self._uses_tree else MIN_ARRAY_SETTING_KB
        check_setting("maintenance_work_mem", setting_kb, least_kb, major)
        self._geometry, self._major, self._setting_kb = geometry, major, setting_kb
        self._index_cleanup = index_cleanup
        self._parallel = parallel and index_cleanup != "off"
        self._array = ArrayStore(setting_kb, geometry.max_rows_per_page)
        self._tree = (
            SharedTreeStore(setting_kb)
            if self._parallel
            else TreeStore(setting_kb, major if self._uses_tree else NEWEST_MAJOR)
        )
        self._dead_rows = self._dead_pages = self._last_dead_block = 0

    def add(self, pages: DeadPages) -> None:
        if len(pages.blocks):
            self._array.add(pages)
            self._tree.add(pages)
            self._dead_rows += int(pages.counts.sum())
            self._dead_pages += len(pages.blocks)
            self._last_dead_block = int(pages.blocks[-1])

    def forecast(
        self, blocks: int, warnings: tuple[str, ...], relation: str | None = None, indexes: int | None = None
    ) -> VacuumForecast:
        """Return the result. A table that is only described has no name, and is assumed to have an index."""
        array, tree = self._with_bypass(self._array, blocks), self._with_bypass(self._tree, blocks)
        if indexes == 0 or self._index_cleanup == "off":
            array = StoreForecast(array.bytes, 0, MIN_ARRAY_SETTING_KB)
            tree = StoreForecast(tree.bytes, 0, MIN_TREE_SETTING_KB)
        used = tree if self._uses_tree else array
        if indexes == 0:
            warnings += ("The table has no index, so VACUUM does not need to remember dead rows.",)
        elif self._index_cleanup == "off":
            warnings += ("Index cleanup is off, so VACUUM leaves the dead rows' entries in the indexes.",)
        elif used.index_passes:
            warnings += tuple(self._setting_warnings(array))
        elif self._dead_rows:
            warnings += ("Under 2% of the pages have dead rows, so VACUUM skips index cleanup.",)
        return VacuumForecast(
            major=self._major,
            block_size=self._geometry.block_size,
            relation=relation,
            indexes=indexes,
            blocks=blocks,
            dead_rows=self._dead_rows,
            dead_pages=self._dead_pages,
            maintenance_work_mem_kb=self._setting_kb,
            index_cleanup=self._index_cleanup,
            parallel=self._parallel,
            bytes=used.bytes,
            index_passes=used.index_passes,
            one_pass_setting_kb=used.one_pass_setting_kb,
            array=array,
            radix_tree=tree,
            warnings=warnings,
        )

    def _with_bypass(self, store: ArrayStore | TreeStore | SharedTreeStore, blocks: int) -> StoreForecast:
        """Apply VACUUM's rule that skips index cleanup for few dead rows.

        It applies only after the last page.
        """
        found = store.forecast()
        is_at_the_end = found.index_passes == 1 and (
            not store.ever_fills or self._last_dead_block == blocks - 1
        )
        is_slight = self._dead_pages < int(blocks * _BYPASS_PAGE_SHARE) and found.bytes < _BYPASS_BYTES
        is_skipped = self._index_cleanup == "auto" and is_at_the_end and is_slight
        return replace(found, index_passes=0) if is_skipped else found

    def _setting_warnings(self, array: StoreForecast) -> Iterator[str]:
        if self._setting_kb < MIN_ARRAY_SETTING_KB:
            yield f"The array is shown at {setting_text(MIN_ARRAY_SETTING_KB)}, the minimum of 15 and 16."
        if array.one_pass_setting_kb is None:
            yield "The array stops at 1 GB, whatever the setting."
        for settings in relapses(self._tree.needs_kb()):
            yield (
                f"From {setting_text(settings[0])} to {setting_text(settings[-1])} the radix tree takes "
                "larger blocks, and needs a second pass again."
            )
