"""The arrays in which one thread rewrites a batch of small tables."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import Geometry
from pagelab.storage.format.btree import MOST_KEY_COLUMNS
from pagelab.storage.format.tid import TID_BYTES
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.rewrite.btree.new_level import STATE_LENGTH
from pagelab.storage.visibility.heap_scan import COUNT_COLUMNS

SMALL_BYTES = 256 << 10  # A small table has at most this much, together with its indexes.
BATCH_BYTES = 4 << 20  # A batch ends once its old files reach this size.
_NEW_BYTES = 16 << 20
_MOST_LEAVES = 512

# A batch is described by an array with a row for each relation, in which indexes follow their table. The
# caller fills these columns. A table's visibility map follows it in the old pages, and in the new ones.
IS_INDEX, OLD_FIRST, OLD_BLOCKS, OLD_MAP_BLOCKS, RESERVED_BYTES, LONGEST_ITEM = range(6)
FILLFACTOR, MAY_MERGE, FIRST_KEY_COLUMN, KEY_COLUMNS = range(6, 10)
# The kernels fill these.
NEW_FIRST, NEW_BLOCKS, ROWS, DEPTH = range(10, 14)
DECLINED = -1  # This stands in for NEW_BLOCKS.


class Workspace(NamedTuple):
    old_pages: Bytes
    new_pages: Bytes
    categories: Bytes  # The free space category of each new heap page.
    # These describe the table in hand.
    faults: Integers
    states: Bytes
    counts: Integers
    pointer_counts: Integers
    zero_marks: NDArray[np.int16]  # ALL_ZEROS for each page that is.
    rows: Integers
    gone: Integers
    page_rows: NDArray[np.uint16]
    new_tids: Integers  # By old block and offset.
    # These describe the index in hand.
    keys: Integers
    tids: Integers
    level_state: Integers
    level_pages: Bytes
    values: Integers
    blocks: Integers
    # Each level of the new tree takes its entries from one half of these, and puts its pivots in the other.
    pivots: Bytes
    pivot_keys: Integers
    pivot_links: Integers

    @classmethod
    def allocate(cls, old: Geometry, new: Geometry) -> "Workspace":
        blocks, offsets = SMALL_BYTES // old.block_size, old.max_rows_per_page + 1
        return cls(
            old_pages=np.empty((BATCH_BYTES // old.block_size + 2 * blocks, old.block_size), np.uint8),
            new_pages=np.empty((_NEW_BYTES // new.block_size, new.block_size), np.uint8),
            categories=np.empty(_NEW_BYTES // new.block_size, np.uint8),
            faults=np.empty(blocks, np.int64),
            states=np.empty((blocks, offsets), np.uint8),
            counts=np.empty((blocks, COUNT_COLUMNS), np.int64),
            pointer_counts=np.empty(blocks, np.int64),
            zero_marks=np.empty(blocks, np.int16),
            rows=np.empty(blocks * offsets, np.int64),
            gone=np.empty(blocks * offsets + 1, np.int64),
            page_rows=np.empty(blocks * offsets, np.uint16),
            new_tids=np.empty((blocks, offsets), np.int64),
            keys=np.empty(SMALL_BYTES // TID_BYTES, np.int64),
            tids=np.empty(SMALL_BYTES // TID_BYTES, np.int64),
            level_state=np.empty(STATE_LENGTH, np.int64),
            level_pages=np.empty((2, new.block_size), np.uint8),
            values=np.empty(2 * MOST_KEY_COLUMNS, np.int64),
            blocks=np.empty(_MOST_LEAVES, np.int64),
            pivots=np.empty((2, _MOST_LEAVES * new.block_size // 2), np.uint8),
            pivot_keys=np.empty((2, _MOST_LEAVES + 1), np.int64),
            pivot_links=np.empty((2, _MOST_LEAVES + 1), np.int64),
        )
