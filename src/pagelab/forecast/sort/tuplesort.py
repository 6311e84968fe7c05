"""Models how PostgreSQL's sort spends work_mem while it takes in rows.

The sort counts less than the process really allocates: one array of slots, a charge for each tuple, and a
buffer for each tape once it spills. Every tuple here costs the same, so the model can jump from one growth of
the array to the next.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pagelab.forecast.columns import Column
from pagelab.forecast.limits import align
from pagelab.pgdata.majors import major_version

Allocator = Literal["aset", "generation", "bump"]

MIN_WORK_MEM_KB = 64
MAX_RUNS = MAX_SLOTS = (1 << 31) - 1

_SLOT_BYTES = 24
_FIRST_SLOTS = 1024
_MIN_MERGE_ORDER, _MAX_MERGE_ORDER = 6, 500
_BLOCKS_PER_MERGE_INPUT = 34
_LARGEST_ROUNDED_ASET_CHUNK = 8192
_LENGTH_WORD_BYTES = 4
_UNWRITTEN_HEADER_BYTES = 10
_DATUM_BYTES = 8


class RowCost(NamedTuple):
    charge_bytes: int
    tape_bytes: int


def usual_allocator(major: int) -> Allocator:
    """Return the allocator of a sort without LIMIT. With a LIMIT, every release uses aset."""
    return "bump" if major_version(major).sorts_in_bump_context else "generation"


def sorts_bare_values(major: int, columns: Sequence[Column]) -> bool:
    """Tell whether the rows are single values that are sorted without a tuple around them."""
    return len(columns) == 1 and (
        columns[0].by_value or major_version(major).sorts_single_values_by_reference
    )


def tuple_cost(major: int, allocator: Allocator, tuple_bytes: int) -> RowCost:
    written = tuple_bytes - _UNWRITTEN_HEADER_BYTES
    return RowCost(_chunk_bytes(major, allocator, tuple_bytes), _LENGTH_WORD_BYTES + written)


def value_cost(major: int, minor: int | None, allocator: Allocator, column: Column) -> RowCost:
    if column.by_value:  # The value is stored in its slot.
        return RowCost(0, _LENGTH_WORD_BYTES + _DATUM_BYTES)
    is_charged = minor is None or minor >= major_version(major).first_minor_counting_sorted_values
    charge = _chunk_bytes(major, allocator, column.size_bytes) if is_charged else 0
    return RowCost(charge, _LENGTH_WORD_BYTES + column.size_bytes)


class SortMemory(NamedTuple):
    major: int
    block_size: int
    charge_bytes: int
    budget_bytes: int

    @property
    def merge_order(self) -> int:
        affordable = self.budget_bytes // (_BLOCKS_PER_MERGE_INPUT * self.block_size)
        return min(max(affordable, _MIN_MERGE_ORDER), _MAX_MERGE_ORDER)

    @property
    def first_run(self) -> int:
        """Return the number of rows that makes the sort spill. One row fewer stays in memory."""
        return self._tuples_until_full(self._slots(), 0)

    @property
    def later_runs(self) -> int:
        return self._tuples_until_full(self._slots(), self.tape_buffer_bytes)

    @property
    def tape_buffer_bytes(self) -> int:
        """Return the charge for the tape buffers, which is 0 if they would leave no room for tuples."""
        buffers = self.merge_order * self.block_size
        return buffers if buffers + self._array_bytes(self._slots()) < self.budget_bytes else 0

    def bytes_in_memory(self, rows: int) -> int:
        return self._array_bytes(self._slots(rows)) + rows * self.charge_bytes

    def _slots(self, rows: int = MAX_SLOTS) -> int:
        """Return the size of the array after `rows` rows. It grows just before its last slot is taken."""
        slots = _FIRST_SLOTS
        while slots <= rows:
            used = self._array_bytes(slots) + slots * self.charge_bytes
            available = self.budget_bytes - used
            if used <= available and slots < MAX_SLOTS // 2:
                slots *= 2
                continue
            # The last step takes what is left, in floating point as the server does.
            wanted = MAX_SLOTS if used <= available else int(slots * (self.budget_bytes / used))
            wanted = min(wanted, MAX_SLOTS)
            return wanted if 0 < (wanted - slots) * _SLOT_BYTES <= available else slots
        return slots

    def _tuples_until_full(self, slots: int, reserved_bytes: int) -> int:
        """Count the tuples of a run, including the one that exceeds the budget."""
        if not self.charge_bytes:
            return slots
        room = self.budget_bytes - self._array_bytes(slots) - reserved_bytes
        return min(slots, room // self.charge_bytes + 1)

    def _array_bytes(self, slots: int) -> int:
        return _chunk_bytes(self.major, "aset", slots * _SLOT_BYTES)


def _chunk_bytes(major: int, allocator: Allocator, size: int) -> int:
    if allocator == "bump":
        return align(size)
    header = 8 if major_version(major).has_small_chunk_headers else {"aset": 16, "generation": 24}[allocator]
    if allocator == "aset" and size <= _LARGEST_ROUNDED_ASET_CHUNK:
        return header + align(1 << (size - 1).bit_length())
    return header + align(size)
