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

    # A relation's data can grow or shrink: a TOAST index with the number of chunks, and a table by the values
    # that leave its TOAST table. A page then spans that much less or more of the data as it was read.
    taken_in = np.where(owned >= 0, (inline_share * relations["blocks"])[owned], 0)
    growth = np.where(
        indexed >= 0, chunk_ratio[indexed], 1 - inline_share + taken_in / np.maximum(relations["blocks"], 1)
    )
    windows = block_size / source_size / np.maximum(growth, 1e-9)
    image_bytes = growth * _at_windows(sums["images"], windows) + relations["forced_bytes"]
    scaled_bytes = growth * _at_windows(sums["scaled"], windows)

    # Apart from the values themselves, the records of a TOAST table and its index go by the number of chunks.
    values = relations["logged_chunk_bytes"]
    record_bytes = values + (record_bytes - values) * np.where(indexed >= 0, growth, chunk_ratio)
    record_bytes += (
        relations["record_change"][:, size] - relations["record_change"][:, BLOCK_SIZES.index(source_size)]
    )

    wide = relations["wide_row_bytes"]
    newly_wide = np.maximum(wide[:, size] - wide[:, BLOCK_SIZES.index(source_size)], 0)
    moved_share = np.maximum(newly_wide / np.maximum(relations["row_bytes"], 1), inline_share)
    moved_share = np.maximum(moved_share, np.where(owned >= 0, inline_share[owned], 0))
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
