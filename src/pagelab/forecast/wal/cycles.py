"""Follows the WAL from checkpoint to checkpoint. Only the pages of the present cycle are remembered."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagelab.forecast.wal.coverage import WINDOWS, image_bytes_by_window
from pagelab.forecast.wal.images import Images
from pagelab.forecast.wal.kernels import records, tables
from pagelab.forecast.wal.kernels.page_images import image_lsn
from pagelab.forecast.wal.kernels.touches import note_references
from pagelab.forecast.wal.segments import WalFormat
from pagelab.forecast.wal.stream import Batch
from pagelab.geometry import DEFAULT_BLOCK_SIZE, Geometry
from pagelab.storage import load_i64

SPACINGS = (2, 4, 8)  # Rarer checkpoints are forecast by keeping only one in this many.

_SUMS = np.dtype(
    [("images", "f8", len(WINDOWS)), ("scaled", "f8", len(WINDOWS)), ("spared", "f8", len(SPACINGS))]
)


class _HashTable:
    """Rows in the order of their arrival, with slots that find them by key."""

    def __init__(self, row_type: np.dtype[Any]) -> None:
        self.rows = np.zeros(0, row_type)
        self.slots = np.zeros(0, np.int32)

    def reserve(self, used: int, more: int) -> None:
        if used + more > len(self.rows):
            self.refill(self.rows[:used], used + more)

    def refill(self, kept: NDArray[Any], room: int) -> None:
        self.rows = np.zeros(1 << max(room, len(kept)).bit_length(), self.rows.dtype)
        self.rows[: len(kept)] = kept
        self.slots = np.full(2 * len(self.rows), tables.NONE, np.int32)
        tables.fill_slots(np.ascontiguousarray(kept["key"]), self.slots)


class Cycles:
    def __init__(
        self, wal_format: WalFormat, known_blocks: Mapping[int, int], block_size: int | None
    ) -> None:
        """`known_blocks` has the sizes of the relations that the cluster has named."""
        self._format = wal_format
        self._known_blocks = known_blocks
        self._assumed_block_size = block_size or DEFAULT_BLOCK_SIZE
        self._pages, self._relations = _HashTable(tables.PAGE), _HashTable(tables.RELATION)
        self._states = np.zeros(1, tables.STATE)
        self._state = self._states[0]
        self._state["has_one_prune_record"] = wal_format.major.has_one_prune_record
        self._kept_lsns = [0] * len(SPACINGS)  # Where the present cycle would have begun at each spacing.
        self._cycles_since_gap = 0
        self.images = Images()
        self.sums = np.zeros(0, _SUMS)
        self.cycles = 0
        self.longest_run = 0  # The most cycles that followed each other without a gap.

    @property
    def block_size(self) -> int:
        return self.images.block_size or self._assumed_block_size

    @property
    def relations(self) -> NDArray[Any]:
        return self._relations.rows[: self._state["relations"]]

    def add(self, batch: Batch) -> None:
        expanded, references = self.images.expand(batch), batch.references
        self._state["block_size"] = self.block_size
        self._state["chunk_bytes"] = Geometry.of(self.block_size).toast_chunk_bytes
        if not self._state["cycle_lsn"]:
            self._begin_cycle(self._format.lsn_of(int(references[0]["position"])))
        if batch.follows_gap:  # If a checkpoint began in the gap, the next repeated image shows it.
            self._cycles_since_gap = 0
        while len(references):
            self._pages.reserve(int(self._state["pages"]), len(references))
            self._relations.reserve(len(self.relations), len(references))
            noted = note_references(
                batch.content,
                expanded,
                references,
                self._pages.rows,
                self._pages.slots,
                self._relations.rows,
                self._relations.slots,
                self._states,
            )
            references = references[noted:]
            if len(references) and references[0]["block_id"] == records.NO_BLOCK:
                self._note_checkpoint_record(batch, references[0])
                references = references[1:]
            elif len(references):
                self._note_repeated_image(
                    references[0], expanded if references[0]["method"] else batch.content
                )

    def finish(self) -> None:
        self._add_up(self._pages.rows[: self._state["pages"]])

    def _note_repeated_image(self, reference: Any, source: Any) -> None:
        """A checkpoint began between the page's last change and this image of it."""
        lsn = self._format.lsn_of(int(reference["position"]))
        self._begin_cycle(lsn)
        if image_lsn(source[reference["image_at"] :]) > lsn:  # Only a damaged page has an LSN in the future.
            reference["is_applied"] = False

    def _note_checkpoint_record(self, batch: Batch, reference: Any) -> None:
        if reference["operation"] == records.XLOG_CHECKPOINT_REDO:
            redo_lsn = self._format.lsn_of(int(reference["position"]))
        else:
            redo_lsn = (
                load_i64(batch.content, int(reference["main_at"])) if reference["main_bytes"] >= 8 else 0
            )
        if redo_lsn > self._state["cycle_lsn"]:
            self._begin_cycle(redo_lsn)

    def _begin_cycle(self, lsn: int) -> None:
        """End the present cycle at `lsn`. Pages that were first touched after it belong to the new one."""
        pages = self._pages.rows[: self._state["pages"]]
        ended = int(np.searchsorted(pages["position"], self._format.position_of(lsn)))
        self._add_up(pages[:ended])
        kept = pages[ended:].copy()
        kept["origin"] = np.where(kept["origin"] >= ended, kept["origin"] - ended, np.arange(len(kept)))
        self._pages.refill(kept, 0)
        self._state["pages"], self._state["cycle_lsn"] = len(kept), lsn

    def _add_up(self, pages: NDArray[Any]) -> None:
        self.sums = np.append(self.sums, np.zeros(len(self.relations) - len(self.sums), _SUMS))
        if not len(pages):  # An idle server's checkpoints do not count.
            return
        for index, spacing in enumerate(SPACINGS):
            if self._cycles_since_gap % spacing == 0:
                self._kept_lsns[index] = int(self._state["cycle_lsn"])
        self.cycles += 1
        self._cycles_since_gap += 1
        self.longest_run = max(self.longest_run, self._cycles_since_gap)

        imaged = np.flatnonzero(pages["image_bytes"])
        if not len(imaged):
            return
        pages = pages[imaged[np.argsort(pages["key"][imaged])]]
        numbers, firsts, counts = np.unique(pages["key"] >> tables.RELATION_SHIFT, True, return_counts=True)
        relations = self.relations[numbers]
        blocks = np.maximum(
            relations["blocks"], [self._known_blocks.get(key, 0) for key in relations["key"].tolist()]
        )
        images, scaled = image_bytes_by_window(pages, np.repeat(blocks, counts), self.block_size)
        # An image shows when its page last changed. Without a kept checkpoint since, it would be spared.
        spared = pages["stored_bytes"] * (pages["previous_lsn"] > np.array(self._kept_lsns)[:, None]).astype(
            float
        )
        for name, values in (("images", images), ("scaled", scaled), ("spared", spared)):
            self.sums[name][numbers] += np.add.reduceat(values, firsts, axis=1).T
