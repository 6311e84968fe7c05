"""Works out how many bytes of images one checkpoint cycle would log with smaller or larger pages.

Think of a relation as a line of data, in block order for a table and in key order for an index. A page of
another size is a window on that line, and it needs an image if a change falls into it.

- A smaller window lies within one page, whose touched slices say how many of its windows are hit.
- A larger window spans `w` pages. Averaged over where its edges fall, a touched page whose next touched
  page is `d` pages on accounts for min(d, w) pages of images. The pages between are taken to be as full.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagelab.forecast.wal.kernels import tables
from pagelab.geometry import PAGE_HEADER_BYTES

Floats = NDArray[np.float64]

WINDOWS = 2.0 ** np.arange(-5, 6)  # Each is a ratio of another block size to the one that was read.

_BLOCK_MASK = (1 << tables.BLOCK_BITS) - 1
_FIRST_MAP_PAGES = 3  # Even the smallest table has this many pages of free space map.
_LAST_LEAF_FILL = 0.6


def image_bytes_by_window(
    pages: NDArray[Any], relation_blocks: NDArray[np.int64], block_size: int
) -> tuple[Floats, Floats]:
    """Return the bytes that each page accounts for in each window, and the part that could only be scaled.

    `pages` have images and are sorted by key. `relation_blocks` has the size of each one's relation.
    """
    kind, sizes = pages["kind"], pages["image_bytes"].astype(float)
    group = np.unique(pages["key"] >> tables.BLOCK_BITS << 3 | kind, return_inverse=True)[1]
    distances = _Distances(pages, group, relation_blocks)
    is_map, is_fixed = kind == tables.MAP_PAGE, kind == tables.FIXED_PAGE
    is_first_map_page = is_map & (pages["key"] & _BLOCK_MASK < _FIRST_MAP_PAGES)
    is_last_leaf = (kind == tables.GIN_POSTING_LEAF) & (pages["right"] == tables.NONE)
    is_guessed = is_map | (kind == tables.OTHER_PAGE)

    images, scaled = np.zeros((2, len(WINDOWS), len(pages)))
    for row, window in enumerate(WINDOWS):
        covered = (
            distances.pages_covered(window) if window >= 1 else _share_hit(pages, window, distances.density)
        )
        found = covered * (np.maximum(sizes - PAGE_HEADER_BYTES, 0) + PAGE_HEADER_BYTES / window)
        found = np.where(is_first_map_page, sizes * window, np.where(is_map | is_fixed, sizes, found))
        found[is_last_leaf] = _last_leaf_bytes(pages[is_last_leaf], window, block_size)
        images[row] = sizes if window == 1 else found
        scaled[row] = (
            found * (is_guessed | ((pages["slices"] == 0) & ~is_fixed & (window < 1))) * (window != 1)
        )
    return images, scaled


def _share_hit(pages: NDArray[Any], window: float, density: Floats) -> Floats:
    width = int(tables.SLICES * window)
    slices = pages["slices"].copy()
    for step in range(width.bit_length() - 1):  # Gather each window's bits in its lowest.
        slices |= slices >> (1 << step)
    lowest_bits = sum(1 << bit for bit in range(0, tables.SLICES, width))
    hit = np.bitwise_count(slices & np.uint32(lowest_bits)) * window
    # Where no record named an item, assume changes at random, as dense as the touched pages around.
    density = np.clip(density, 1e-6, 0.99)
    return np.where(pages["slices"] != 0, hit, (1 - (1 - density) ** window) / density)


def _last_leaf_bytes(leaves: NDArray[Any], window: float, block_size: int) -> Floats:
    """A posting tree gets its new TIDs in its last leaf, which cannot hold more than the whole list."""
    sizes = leaves["image_bytes"].astype(float)
    whole = np.maximum(leaves["list_bytes"], sizes)
    divided = np.where(whole > sizes, sizes * window, _LAST_LEAF_FILL * window * block_size)
    return np.where(whole <= window * block_size, whole, divided)


class _Distances:
    """How far it is from each touched page to the next one of its relation."""

    def __init__(
        self, pages: NDArray[Any], group: NDArray[np.intp], relation_blocks: NDArray[np.int64]
    ) -> None:
        self._group = group
        self._blocks = relation_blocks
        keys, kind = pages["key"], pages["kind"]
        self._in_key_order = (kind >= tables.BTREE_LEAF) & (kind <= tables.GIN_POSTING_LEAF)

        # In block order, a relation's first page follows its last, so the distances add up to its size.
        files = keys >> tables.BLOCK_BITS
        is_last = np.append(files[1:] != files[:-1], True)
        around = relation_blocks - keys + keys[np.searchsorted(files, files)]
        self._in_file = np.maximum(np.where(is_last, around, np.append(np.diff(keys), 0)), 1)

        # In key order, sibling links show a distance of 1, and in a B-tree also one of 2. Beyond that, each
        # further page is taken to be touched with the same chance as the last one that can be seen.
        has_right = pages["right"] != tables.NONE
        is_next = np.isin(pages["right"], keys)
        is_second = has_right & ~is_next & np.isin(pages["right"], pages["left"])
        is_btree = kind == tables.BTREE_LEAF
        self._least = np.where(is_next, 1, np.where(is_btree & ~is_second, 3, 2))
        self._is_known = is_next | is_second
        self._chance = np.where(
            is_btree, self._share(is_second, has_right & ~is_next), self._share(is_next, has_right)
        )
        self._chance[~has_right] = 0
        is_adjacent = np.where(self._in_key_order, is_next, self._in_file == 1)
        self.density = self._share(is_adjacent & (pages["slices"] == 0), pages["slices"] == 0)

    def pages_covered(self, window: float) -> Floats:
        miss = np.minimum(1 - self._chance, 1 - 1e-9)
        further = miss * (1 - miss ** np.maximum(window - self._least, 0)) / (1 - miss)
        linked = np.minimum(self._least, window) + np.where(self._is_known, 0, further)
        # An index cannot give more images than it has pages, less its metapage.
        room = np.maximum(self._blocks - 1, np.bincount(self._group)[self._group])
        linked *= np.minimum(room / np.bincount(self._group, linked)[self._group], 1)
        return np.where(self._in_key_order, linked, np.minimum(self._in_file, window))

    def _share(self, part: NDArray[np.bool_], whole: NDArray[np.bool_]) -> Floats:
        """Return for each page the share of `part` in `whole`, among its relation's pages of its kind."""
        shares: Floats = np.bincount(self._group, part) / np.maximum(np.bincount(self._group, whole), 1)
        return shares[self._group]
