"""What rewriting a table yields. `RewrittenHeap` is all that the rewriter of an index needs from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pagelab.storage.relations.lost_rows import LinePointers
from pagelab.storage.rewrite.tid_map import TidDigest, TidMap


class HeapSize(NamedTuple):
    blocks: int
    rows: int


class Unfit(NamedTuple):
    """Rows or index entries that cannot fit: how many, and the old TID and least length of the first."""

    number: int
    address: tuple[int, int]
    length: int


def more_unfit(before: Unfit | None, after: Unfit | None) -> Unfit | None:
    return before._replace(number=before.number + after.number) if before and after else before or after


@dataclass
class HeapFindings:
    unfit: Unfit | None = None
    unfit_oids: list[int] = field(default_factory=list)  # In a catalog: the first column of each unfit row.
    moved_values: int = 0
    inline_rows: int = 0  # Rows over the new TOAST threshold, which the server would have toasted.
    inline_bytes: int = 0
    has_lz4: bool = False

    def add(self, other: "HeapFindings") -> None:
        self.unfit = more_unfit(self.unfit, other.unfit)
        self.unfit_oids += other.unfit_oids
        self.moved_values += other.moved_values
        self.inline_rows += other.inline_rows
        self.inline_bytes += other.inline_bytes
        self.has_lz4 |= other.has_lz4


class RewrittenHeap(NamedTuple):
    size: HeapSize
    findings: HeapFindings
    tid_map: TidMap
    tid_digest: TidDigest
    line_pointers: LinePointers
