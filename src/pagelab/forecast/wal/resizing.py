"""Turns what was counted for each relation into its WAL at another block size."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.forecast.wal.coverage import WINDOWS, Floats
from pagelab.geometry import BLOCK_SIZES


class Resized(NamedTuple):
    """Each field has a figure for each relation. Images are not compressed."""

    record_bytes: Floats
    image_bytes: Floats
    scaled_share: Floats  # The share of the relation's WAL that could not be counted page by page.
    moved_share: Floats  # The share of its values that would move into or out of TOAST.


def resize(relations: NDArray[Any], sums: NDArray[Any], source_size: int, block_size: int) -> Resized:
    record_bytes = relations["record_bytes"].astype(float)
    if block_size == source_size:
        return Resized(record_bytes, relations["image_bytes"].astype(float), *np.zeros((2, len(relations))))
    size = BLOCK_SIZES.index(block_size)
    is_toast = relations["chunks"] > 0
    chunk_ratio = np.where(is_toast, relations["chunks_at"][:, size] / np.maximum(relations["chunks"], 1), 1)
    inline_share = relations["inline_bytes"][:, size] / np.maximum(relations["chunk_bytes"], 1)
    indexed, owned = relations["indexed_toast"] - 1, relations["own_toast"] - 1

    # A TOAST index grows or shrinks with the number of chunks, so a page spans that much less or more of it.
    growth = np.where(indexed >= 0, chunk_ratio[indexed], 1)
    windows = block_size / source_size / np.maximum(growth, 1e-9)
    image_bytes = growth * _at_windows(sums["images"], windows) + relations["forced_bytes"]
    scaled_bytes = growth * _at_windows(sums["scaled"], windows)
    # Values that leave a TOAST table touch about as many pages in its table, where the rows then follow them.
    leaving = inline_share * image_bytes
    arriving = np.where(owned >= 0, leaving[owned], 0)
    image_bytes = np.maximum(image_bytes - leaving, arriving)

    # Apart from the values themselves, the records of a TOAST table and its index go by the number of chunks.
    # A record that has an image leaves its chunk out, so larger chunks leave out more.
    values, logged = relations["chunk_bytes"], relations["logged_chunk_bytes"]
    chunk_growth = inline_share + (1 - inline_share) ** 2 / np.maximum(chunk_ratio, 1e-9)
    record_bytes = (record_bytes - logged) * np.where(indexed >= 0, growth, chunk_ratio)
    record_bytes += np.maximum(values - (values - logged) * chunk_growth, 0)
    record_bytes += (
        relations["record_change"][:, size] - relations["record_change"][:, BLOCK_SIZES.index(source_size)]
    )

    wide = relations["wide_row_bytes"]
    newly_wide = np.maximum(wide[:, size] - wide[:, BLOCK_SIZES.index(source_size)], 0)
    moved_share = np.maximum(newly_wide / np.maximum(relations["row_bytes"], 1), inline_share)
    moved_share = np.maximum(moved_share, arriving / np.maximum(image_bytes, 1))
    unplaced_share = relations["unplaced_references"] / np.maximum(relations["references"], 1)
    counted_share = 1 - scaled_bytes / np.maximum(record_bytes + image_bytes, 1)
    counted_share *= (1 - moved_share) * np.where(relations["image_bytes"] > 0, 1 - unplaced_share, 1)
    return Resized(np.maximum(record_bytes, 0), image_bytes, 1 - counted_share, moved_share)


def _at_windows(curves: Floats, windows: Floats) -> Floats:
    """Read each relation's curve at its own window. Below the smallest, bytes are in proportion to it."""
    upper = np.clip(np.searchsorted(WINDOWS, windows), 1, len(WINDOWS) - 1)
    rows = np.arange(len(curves))
    weight = np.clip(windows / WINDOWS[upper - 1] - 1, 0, 1)
    between: Floats = curves[rows, upper - 1] * (1 - weight) + curves[rows, upper] * weight
    between *= np.minimum(windows / WINDOWS[0], 1)
    return between
