"""From stacks of layers to whether each block size needs full_page_writes.

Physical sectors, power-loss protection and the kernel's atomic writes take no part in this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pagelab.advice.probe.layers import Layer
from pagelab.units import KB, format_size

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
    """A write of more than this can be cut."""

    size_bytes: int
    cause: str


def judge(stacks: Sequence[Stack], block_size: int) -> SizeVerdict:
    found = [_judge_stack(stack, block_size) for stack in stacks]
    verdict, reason = min(found, key=lambda each: _WORST_FIRST.index(each[0]))
    return SizeVerdict(block_size, verdict, verdict != "safe", reason)


def untorn_bytes(stack: Stack) -> int:
    is_known = not any(layer.doubt for layer in stack)
    in_place = min((limit.size_bytes for limit in _limits(stack)), default=0) if is_known else 0
    return max(_record_bytes(stack), in_place)


def _judge_stack(stack: Stack, block_size: int) -> tuple[Verdict, str]:
    if block_size <= (record := _record_bytes(stack)):
        return "safe", f"{_top(stack).name} copies on write, in records of {format_size(record)}"
    smallest = min(_limits(stack), key=lambda limit: limit.size_bytes, default=None)
    if smallest and smallest.size_bytes < block_size:
        return "unsafe", smallest.cause
    if doubted := next((layer for layer in stack if layer.doubt), None):
        return "unknown", f"{doubted.name}: {doubted.doubt}"
    assert smallest, "a layer has a size or a doubt"
    return "safe", f"every layer writes at least {format_size(smallest.size_bytes)} as one"


def _top(stack: Stack) -> Layer:
    return next(layer for layer in stack if layer.kind != "overlay")


def _record_bytes(stack: Stack) -> int:
    """Only the filesystem that PostgreSQL writes to counts: one further down gets pages already in pieces."""
    top = _top(stack)
    return top.logical_block_size or 0 if top.copy_on_write else 0


def _limits(stack: Stack) -> Iterator[_Limit]:
    """From the bottom up, so that among equals the disk gets the blame."""
    for layer in reversed(stack):
        if layer.logical_block_size and not layer.doubt:
            unit = "records" if layer.copy_on_write else "blocks" if layer.kind == "filesystem" else "sectors"
            cause = f"{layer.name} has {unit} of {format_size(layer.logical_block_size)}"
            yield _Limit(layer.logical_block_size, cause)
        if alignment := layer.offset_bytes & -layer.offset_bytes:
            yield _Limit(alignment, f"{layer.name} is aligned to only {format_size(alignment)}")


def notes_on(stacks: Sequence[Stack], sizes: Sequence[SizeVerdict]) -> Iterator[str]:
    layers = list({layer.name: layer for stack in stacks for layer in stack}.values())
    if any(size.verdict == "safe" for size in sizes):
        yield _COSTS
        if any(not _record_bytes(stack) and not _has_stable_writes(stack) for stack in stacks):
            yield (
                "The kernel may change a cached page while the drive is reading it, which whole sectors do "
                "not prevent. Before you rely on safe, set the top device's queue/stable_writes to 1 and "
                "mount again, or use direct I/O."
            )
        if any(_top(stack).kind != "filesystem" for stack in stacks):
            yield "This is a bare device. Probe it again with its filesystem, whose block size counts too."
    for layer in layers:
        larger = [size for size in layer.sector_formats if size > (layer.logical_block_size or 0)]
        if larger and max(larger) >= _LARGE_SECTOR_BYTES:
            yield (
                f"{layer.name} offers sectors of {format_size(max(larger))}, which could make pages of that "
                "size safe. Changing its format erases the drive."
            )
    if capable := [layer for layer in layers if layer.kernel_atomic_write_bytes]:
        limits = ", ".join(
            f"{format_size(each.kernel_atomic_write_bytes)} on {each.name}" for each in capable
        )
        yield (
            f"The kernel offers atomic writes of up to {limits}. They need direct I/O and RWF_ATOMIC, which "
            "PostgreSQL does not pass, so they change no verdict."
        )


def _has_stable_writes(stack: Stack) -> bool:
    return next((layer.stable_writes for layer in stack if layer.stable_writes is not None), False)
