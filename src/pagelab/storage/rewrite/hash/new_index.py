"""Builds a hash index from entries that come in any order."""

import os
from collections.abc import Iterator

import numpy as np

from pagelab.base.units import format_size
from pagelab.storage.files.forks import INIT_FORK
from pagelab.storage.format import hash as layout
from pagelab.storage.format.hash import META, Meta
from pagelab.storage.format.page import aligned
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.carried_index import IndexSize
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.destination import TooLarge, require_addressable
from pagelab.storage.rewrite.hash import new_pages
from pagelab.storage.rewrite.hash.new_pages import RECORD_WORDS
from pagelab.storage.sort import ExternalSort, IntegerKey, Records
from pagelab.storage.sort.sorter import MIN_WORK_MEM_BYTES

_KEY = IntegerKey(signed=False)
_LEAST_BUCKETS, _MOST_BUCKETS = 2, 1 << 30
_SORT_BYTES_PER_ENTRY = 36  # A record takes 32 bytes in the sort, which needs a sixteenth more as scratch.


class HashBuilder:
    """Writes one new hash index, with the buckets that CREATE INDEX would give the expected entries.

    The size follows from the number of entries in each bucket, so nothing is sorted unless pages are kept.
    """

    def __init__(self, context: RewriteContext, index: Relation, path: str, expected_entries: int) -> None:
        self._context, self._index, self._path = context, index, path
        self._block_size = context.geometry.block_size
        fillfactor = index.number_option("fillfactor", layout.DEFAULT_FILLFACTOR)
        self._ffactor = layout.entries_per_bucket(self._block_size, fillfactor)
        self._bucket_sizes = np.zeros(self._buckets_for(expected_entries), np.int64)
        self._sort: ExternalSort | None = None

    def close(self) -> None:
        if self._sort:
            self._sort.close()

    def suits(self, entries: int) -> bool:
        """Tell whether this many entries call for the number of buckets that was chosen."""
        return self._buckets_for(entries) == len(self._bucket_sizes)

    def add(self, codes: Integers, tids: Integers, live: int) -> None:
        """Add entries. `live` must be the number of `tids` that are not GONE."""
        records = np.empty((live, RECORD_WORDS), np.int64)
        new_pages.make_records(codes, tids, self._bucket_sizes, records)
        if live and self._context.destination.keeps_pages:
            self._sort = self._sort or self._make_sort()
            self._sort.add(Records.from_array(records))

    def finish(self, hash_function: int, progress_bytes: float) -> IndexSize:
        """Write the index, and report `progress_bytes` on the way. The metapage names the function's OID."""
        sizes, entries = self._bucket_sizes, int(self._bucket_sizes.sum())
        overflow_pages = int((np.maximum(sizes - 1, 0) // layout.entries_per_page(self._block_size)).sum())
        spares = self._with_bitmaps(overflow_pages)
        require_addressable(1 + len(sizes) + spares, self._context.geometry)
        if self._context.destination.keeps_pages:
            self._write(self._path, sizes, self._sorted_records(progress_bytes), hash_function)
            if self._index.persistence == "unlogged":
                self._write(
                    self._path + INIT_FORK, np.zeros(_LEAST_BUCKETS, np.int64), iter(()), hash_function
                )
        if not self._sort:
            self._context.tick(progress_bytes)
        return IndexSize(1 + len(sizes) + spares, entries)

    def _buckets_for(self, entries: int) -> int:
        """Round up to a whole splitpoint phase, whose pages the server would allocate in any case."""
        needed = min(max(-(-entries // self._ffactor), _LEAST_BUCKETS), _MOST_BUCKETS)
        return layout.buckets_through(layout.phase_of(needed - 1))

    def _make_sort(self) -> ExternalSort:
        ample_bytes = len(self._bucket_sizes) * self._ffactor * _SORT_BYTES_PER_ENTRY
        return ExternalSort(
            _KEY,
            max(min(ample_bytes, self._context.index_sort_bytes), MIN_WORK_MEM_BYTES),
            directory=os.path.dirname(self._path),
            progress=lambda _: self._context.tick(0),
        )

    def _with_bitmaps(self, overflow_pages: int) -> int:
        """Return the number of spare pages, which are these and the bitmap pages that cover them."""
        covered = 8 * layout.bitmap_bytes(self._block_size) - 1  # A bitmap's first bit is its own.
        most_pages = covered * layout.most_bitmaps(self._block_size)
        if overflow_pages > most_pages:
            raise TooLarge(
                "it needs more overflow pages than a hash index can have",
                detail=f"They would take {format_size(overflow_pages * self._block_size)}; "
                f"at this block size the limit is {format_size(most_pages * self._block_size)}.",
                hint="Lower its fillfactor, replace it with a B-tree, or choose a larger block size.",
            )
        return overflow_pages + max(-(-overflow_pages // covered), 1)

    def _sorted_records(self, progress_bytes: float) -> Iterator[Integers]:
        if self._sort:
            total = self._sort.summary.records
            for batch in self._sort.batches():
                yield batch.data.view(np.int64).reshape(-1, RECORD_WORDS)
                self._context.tick(progress_bytes * len(batch) / total)

    def _write(self, path: str, sizes: Integers, batches: Iterator[Integers], hash_function: int) -> None:
        write, buffer = self._context.destination.write, self._context.buffers.new_pages
        primaries, spares = buffer[: len(buffer) // 2], buffer[len(buffer) // 2 :]
        state = np.zeros(new_pages.STATE_LENGTH, np.int64)
        records, written_primaries = np.empty((0, RECORD_WORDS), np.int64), 0
        while True:
            taken, is_full = new_pages.fill_pages(records, sizes, state, primaries, spares)
            records, is_done = records[taken:], state[new_pages.BUCKET] == len(sizes)
            if not is_full and not is_done:
                records = np.concatenate([records, next(batches)])
                continue
            waiting_primaries, waiting_spares = state[new_pages.WAITING_PRIMARIES :].tolist()
            if waiting_primaries:
                write(path, 1 + written_primaries, primaries[:waiting_primaries])
            if waiting_spares:
                first_spare = int(state[new_pages.SPARES]) - waiting_spares
                write(path, 1 + len(sizes) + first_spare, spares[:waiting_spares])
            written_primaries += waiting_primaries
            state[new_pages.WAITING_PRIMARIES :] = 0
            if is_done:
                break
        next(batches, None)  # This lets the last batch report its progress.
        content = self._metadata(sizes, int(state[new_pages.SPARES]), hash_function)
        new_pages.fill_metapage(buffer[0], np.frombuffer(content, np.uint8))
        write(path, 0, buffer[:1])

    def _metadata(self, sizes: Integers, spares: int, hash_function: int) -> bytes:
        buckets, bitmap_bytes = len(sizes), layout.bitmap_bytes(self._block_size)
        bitmap_blocks = 1 + buckets + np.arange(0, spares, 8 * bitmap_bytes)
        meta = Meta(
            magic=layout.MAGIC,
            version=layout.VERSION,
            ntuples=float(sizes.sum()),
            ffactor=self._ffactor,
            bsize=layout.usable_bytes(self._block_size),
            bmsize=bitmap_bytes,
            bmshift=(8 * bitmap_bytes).bit_length() - 1,
            maxbucket=buckets - 1,
            highmask=layout.mask_covering(buckets),
            lowmask=layout.mask_covering(buckets) >> 1,
            ovflpoint=layout.phase_of(buckets - 1),
            firstfree=0,
            nmaps=len(bitmap_blocks),
            procid=hash_function,
        )
        spares_by_phase = [0] * layout.MOST_PHASES
        spares_by_phase[meta.ovflpoint] = spares
        content = META.pack(*meta, *spares_by_phase) + bitmap_blocks.astype("<u4").tobytes()
        return content.ljust(aligned(META.size + 4 * layout.most_bitmaps(self._block_size)), b"\0")
