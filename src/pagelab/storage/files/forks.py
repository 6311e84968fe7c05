"""Finds a relation's files. A fork is a series of segment files, all full but the last that is not empty."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pagelab.geometry import PAGE_HEADER_BYTES
from pagelab.pgdata.control import ClusterFormat
from pagelab.storage.files.read_only import list_directory, open_read_only, worded_errors
from pagelab.storage.format.faults import Damage, DamagedBlock

MAIN_FORK, FREE_SPACE_FORK, VISIBILITY_FORK, INIT_FORK = FORKS = ("", "_fsm", "_vm", "_init")
MOST_BLOCKS = 2**32 - 1  # No fork can have more, since block numbers have 32 bits.

_FILE_NAME = re.compile(r"([0-9]+(?:_[a-z]+)?)(?:\.([1-9][0-9]*))?")


class Extent(NamedTuple):
    """Consecutive blocks in one file."""

    file: str
    first_block: int  # It is counted from the start of the fork.
    blocks: int
    first_in_file: int = 0

    def part(self, first_block: int, most_blocks: int) -> "Extent":
        skipped = first_block - self.first_block
        blocks = min(most_blocks, self.blocks - skipped)
        return Extent(self.file, first_block, blocks, self.first_in_file + skipped)


class Fork(NamedTuple):
    """The blocks that a fork has, and any damage that the lengths of its files reveal."""

    path: str
    extents: list[Extent]
    damage: list[Damage]

    @property
    def blocks(self) -> int:
        return self.extents[-1].first_block + self.extents[-1].blocks if self.extents else 0

    @property
    def last_file(self) -> str:
        return self.extents[-1].file if self.extents else self.path

    def extent_of(self, block: int) -> Extent | None:
        holding = (extent for extent in self.extents if 0 <= block - extent.first_block < extent.blocks)
        return next((extent.part(block, 1) for extent in holding), None)

    def whole(self) -> list[Extent]:
        if self.damage:
            raise DamagedBlock(self.damage[0])
        return self.extents


def split(extents: Iterable[Extent], most_blocks: int) -> Iterator[Extent]:
    for extent in extents:
        for first_block in range(extent.first_block, extent.first_block + extent.blocks, most_blocks):
            yield extent.part(first_block, most_blocks)


class ForkFinder:
    """Finds forks. It lists each directory once, which also reveals a segment that follows a missing one."""

    def __init__(self, cluster_format: ClusterFormat, *, is_at_rest: bool) -> None:
        self._block_size = cluster_format.block_size
        self._segment_bytes = cluster_format.segment_bytes
        self._segment_blocks = cluster_format.segment_bytes // cluster_format.block_size
        self._is_at_rest = is_at_rest
        self._listings: dict[str, dict[str, list[int]]] = {}
        self._found: dict[tuple[str, bool], Fork] = {}

    def find(self, path: str, *, required: bool = True) -> Fork:
        """Find the fork whose first segment is `path`. It is cached only for a cleanly shut down cluster."""
        if not self._is_at_rest or (path, required) not in self._found:
            self._found[path, required] = self._look_for(path, required)
        return self._found[path, required]

    def _look_for(self, path: str, required: bool) -> Fork:
        sizes = {number: _size(_segment_path(path, number)) for number in sorted(self._segments(path))}
        fork = Fork(path, [], [])
        if not sizes and required and self._is_at_rest:
            fork.damage.append(Damage(path, 0, "The file is missing."))
        # Truncation leaves empty segments behind.
        used = [number for number, size in sizes.items() if size]
        for previous, number in zip([-1, *used], used, strict=False):
            if number != previous + 1:
                state = "empty" if previous + 1 in sizes else "missing"
                self._note(fork, previous + 1, 0, f"The file is {state}, but later segments hold data.")
            self._add_segment(fork, number, sizes[number], is_last=number == used[-1])
        return fork

    def _add_segment(self, fork: Fork, number: int, size: int, *, is_last: bool) -> None:
        blocks, rest = divmod(min(size, self._segment_bytes), self._block_size)
        file, first_block = _segment_path(fork.path, number), number * self._segment_blocks
        if first_block + blocks > MOST_BLOCKS:
            self._note(fork, number, 0, "The file lies beyond the last block that a relation can have.")
            return
        if size > self._segment_bytes:
            self._note(fork, number, blocks, "The file is longer than a segment.")
        elif rest and self._is_at_rest and not (is_last and _ends_in_unused_part(file, size, rest)):
            self._note(fork, number, blocks, f"The file is truncated: it ends {rest} bytes into the block.")
        elif size < self._segment_bytes and not is_last:
            self._note(fork, number, blocks, "The file is truncated: later segments hold data.")
        if blocks:
            fork.extents.append(Extent(file, first_block, blocks))

    def _note(self, fork: Fork, number: int, block_in_file: int, reason: str) -> None:
        block = number * self._segment_blocks + block_in_file
        fork.damage.append(Damage(_segment_path(fork.path, number), block, reason))

    def _segments(self, path: str) -> list[int]:
        directory, _, name = path.rpartition("/")
        if directory not in self._listings:
            listing = defaultdict(list)
            for match in filter(None, map(_FILE_NAME.fullmatch, list_directory(directory))):
                listing[match[1]].append(int(match[2] or 0))
            self._listings[directory] = listing
        return self._listings[directory].get(name, [])


def _segment_path(path: str, number: int) -> str:
    return f"{path}.{number}" if number else path


def _ends_in_unused_part(path: str, size: int, rest: int) -> bool:
    """Tell whether the file ends in part of an empty page.

    A full disk leaves one, and the server ignores it.
    """
    if (descriptor := open_read_only(path)) is None:
        return False
    with open(descriptor, "rb") as file:
        file.seek(size - rest + PAGE_HEADER_BYTES)
        return not any(file.read())


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
    except OSError:
        with worded_errors():
            raise
