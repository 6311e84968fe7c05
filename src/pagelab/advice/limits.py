"""The limits that applications meet at each block size, on a 64-bit PostgreSQL."""

from collections.abc import Iterator
from typing import NamedTuple

from pagelab.base.units import short_size
from pagelab.geometry import BLOCK_SIZES, DEFAULT_BLOCK_SIZE, INDEX_ENTRY_CAP_BYTES, Geometry

_NOTIFY_RESERVE_BYTES = 64 + 128 + 1  # The channel name, the queue's overhead and the terminating zero.
_MOST_BLOCKS = 2**32 - 1


class Limits(NamedTuple):
    """Every limit is in bytes."""

    row: int
    toast_threshold: int
    btree_entry: int
    notify_payload: int
    table: int

    @classmethod
    def of(cls, block_size: int) -> "Limits":
        geometry = Geometry.of(block_size)
        return cls(
            row=geometry.max_row_bytes,
            toast_threshold=geometry.toast_threshold_bytes,
            btree_entry=geometry.max_index_entry_bytes,
            notify_payload=block_size - _NOTIFY_RESERVE_BYTES,
            table=block_size * _MOST_BLOCKS,
        )


def describe_limit_changes(old_block_size: int, block_size: int) -> Iterator[str]:
    """Yield a sentence for each way in which the new block size affects applications and tools."""
    old, new = Limits.of(old_block_size), Limits.of(block_size)
    name = short_size(block_size)
    if block_size < old_block_size:
        yield (
            f"At {name}, writes that work today fail if a B-tree key exceeds {new.btree_entry:,} bytes after "
            f"compression (now {old.btree_entry:,}), a NOTIFY payload {new.notify_payload:,} (now "
            f"{old.notify_payload:,}), or a row that TOAST cannot shorten {new.row:,} (now {old.row:,})."
        )
    elif old_block_size < block_size == max(BLOCK_SIZES):
        yield f"{name} does not raise the limit of {INDEX_ENTRY_CAP_BYTES:,} bytes on an index entry."
    if block_size != old_block_size:
        tools = "" if block_size == DEFAULT_BLOCK_SIZE else " Test a restore with your backup tools."
        yield f"At another size, every extension with C code must be compiled again.{tools}"
