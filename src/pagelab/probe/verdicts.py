"""Decide from the layers of storage whether each block size needs full_page_writes.

Physical sectors, power-loss protection and the kernel's atomic writes do not affect the verdict.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from pagelab.base.units import KB, format_size
from pagelab.probe.layers import Layer

Stack = Sequence[Layer]
Verdict = Literal["safe", "unsafe", "unknown"]

_WORST_FIRST: tuple[Verdict, ...] = ("unsafe", "unknown", "safe")
_LARGE_SECTOR_BYTES = 4 * KB
_COSTS = (
    "Even where it is safe, full_page_writes=off has costs. Replay is slower, since it must read each page "
    "that it changes. pg_rewind and backups taken from a standby need full-page writes. And every standby "
    "and every restored copy needs storage that is safe too."
)


@dataclass(frozen=True)
class SizeVerdict:
    block_size: int
    verdict: Verdict
    needs_full_page_writes: bool
    reason: str


class _Limit(NamedTuple):
    """A write that is larger than `size_bytes` can be torn."""

    size_bytes: int
    cause: str


def judge(stacks: Sequence[Stack], block_size: int) -> SizeVerdict:
    found = [_judge_stack(stack, block_size) for stack in stacks]
    verdict, reason = min(found, key=lambda each: _WORST_FIRST.index(each[0]))
    return SizeVerdict(block_size, verdict, verdict != "safe", reason)


def untorn_bytes(stack: Stack) -> int:
    """Return the size of the largest write that is known to stay whole, or 0 if none is."""
    if any(_hazards(stack)) or any(_doubts(stack)):
        return 0
    return min(limit.size_bytes for limit in _limits(stack))


def _judge_stack(stack: Stack, block_size: int) -> tuple[Verdict, str]:
    smallest = min(_limits(stack), key=lambda limit: limit.size_bytes, default=None)
    if smallest and smallest.size_bytes < block_size:
        return "unsafe", smallest.cause
    if hazard := next(_hazards(stack), None):
        return "unsafe", hazard
    if doubt := next(_doubts(stack), None):
        return "unknown", doubt
    assert smallest, "a layer has a size or a doubt"
    size = format_size(smallest.size_bytes)
    if _top(stack).copy_on_write:
        return "safe", f"{_top(stack).name} copies on write, in records of {size}"
    return "safe", f"every layer writes at least {size} atomically, and stable_writes is 1"


def _top(stack: Stack) -> Layer:
    return next(layer for layer in stack if layer.kind != "overlay")


def _hazards(stack: Stack) -> Iterator[str]:
    yield from (f"{layer.name}: {layer.hazard}" for layer in stack if layer.hazard)
    for device in _overwritten_devices(stack):
        if device.stable_writes is False and not device.doubt:
            yield f"{device.name} has stable_writes = 0, so a page can change while it is being written out"


def _doubts(stack: Stack) -> Iterator[str]:
    yield from (f"{layer.name}: {layer.doubt}" for layer in stack if layer.doubt)
    for device in _overwritten_devices(stack):
        if device.stable_writes is None:
            yield f"{device.name}: this kernel does not show stable_writes"
    if _top(stack).kind != "filesystem":
        yield f"{_top(stack).name}: its filesystem matters too, so probe a directory on it"


def _overwritten_devices(stack: Stack) -> Iterator[Layer]:
    """Yield each device to which a filesystem sends cached pages that replace their old version in place."""
    if not _top(stack).copy_on_write:
        for above, below in pairwise(stack):
            is_in_place = above.kind == "filesystem" and not above.copy_on_write and not above.doubt
            if is_in_place and below.depth > above.depth:
                yield below


def _limits(stack: Stack) -> Iterator[_Limit]:
    """Yield the limits on an atomic write from the bottom up, so that a tie names the disk as the cause.

    Copy-on-write makes the sizes below it irrelevant, but only in the filesystem that PostgreSQL writes to.
    A copy-on-write filesystem further down may receive a page that is already split.
    """
    for layer in [_top(stack)] if _top(stack).copy_on_write else reversed(stack):
        if layer.logical_block_size and (layer.copy_on_write or not layer.doubt):
            unit = "records" if layer.copy_on_write else "blocks" if layer.kind == "filesystem" else "sectors"
            cause = f"{layer.name} has {unit} of {format_size(layer.logical_block_size)}"
            yield _Limit(layer.logical_block_size, cause)
        if alignment := layer.offset_bytes & -layer.offset_bytes:
            yield _Limit(alignment, f"{layer.name} is aligned to only {format_size(alignment)}")


def notes_on(stacks: Sequence[Stack], sizes: Sequence[SizeVerdict]) -> Iterator[str]:
    layers = list({layer.name: layer for stack in stacks for layer in stack}.values())
    if any(size.verdict == "safe" for size in sizes):
        yield _COSTS
    for layer in layers:
        larger = [size for size in layer.sector_formats if size > (layer.logical_block_size or 0)]
        if larger and max(larger) >= _LARGE_SECTOR_BYTES:
            yield (
                f"{layer.name} offers sectors of {format_size(max(larger))}, which could make pages of that "
                "size safe. Changing its format erases the drive."
            )
    offered = [(layer.kernel_atomic_write_bytes, layer.name) for layer in layers]
    if limits := ", ".join(f"{format_size(size)} on {name}" for size, name in offered if size):
        yield (
            f"The kernel offers atomic writes of up to {limits}. They need direct I/O and RWF_ATOMIC, which "
            "PostgreSQL does not pass, so they change no verdict."
        )
