"""Predicts the runs, merge passes and temporary space of a serial sort."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from pagelab.base.units import KB, format_size
from pagelab.errors import Refused
from pagelab.forecast.columns import row_width
from pagelab.forecast.limits import MAX_SETTING_KB, check_block_size, check_major, check_setting, least
from pagelab.forecast.sort import tuplesort
from pagelab.forecast.sort.tapes import Runs, merge_inputs, written_bytes
from pagelab.forecast.sort.tuplesort import MAX_RUNS, MAX_SLOTS, MIN_WORK_MEM_KB, Allocator, SortMemory
from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.pgdata.majors import NEWEST_MAJOR, major_version

DEFAULT_WORK_MEM_KB = 4096
_MAX_ROWS = 10**15


@dataclass(frozen=True)
class PassThreshold:
    """From this work_mem up to the next threshold, the sort takes this many merge passes."""

    work_mem_kb: int
    merge_passes: int


@dataclass(frozen=True)
class SortForecast:
    """A sort that stays in memory has no runs and no merge passes.

    docs/reference/forecast.md explains each field.
    """

    major: int
    block_size: int
    allocator: Allocator
    rows: int
    tuple_bytes: int
    work_mem_kb: int
    random_access: bool
    charged_bytes_per_tuple: int
    runs: int
    tuples_in_first_run: int
    tuples_per_run: int
    merge_order: int
    merge_passes: int
    memory_bytes: int | None
    temp_bytes: int
    temp_bytes_written: int
    in_memory_work_mem_kb: int | None
    thresholds: tuple[PassThreshold, ...]
    warnings: tuple[str, ...]


def forecast_sort(
    rows: int,
    *,
    tuple_bytes: int | None = None,
    columns: str | None = None,
    work_mem_kb: int = DEFAULT_WORK_MEM_KB,
    major: int = NEWEST_MAJOR,
    minor: int | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    allocator: Allocator | None = None,
    random_access: bool = False,
) -> SortForecast:
    """Predict a sort of rows whose width is given as `tuple_bytes` or as `columns`, like "int, text(20)".

    Without `minor`, it is for the latest release of the major.
    """
    _check(rows, work_mem_kb, major, block_size, allocator)
    tuple_bytes, types = row_width(tuple_bytes, columns)
    allocator = allocator or tuplesort.usual_allocator(major)
    if tuplesort.sorts_bare_values(major, types):
        cost = tuplesort.value_cost(major, minor, allocator, types[0])
    else:
        cost = tuplesort.tuple_cost(major, allocator, tuple_bytes)

    def memory_at(setting_kb: int) -> SortMemory:
        return SortMemory(major, block_size, cost.charge_bytes, setting_kb * KB)

    memory = memory_at(work_mem_kb)
    runs = _runs(rows, memory)
    written = written_bytes(
        runs, memory.merge_order, cost.tape_bytes, block_size, random_access=random_access
    )
    thresholds = tuple(_thresholds(rows, memory_at))
    uncharged_bytes = types[0].size_bytes if not cost.charge_bytes and not types[0].by_value else 0
    warnings = list(_warnings(rows, memory, allocator, uncharged_bytes))
    first_minor = major_version(major).first_minor_counting_sorted_values
    if minor is None and first_minor and len(types) == 1 and not types[0].by_value:
        warnings.append(
            f"Releases before {major}.{first_minor} do not count the values of this single column against "
            f"work_mem. For one of those, name it, as in --pg {major}.{first_minor - 1}."
        )
    return SortForecast(
        major=major,
        block_size=block_size,
        allocator=allocator,
        rows=rows,
        tuple_bytes=tuple_bytes,
        work_mem_kb=work_mem_kb,
        random_access=random_access,
        charged_bytes_per_tuple=cost.charge_bytes,
        runs=runs.number,
        tuples_in_first_run=memory.first_run,
        tuples_per_run=memory.later_runs,
        merge_order=memory.merge_order,
        merge_passes=_merge_passes(rows, memory),
        memory_bytes=None if runs.number else memory.bytes_in_memory(rows),
        temp_bytes=max(written, default=0),  # A pass writes into the blocks that it has read.
        temp_bytes_written=sum(written),
        in_memory_work_mem_kb=next((step.work_mem_kb for step in thresholds if not step.merge_passes), None),
        thresholds=thresholds,
        warnings=tuple(warnings),
    )


def _check(rows: int, work_mem_kb: int, major: int, block_size: int, allocator: str | None) -> None:
    check_major(major)
    check_block_size(block_size)
    check_setting("work_mem", work_mem_kb, MIN_WORK_MEM_KB, major)
    if not 0 <= rows <= _MAX_ROWS:
        raise Refused(f"cannot forecast a sort of {rows:,} rows", hint=f"Choose from 0 to {_MAX_ROWS:,}.")
    if allocator is not None and allocator not in get_args(Allocator):
        raise Refused(
            f'there is no allocator "{allocator}"', hint=f"Choose one of {', '.join(get_args(Allocator))}."
        )


def _runs(rows: int, memory: SortMemory) -> Runs:
    return Runs.cut(rows, memory.first_run, memory.later_runs)


def _merge_passes(rows: int, memory: SortMemory) -> int:
    return len(merge_inputs(_runs(rows, memory), memory.merge_order))


def _thresholds(rows: int, memory_at: Callable[[int], SortMemory]) -> Iterator[PassThreshold]:
    """Yield each work_mem at which the number of merge passes changes.

    More memory never adds a pass, except at the one setting where the tape buffers start to be charged. So
    each side of that setting can be bisected.
    """

    def passes_at(setting_kb: int) -> int:
        return _merge_passes(rows, memory_at(setting_kb))

    def following(step: PassThreshold, high_kb: int) -> int | None:
        return least(step.work_mem_kb, high_kb, lambda kb: passes_at(kb) < step.merge_passes)

    charged_kb = least(MIN_WORK_MEM_KB, MAX_SETTING_KB, lambda kb: memory_at(kb).tape_buffer_bytes > 0)
    assert charged_kb is not None  # The array stops growing long before the largest setting.
    previous_passes = None
    for low_kb, high_kb in ((MIN_WORK_MEM_KB, charged_kb - 1), (charged_kb, MAX_SETTING_KB)):
        setting_kb = low_kb if low_kb <= high_kb else None
        while setting_kb is not None:
            threshold = PassThreshold(setting_kb, passes_at(setting_kb))
            if threshold.merge_passes != previous_passes:
                yield threshold
            previous_passes = threshold.merge_passes
            setting_kb = following(threshold, high_kb)


def _warnings(rows: int, memory: SortMemory, allocator: Allocator, uncharged_bytes: int) -> Iterator[str]:
    if allocator not in ("aset", tuplesort.usual_allocator(memory.major)):
        yield f"PostgreSQL {memory.major} never sorts with {allocator}: the forecast is for a patched server."
    if uncharged_bytes:
        held_bytes = min(rows, memory.first_run) * uncharged_bytes
        yield (
            "This release does not count the values of this single column against work_mem. "
            f"They take another {format_size(held_bytes)} or more."
        )
    if rows >= MAX_SLOTS:
        yield f"No work_mem keeps this sort in memory: it holds fewer than {MAX_SLOTS:,} tuples at once."
    if _runs(rows, memory).number > MAX_RUNS:
        yield f"The sort will fail: PostgreSQL allows at most {MAX_RUNS:,} runs."
