"""What the rewriters of all kinds of index take, give and do alike."""

from collections.abc import Sequence
from typing import NamedTuple

from pagelab.errors import Corrupt
from pagelab.storage.format.faults import Damage
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.format.tuple_values import Column
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.results import RewrittenHeap, Unfit
from pagelab.storage.rewrite.tid_map import GONE, KILLED, TidDigest, renumber

REINDEX_HINT = "REINDEX the index in the old cluster."


class IndexDefinition(NamedTuple):
    relation: Relation
    columns: Sequence[Column]  # The index's own rows in pg_attribute.
    bytewise_keys: Sequence[bool]  # For each key column: do equal values always have equal bytes?
    is_unique: bool
    is_valid: bool
    is_partial: bool
    has_no_null_keys: bool = False  # It is looked up only for a hash index, which leaves nulls out.


class IndexSize(NamedTuple):
    blocks: int
    entries: int
    depth: int = 0  # Only a B-tree has one.


class RewrittenIndex(NamedTuple):
    size: IndexSize
    most_entry_bytes: int = 0  # The new limit, which the unfit entries exceed.
    unfit: Unfit | None = None  # The entries left out that would not fit after a REINDEX either.
    unfit_if_inserted: Unfit | None = None  # These fit only because a smaller block size had compressed them.
    why_rebuilt: str | None = None  # If it is given, the new server builds the index after all.
    possible_loss: Damage | None = None  # An entry suggests that the table lost a row, but does not prove it.


class Renumbering:
    """Gives an index's entries their new TIDs, and checks them against the table."""

    def __init__(self, index: Relation, heap: RewrittenHeap) -> None:
        self._index, self._heap = index, heap
        self._digest = TidDigest()

    @property
    def live_entries(self) -> int:
        return self._digest.count_of_rows

    def apply(self, tids: Integers) -> tuple[int, Integers]:
        """Replace each old TID by the new one or GONE. Return the number that are left, and the old TIDs.

        A TID may have the KILLED bit. An entry that leads to no line pointer raises RowsLost.
        """
        old_tids = tids & KILLED - 1
        live, digest, wrongly_killed = renumber(tids, *self._heap.tid_map)
        if live < len(tids):
            pointers = self._heap.line_pointers
            pointers.require_whole(pointers.loss_shown_by(self._index, old_tids.compress(tids == GONE)))
        if wrongly_killed:
            raise mismatch(
                f"Row {block_and_offset(wrongly_killed)} is live, but its entry is marked as dead."
            )
        self._digest = self._digest.plus(live, digest)
        return live, old_tids

    def require_each_row_once(self) -> None:
        if self._digest == self._heap.tid_digest:
            return
        index_rows, table_rows = self.live_entries, self._heap.tid_digest.count_of_rows
        detail = f"It has entries for {index_rows:,} live rows, and the table has {table_rows:,}."
        if index_rows == table_rows:
            detail = "It has some rows twice, and lacks others."
        elif index_rows > table_rows:
            detail += " The table may have lost rows whose TIDs were then reused."
        raise mismatch(detail)


def mismatch(detail: str) -> Corrupt:
    return Corrupt("the index does not match its table", detail=detail, hint=REINDEX_HINT)


def block_and_offset(tid: int) -> tuple[int, int]:
    return divmod(tid & KILLED - 1, 1 << OFFSET_BITS)
