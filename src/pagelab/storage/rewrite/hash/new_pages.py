"""Fills the pages of a new hash index from entries that are sorted by bucket, and then by hash code.

All primary pages come first, and all spare pages after them, so the file is written as two sequential
streams. Each bitmap page is the first of the spare pages that it covers, as the server would have put it.
"""

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.format import hash as layout
from pagelab.storage.format.btree import T_INFO
from pagelab.storage.format.hash import ENTRY_BYTES, NO_BLOCK, NO_BUCKET
from pagelab.storage.format.page import PD_LOWER, PD_UPPER, set_line_pointer, start_page
from pagelab.storage.format.tid import tid_word
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import (
    Bytes,
    Integers,
    copy_bytes,
    fill_bytes,
    store_u16,
    store_u32,
    store_u64,
)
from pagelab.storage.rewrite.tid_map import GONE

# A record for the sort is two words: the bucket above the hash code, and the header of the new entry.
SORT_KEY, ENTRY_HEADER = range(2)
RECORD_WORDS = 2
_CODE_BITS = 32

# The writer's state: where it is in the index, and how many pages wait in each of its two buffers.
BUCKET, PLACED_IN_BUCKET, PREVIOUS_BLOCK, SPARES, WAITING_PRIMARIES, WAITING_SPARES = range(6)
STATE_LENGTH = 6


@kernel
def make_records(codes: Integers, tids: Integers, bucket_sizes: Integers, records: Integers) -> None:
    """Make a record of each entry that is not GONE, and count it in its bucket."""
    count, high_mask = 0, layout.mask_covering(len(bucket_sizes))
    for index in range(len(codes)):
        if tids[index] != GONE:
            bucket = layout.bucket_of(codes[index], len(bucket_sizes) - 1, high_mask)
            bucket_sizes[bucket] += 1
            records[count, SORT_KEY] = bucket << _CODE_BITS | codes[index]
            records[count, ENTRY_HEADER] = tid_word(tids[index]) | ENTRY_BYTES << 8 * T_INFO
            count += 1


@kernel
def fill_pages(
    records: Integers, bucket_sizes: Integers, state: Integers, primaries: Bytes, spares: Bytes
) -> tuple[int, bool]:
    """Fill pages while the records last for a whole one.

    Return the number of records taken, and whether it stopped because a buffer is full.
    """
    taken, buckets, block_size = 0, len(bucket_sizes), primaries.shape[1]
    spares_per_bitmap = 8 * layout.bitmap_bytes(block_size)
    if state[SPARES] == 0:
        _fill_bitmap(spares[_next_spare(state)])
    while state[BUCKET] < buckets:
        if state[WAITING_PRIMARIES] == len(primaries) or state[WAITING_SPARES] + 2 > len(spares):
            return taken, True
        bucket = state[BUCKET]
        left = bucket_sizes[bucket] - state[PLACED_IN_BUCKET]
        count = min(left, layout.entries_per_page(block_size))
        if taken + count > len(records):
            break
        if state[PLACED_IN_BUCKET] == 0:
            # In place of a link back, a primary page has the highest bucket at the time of its last split.
            block, previous, page_type = 1 + bucket, buckets - 1, layout.LH_BUCKET_PAGE
            page = primaries[state[WAITING_PRIMARIES]]
            state[WAITING_PRIMARIES] += 1
        else:
            if state[SPARES] % spares_per_bitmap == 0:
                _fill_bitmap(spares[_next_spare(state)])
            block, previous = 1 + buckets + state[SPARES], state[PREVIOUS_BLOCK]
            page, page_type = spares[_next_spare(state)], layout.LH_OVERFLOW_PAGE
        if count < left:
            following = 1 + buckets + state[SPARES] + (state[SPARES] % spares_per_bitmap == 0)
            state[PLACED_IN_BUCKET], state[PREVIOUS_BLOCK] = state[PLACED_IN_BUCKET] + count, block
        else:
            following = NO_BLOCK
            state[PLACED_IN_BUCKET], state[BUCKET] = 0, bucket + 1
        _start_hash_page(page, page_type, bucket, previous, following)
        _add_entries(page, records, taken, count)
        taken += count
    return taken, False


@kernel
def fill_metapage(page: Bytes, content: Bytes) -> None:
    _start_hash_page(page, layout.LH_META_PAGE, NO_BUCKET, NO_BLOCK, NO_BLOCK)
    copy_bytes(page, PAGE_HEADER_BYTES, content, 0, len(content))
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + len(content))


@inline
def _next_spare(state: Integers) -> int:
    state[SPARES] += 1
    state[WAITING_SPARES] += 1
    place: int = state[WAITING_SPARES] - 1
    return place


@inline
def _fill_bitmap(page: Bytes) -> None:
    """Mark every page as in use. The server expects that of pages which do not exist yet, too."""
    _start_hash_page(page, layout.LH_BITMAP_PAGE, NO_BUCKET, NO_BLOCK, NO_BLOCK)
    fill_bytes(page, PAGE_HEADER_BYTES, layout.bitmap_bytes(len(page)), 0xFF)
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + layout.bitmap_bytes(len(page)))


@inline
def _start_hash_page(page: Bytes, page_type: int, bucket: int, previous: int, following: int) -> None:
    start_page(page, layout.SPECIAL_BYTES)
    special = len(page) - layout.SPECIAL_BYTES
    store_u32(page, special + layout.HASHO_PREVBLKNO, previous)
    store_u32(page, special + layout.HASHO_NEXTBLKNO, following)
    store_u32(page, special + layout.HASHO_BUCKET, bucket)
    store_u16(page, special + layout.HASHO_FLAG, page_type)
    store_u16(page, special + layout.HASHO_PAGE_ID, layout.PAGE_ID)


@inline
def _add_entries(page: Bytes, records: Integers, first: int, count: int) -> None:
    upper = len(page) - layout.SPECIAL_BYTES
    for number in range(count):
        upper -= ENTRY_BYTES
        store_u64(page, upper, records[first + number, ENTRY_HEADER])
        store_u32(page, upper + layout.HASH_CODE, records[first + number, SORT_KEY])
        set_line_pointer(page, number + 1, upper, ENTRY_BYTES)
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + LINE_POINTER_BYTES * count)
    store_u16(page, PD_UPPER, upper)
