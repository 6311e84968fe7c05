"""Holds a batch of records as two flat arrays, the form in which kernels write and read them."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from pagelab.errors import Refused
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Buffer, Bytes, Integers
from pagelab.storage.sort.keys import KeyLayout, holds_key


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Record `i` is `data[bounds[i] : bounds[i + 1]]`."""

    data: Bytes
    bounds: Integers

    @classmethod
    def from_bytes(cls, records: Iterable[bytes]) -> Self:
        listed = list(records)
        bounds = np.cumsum([0, *map(len, listed)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(listed), np.uint8), bounds)

    @classmethod
    def from_array(cls, rows: Buffer) -> Self:
        """Make a record of each item along the first axis. A contiguous array is not copied."""
        rows = np.ascontiguousarray(rows)
        if rows.dtype.hasobject:
            raise Refused("an array of Python objects has no bytes to sort", hint="Use Records.from_bytes.")
        bounds = np.arange(len(rows) + 1, dtype=np.int64) * rows[:1].nbytes
        return cls(rows.reshape(-1).view(np.uint8), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[bytes]:
        return (self.data[start:end].tobytes() for start, end in itertools.pairwise(self.bounds.tolist()))


def checked(records: Records, key: KeyLayout, max_record_bytes: int) -> Records:
    """Validate a batch so that kernels may trust it, and convert it to the types they are compiled for."""
    if not isinstance(records, Records):
        raise Refused(
            f"cannot sort a value of type {type(records).__name__}",
            hint="Wrap it with Records.from_array or Records.from_bytes.",
        )
    data, bounds = np.asarray(records.data), np.asarray(records.bounds)
    if data.dtype != np.uint8 or bounds.dtype.kind not in "iu" or (data.ndim, bounds.ndim) != (1, 1):
        raise Refused("records need a flat uint8 array of data and a flat integer array of bounds")
    if len(bounds) == 0:
        raise Refused("the records have no bounds", hint="Give one more bound than there are records.")
    batch = Records(_read_only(data, np.uint8), _read_only(bounds, np.int64))
    if (index := _first_invalid(batch.data, batch.bounds, key, max_record_bytes)) < len(batch):
        raise _refusal(batch, index, max_record_bytes)
    return batch


def _read_only(array: Buffer, kind: type) -> Buffer:
    view: Buffer = np.require(array, kind, ["C", "ALIGNED"]).view()
    view.flags.writeable = False
    return view


@kernel
def _first_invalid(data: Bytes, bounds: Integers, key: KeyLayout, max_record_bytes: int) -> int:
    for index in range(len(bounds) - 1):
        start, end = bounds[index], bounds[index + 1]
        if not 0 <= start <= end <= len(data) or end - start > max_record_bytes:
            return index
        if not holds_key(key, data, start, end - start):
            return index
    return len(bounds) - 1


def _refusal(batch: Records, index: int, max_record_bytes: int) -> Refused:
    start, end = batch.bounds[index : index + 2].tolist()
    subject, outcome = f"record {index} of the batch", "Nothing of the batch was added."
    if not 0 <= start <= end <= len(batch.data):
        detail = f"Its bounds are {start:,} and {end:,}; the data has {len(batch.data):,} bytes."
        return Refused(f"{subject} does not lie within the data", detail=detail, hint=outcome)
    if end - start > max_record_bytes:
        detail = f"It has {end - start:,} bytes; the limit is {max_record_bytes:,}."
        hint = f"A record must be smaller than a sixteenth of work_mem, and than 16MB. {outcome}"
        return Refused(f"{subject} is too long to sort", detail=detail, hint=hint)
    return Refused(
        f"{subject} ends before its key does", detail=f"It has {end - start:,} bytes.", hint=outcome
    )
