"""Models the structures in which VACUUM collects dead TIDs. Each is fed a table's pages in one pass.

When the store is full, VACUUM makes a pass over every index and starts it afresh. Pages without dead rows
cannot change the number of passes: they only decide whether a pass starts a little sooner.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.base.units import GB, KB
from pagelab.forecast.limits import MAX_SETTING_KB, ceil_div
from pagelab.forecast.vacuum.local_tree import (
    LIMIT_PER_LEAF_BLOCK,
    MAX_LEAF_BLOCK_BYTES,
    LocalTree,
    leaf_block_cap,
)
from pagelab.forecast.vacuum.shared_tree import LIMIT_PER_SEGMENT, SharedTree, area_bytes, segment_cap

MIN_ARRAY_SETTING_KB, MIN_TREE_SETTING_KB = 1024, 64

_TID_BYTES, _ARRAY_HEADER_BYTES = 6, 8
_LARGEST_ARRAY_BYTES = GB - 1

Needs = dict[range, int]  # This maps each range of settings to the memory that one pass needs, in kB.


class DeadPages(NamedTuple):
    """Pages with dead rows, in ascending order, with the number and the highest offset of those rows."""

    blocks: NDArray[np.int64]
    counts: NDArray[np.int64]
    last_offsets: NDArray[np.int64]


@dataclass(frozen=True)
class StoreForecast:
    """The forecast for one store of dead TIDs. `bytes` would hold all of them at once."""

    bytes: int
    index_passes: int
    one_pass_setting_kb: int | None  # None if no setting is enough.


class ArrayStore:
    """The TID array of PostgreSQL 15 and 16. It is full once one more page of dead rows might not fit."""

    def __init__(self, setting_kb: int, max_rows_per_page: int) -> None:
        size_bytes = min(max(setting_kb, MIN_ARRAY_SETTING_KB) * KB, _LARGEST_ARRAY_BYTES)
        self._page_rows = max_rows_per_page
        self._full_above = (size_bytes - _ARRAY_HEADER_BYTES) // _TID_BYTES - max_rows_per_page
        self._rows = self._rows_before_last_page = self._rows_cleared = self._early_passes = 0

    def add(self, pages: DeadPages) -> None:
        rows_before = self._rows + np.cumsum(pages.counts) - pages.counts
        self._rows_before_last_page = int(rows_before[-1])
        self._rows = self._rows_before_last_page + int(pages.counts[-1])
        while self._rows_before_last_page > (full := self._rows_cleared + self._full_above):
            self._rows_cleared = int(rows_before[rows_before.searchsorted(full, side="right")])
            self._early_passes += 1

    @property
    def ever_fills(self) -> bool:
        return self._rows > self._full_above

    def forecast(self) -> StoreForecast:
        needed_bytes = _ARRAY_HEADER_BYTES + _TID_BYTES * (self._rows_before_last_page + self._page_rows)
        needed_kb = max(ceil_div(needed_bytes, KB), MIN_ARRAY_SETTING_KB)
        return StoreForecast(
            bytes=self._rows * _TID_BYTES,
            index_passes=self._early_passes + 1 if self._rows else 0,
            one_pass_setting_kb=needed_kb if needed_bytes <= _LARGEST_ARRAY_BYTES else None,
        )


class TreeStore:
    """The radix tree of 17 and later. The setting sizes its blocks, so each band of settings has a tree."""

    def __init__(self, setting_kb: int, major: int) -> None:
        self._limit_bytes = setting_kb * KB
        self._limited = LocalTree(major, setting_kb * KB)
        self._bands = {band: LocalTree(major, band.start * KB, unlimited=True) for band in _setting_bands()}
        self._whole = next(tree for band, tree in self._bands.items() if setting_kb in band)

    def add(self, pages: DeadPages) -> None:
        still_fitting = (tree for band, tree in self._bands.items() if _needed_kb(tree) < band.stop)
        for tree in {self._limited, self._whole, *still_fitting}:
            tree.add(*pages)

    @property
    def ever_fills(self) -> bool:
        return self._whole.size_bytes > self._limit_bytes

    def forecast(self) -> StoreForecast:
        return StoreForecast(self._whole.size_bytes, self._limited.passes, _least_enough(self.needs_kb()))

    def needs_kb(self) -> Needs:
        return {band: _needed_kb(tree) for band, tree in self._bands.items()}


class SharedTreeStore:
    """The radix tree of a parallel VACUUM. Its segment size differs for each range of settings."""

    def __init__(self, setting_kb: int) -> None:
        self._limit_bytes = setting_kb * KB
        self._limited, self._whole = SharedTree(self._limit_bytes), SharedTree()

    def add(self, pages: DeadPages) -> None:
        self._limited.add(*pages)
        self._whole.add(*pages)

    @property
    def ever_fills(self) -> bool:
        return area_bytes(self._whole.superblocks, self._limit_bytes) > self._limit_bytes

    def forecast(self) -> StoreForecast:
        size_bytes = area_bytes(self._whole.superblocks, self._limit_bytes) if self._whole.passes else 0
        return StoreForecast(size_bytes, self._limited.passes, _least_enough(self.needs_kb()))

    def needs_kb(self) -> Needs:
        superblocks = self._whole.superblocks_before_last_page
        return {
            band: area_bytes(superblocks, band.start * KB) // KB if superblocks else 0
            for band in _segment_bands()
        }


def _least_enough(needs_kb: Needs) -> int | None:
    enough = (max(needed_kb, band.start) for band, needed_kb in needs_kb.items() if needed_kb < band.stop)
    return next(enough, None)


def relapses(needs_kb: Needs) -> list[range]:
    """Return the settings above the least that is enough, whose larger blocks bring back a second pass."""
    least_kb = _least_enough(needs_kb) or MAX_SETTING_KB
    too_small = (range(band.start, min(needed_kb, band.stop)) for band, needed_kb in needs_kb.items())
    return [settings for settings in too_small if settings and settings.start > least_kb]


def _segment_bands() -> Iterator[range]:
    """Yield all settings in kB, cut where the largest size of a shared segment doubles."""
    start_kb = MIN_TREE_SETTING_KB
    while start_kb <= MAX_SETTING_KB:
        stop_kb = 2 * segment_cap(start_kb * KB) * LIMIT_PER_SEGMENT // KB
        yield range(start_kb, stop_kb)
        start_kb = stop_kb


def _needed_kb(tree: LocalTree) -> int:
    return ceil_div(tree.bytes_before_last_page, KB)


def _setting_bands() -> list[range]:
    """Return all settings in kB, divided where the size of the leaf blocks doubles."""
    bands, start_kb = [], MIN_TREE_SETTING_KB
    while (cap_bytes := leaf_block_cap(start_kb * KB)) < MAX_LEAF_BLOCK_BYTES:
        bands.append(range(start_kb, 2 * cap_bytes * LIMIT_PER_LEAF_BLOCK // KB))
        start_kb = bands[-1].stop
    return [*bands, range(start_kb, MAX_SETTING_KB + 1)]
