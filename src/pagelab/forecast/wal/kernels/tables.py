"""What is remembered about each page of a checkpoint cycle and about each relation, and how it is found."""

import numpy as np

from pagelab.forecast.wal.kernels.records import Rows
from pagelab.geometry import BLOCK_SIZES, Geometry
from pagelab.storage import inline, kernel

SLICES = 32  # A page is cut into this many slices, which is the ratio of the largest size to the smallest.
WHOLE_PAGE = (1 << SLICES) - 1
NONE = -1
ROW_BITS = 256  # Offset numbers beyond this share their bits with lower ones.

# The kinds of page, which differ in how they would be laid out at another block size.
HEAP_PAGE, BTREE_LEAF, GIN_ENTRY_LEAF, GIN_POSTING_LEAF, OTHER_PAGE, MAP_PAGE, FIXED_PAGE = range(7)

PAGE = np.dtype(
    [
        ("key", "i8"),  # See `page_key`.
        ("position", "i8"),  # Where the cycle first touched the page.
        ("previous_lsn", "i8"),  # The page's last change before its image.
        ("hot_rows", "i8", ROW_BITS // 64),  # The image's heap-only rows, whose offsets tell no place.
        ("new_rows", "i8", ROW_BITS // 64),  # The rows that this cycle wrote.
        ("left", "i8"),  # The keys of its neighbours in key order.
        ("right", "i8"),
        ("slices", "u4"),  # The slices in which records changed something.
        ("image_bytes", "i4"),  # It is 0 if the page needed no image.
        ("stored_bytes", "i4"),
        ("items", "i4"),
        ("list_bytes", "i4"),  # The estimated size of the whole GIN posting list that the page is part of.
        # A B-tree page that has been split holds the part from `low` to `high` of the page `origin`.
        ("origin", "i4"),
        ("low", "f4"),
        ("high", "f4"),
        ("kind", "u1"),
    ],
    align=True,
)
RELATION = np.dtype(
    [
        ("key", "i8"),
        ("tablespace", "i8"),
        ("blocks", "i8"),  # One more than the highest block number seen.
        ("references", "i8"),
        ("unplaced_references", "i8"),  # Those to pages whose image lies before the start.
        ("record_bytes", "i8"),
        ("image_bytes", "i8"),
        ("stored_bytes", "i8"),
        ("forced_bytes", "i8"),  # Images that do not depend on checkpoints, as those of an index build.
        ("last_unplaced_block", "i8"),
        ("row_bytes", "i8"),
        ("chunks", "i8"),
        ("chunk_bytes", "i8"),
        ("logged_chunk_bytes", "i8"),
        # These two are one more than the number of a TOAST table, or else 0.
        ("indexed_toast", "i8"),
        ("own_toast", "i8"),
        # The rest have a figure for each block size.
        ("wide_row_bytes", "i8", len(BLOCK_SIZES)),
        ("chunks_at", "i8", len(BLOCK_SIZES)),
        ("inline_bytes", "i8", len(BLOCK_SIZES)),
        ("record_change", "i8", len(BLOCK_SIZES)),
    ]
)
STATE = np.dtype(
    [
        ("block_size", "i8"),
        ("chunk_bytes", "i8"),
        ("has_one_prune_record", "i8"),
        ("cycle_lsn", "i8"),
        ("pages", "i8"),
        ("relations", "i8"),
        # For some recent transactions, the TOAST table of a value whose row has not been written yet.
        ("toasting_xids", "i8", 256),
        ("toasting_tables", "i8", 256),
    ]
)

_GIN_PAGE_OVERHEAD = 48
TOAST_THRESHOLDS = np.array([Geometry.of(size).toast_threshold_bytes for size in BLOCK_SIZES])
CHUNK_SIZES = np.array([Geometry.of(size).toast_chunk_bytes for size in BLOCK_SIZES])
GIN_ENTRY_LIMITS = np.array([min((size - _GIN_PAGE_OVERHEAD) // 3, 8191) for size in BLOCK_SIZES])

BLOCK_BITS, RELATION_SHIFT = 32, 34


@inline
def page_key(relation: int, fork: int, block: int) -> int:
    return relation << RELATION_SHIFT | (fork & 3) << BLOCK_BITS | block


@inline
def scrambled(value: int) -> int:
    """Return 31 bits that look random, and are the same for the same value."""
    value = (value ^ value >> 29) * 0x2545F4914F6CDD1D
    return (value ^ value >> 32) * 0x2545F4914F6CDD1D >> 32 & 0x7FFFFFFF


@inline
def slot_of(key: int, slots: Rows, rows: Rows) -> int:
    """Return the slot of a hash table that has the number of the row with this key, or else should get it."""
    slot = scrambled(key) & len(slots) - 1
    while slots[slot] != NONE and rows[slots[slot]]["key"] != key:
        slot = slot + 1 & len(slots) - 1
    return slot


@kernel
def fill_slots(keys: Rows, slots: Rows) -> None:
    for number in range(len(keys)):
        slot = scrambled(keys[number]) & len(slots) - 1
        while slots[slot] != NONE:
            slot = slot + 1 & len(slots) - 1
        slots[slot] = number
