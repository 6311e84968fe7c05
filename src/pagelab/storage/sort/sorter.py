"""Runs the phases of the external sort: fill the arena, spill it as a run, and merge the runs.

The budget is one allocation: the arena, then a staging area that serves as the radix sort's scratch
space and as the write buffer. Merges use the arena for their read buffers.
"""

import dataclasses
import errno
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import numpy as np

from pagelab.base.units import KB, exact_size, parse_size
from pagelab.errors import Refused
from pagelab.progress import Progress, Step, silent
from pagelab.storage.kernels.jit import announce_compilation
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.sort.arena import (
    ENTRY_BYTES,
    MAX_ARENA_BYTES,
    MAX_FRAME_HEADER_BYTES,
    append,
    gather_frames,
    gather_records,
)
from pagelab.storage.sort.keys import MAX_RECORD_BYTES, SLACK_BYTES, BytesKey, IntegerKey, layout_of
from pagelab.storage.sort.merge import Merge, comfortable_bytes, merge_order
from pagelab.storage.sort.radix import sort_entries
from pagelab.storage.sort.records import Records, checked
from pagelab.storage.sort.tape import Run, Tape

MIN_WORK_MEM_BYTES = 64 * KB
_STAGING_SHARE = 16
_BATCH_BYTES = 256 * KB
_BATCH_RECORDS = 4096


@dataclasses.dataclass(frozen=True)
class SortSummary:
    """`runs` and `merge_passes` are 0 for a sort that stayed in memory."""

    records: int
    runs: int
    merge_passes: int
    temp_bytes: int


class ExternalSort:
    """Add records from any thread, then read them back once, in order. Equal keys keep their order."""

    def __init__(
        self,
        key: IntegerKey | BytesKey,
        work_mem: int | str,
        *,
        directory: str | os.PathLike[str] | None = None,
        progress: Progress = silent,
    ) -> None:
        self._key, self._progress = layout_of(key), progress
        memory = _reserve(parse_size(work_mem))
        staging_bytes = min(len(memory) // _STAGING_SHARE, MAX_RECORD_BYTES + MAX_FRAME_HEADER_BYTES)
        self._max_record_bytes = staging_bytes - MAX_FRAME_HEADER_BYTES
        self._arena_bytes = (len(memory) - staging_bytes - SLACK_BYTES) & -ENTRY_BYTES
        self._arena, self._staging = np.split(memory, [self._arena_bytes + SLACK_BYTES])
        self._bottom, self._top = 0, self._arena_bytes
        self._tape = Tape(directory)
        self._runs: list[Run] = []
        self._source: Merge | _InMemory | None = None
        self._records = self._longest = self._initial_runs = self._merge_passes = 0
        self._is_reading = self._is_closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def summary(self) -> SortSummary:
        """Return the figures so far. They are final once the first batch has been read."""
        return SortSummary(self._records, self._initial_runs, self._merge_passes, self._tape.size_bytes)

    def add(self, records: Records) -> None:
        """Add a batch. The records are copied, so the caller may reuse their arrays."""
        with self._lock, announce_compilation(self._progress):
            self._require_taking_input()
            batch = checked(records, self._key, self._max_record_bytes)
            with self._working():
                bounds = self._append(batch.data, batch.bounds)
                while len(bounds) > 1:
                    self._spill()
                    bounds = self._append(batch.data, bounds)

    def batches(self) -> Iterator[Records]:
        """End the input, and yield all records in order. The sort closes itself after the last."""
        with self._lock:
            self._require_taking_input()
            self._is_reading = True
        return self._read()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._arena = self._staging = np.empty(0, np.uint8)
            self._source = None
            self._tape.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise Refused("this sort is closed", detail="It was read to its end, was closed, or failed.")

    def _require_taking_input(self) -> None:
        self._require_open()
        if self._is_reading:
            raise Refused(
                "this sort is already being read", hint="Add all records first, then read them once."
            )

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Close the sort if a step fails or is interrupted, because that step may have lost records."""
        with self._lock:
            self._require_open()
            try:
                yield
            except BaseException:
                self.close()
                raise

    def _append(self, data: Bytes, bounds: Integers) -> Integers:
        """Copy records into the arena, and return the bounds of those that did not fit."""
        count, size_bytes, longest = append(self._arena, self._bottom, self._top, data, bounds, self._key)
        self._bottom += size_bytes
        self._top -= count * ENTRY_BYTES
        self._records += count
        self._longest = max(self._longest, longest)
        return bounds[count:]

    def _sorted_entries(self) -> Integers:
        entries = self._arena[self._top : self._arena_bytes].view(np.int64).reshape(-1, 2)
        sort_entries(self._arena, entries, self._key, self._staging)
        return entries

    def _write_buffer(self) -> Bytes:
        return self._staging[: max(_BATCH_BYTES, self._longest + MAX_FRAME_HEADER_BYTES)]

    def _spill(self) -> None:
        entries, buffer, start = self._sorted_entries(), self._write_buffer(), self._tape.size_bytes
        while len(entries):
            count, size_bytes = gather_frames(self._arena, entries, buffer)
            self._tape.append(buffer[:size_bytes])
            entries = entries[count:]
        self._runs.append(Run(start, self._tape.size_bytes))
        self._initial_runs += 1
        self._bottom, self._top = 0, self._arena_bytes

    def _merge_of(self, runs: list[Run]) -> Merge:
        """Start a merge of these runs, with any records that are in memory as the last run."""
        free = range(self._bottom, self._top)
        return Merge(self._arena, free, self._key, self._longest, self._tape, runs, self._sorted_entries())

    def _merge_pass(self, order: int) -> None:
        """Merge just enough neighbouring runs to leave a power of `order`: each later pass is then full."""
        wanted = order
        while wanted * order < len(self._runs):
            wanted *= order
        surplus, end, groups = len(self._runs) - wanted, len(self._runs), []
        while surplus:  # Start from the end, where the short run is.
            size = min(order, surplus + 1)
            groups.append(slice(end - size, end))
            surplus, end = surplus - size + 1, end - size
        self._merge_passes += 1
        label, buffer = f"Merging sorted runs, pass {self._merge_passes}", self._write_buffer()
        first_byte, total = self._tape.size_bytes, sum(run.end - run.start for run in self._runs[end:])
        for group in groups:
            merge, start = self._merge_of(self._runs[group]), self._tape.size_bytes
            while size_bytes := merge.take_frames(buffer):
                self._tape.append(buffer[:size_bytes])
                self._progress(Step(label, self._tape.size_bytes - first_byte, total))
            for run in self._runs[group]:
                self._tape.discard(run)
            self._runs[group] = [Run(start, self._tape.size_bytes)]

    def _last_run_can_stay(self) -> bool:
        """Tell whether the last run can stay in memory and still leave the other runs large buffers."""
        free_bytes, runs = self._top - self._bottom, len(self._runs) + 1
        is_roomy = free_bytes >= min(self._arena_bytes // 2, comfortable_bytes(runs))
        return is_roomy and runs <= merge_order(free_bytes, self._longest)

    def _final_source(self) -> "Merge | _InMemory":
        if not self._runs:
            return _InMemory(self._arena, self._sorted_entries())
        if self._last_run_can_stay():
            self._initial_runs += 1
        else:
            self._spill()
            while len(self._runs) > (order := merge_order(self._arena_bytes, self._longest)):
                self._merge_pass(order)
        self._merge_passes += 1
        return self._merge_of(self._runs)

    def _next_batch(self) -> Records:
        data = np.empty(max(_BATCH_BYTES, self._longest), np.uint8)
        bounds = np.empty(_BATCH_RECORDS + 1, np.int64)
        bounds[0] = 0
        with self._working(), announce_compilation(self._progress):
            self._source = self._source or self._final_source()
            count = self._source.take_records(data, bounds)
            if count == 0:
                raise self._tape.failure("read", errno.EIO)
        return Records(data[: bounds[count]], bounds[: count + 1])

    def _read(self) -> Iterator[Records]:
        try:
            self._progress(Step("Sorting records"))
            done = 0
            while done < self._records:
                batch = self._next_batch()
                done += len(batch)
                self._progress(Step("Reading sorted records", done, self._records))
                yield batch
        finally:
            self.close()


class _InMemory:
    """Takes the place of a merge when nothing was spilled."""

    def __init__(self, arena: Bytes, entries: Integers) -> None:
        self._arena, self._entries = arena, entries

    def take_records(self, data: Bytes, bounds: Integers) -> int:
        count = gather_records(self._arena, self._entries, data, bounds)
        self._entries = self._entries[count:]
        return count


def _reserve(size_bytes: int) -> Bytes:
    """Map the sort's memory. Pages count only once written, so a small sort pays for no large budget."""
    if not MIN_WORK_MEM_BYTES <= size_bytes <= MAX_ARENA_BYTES:
        raise Refused(
            f"a sort cannot work in {exact_size(size_bytes)}",
            hint=f"Allow {exact_size(MIN_WORK_MEM_BYTES)} to {exact_size(MAX_ARENA_BYTES)}, with the unit.",
        )
    try:
        mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Refused(
            f"cannot get {exact_size(size_bytes)} of memory to sort in",
            detail=f"{error.strerror}.",
            hint="Lower work_mem.",
        ) from None
    with suppress(OSError):  # The kernel may have been built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
