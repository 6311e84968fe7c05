"""Extracts the entries of old hash pages, and checks the chains that the pages form.

A split copies entries to the new bucket and deletes the originals later, so a row can have two. Of these,
the one that a scan would return is taken: the original while the new bucket is being populated, and the
copy from then on.
"""

import numpy as np
from numpy.typing import NDArray

from pagelab.storage.format import faults
from pagelab.storage.format import hash as layout
from pagelab.storage.format.btree import T_INFO
from pagelab.storage.format.faults import at_offset, fault
from pagelab.storage.format.hash import (
    ENTRY_BYTES,
    INDEX_MOVED_BY_SPLIT_MASK,
    LH_BUCKET_BEING_POPULATED,
    LH_BUCKET_PAGE,
    LH_OVERFLOW_PAGE,
    LH_PAGE_TYPE,
    NO_BLOCK,
)
from pagelab.storage.format.page import (
    LP_DEAD,
    is_new,
    item_fits,
    line_pointer,
    line_pointer_count,
    lp_flags,
    lp_off,
    page_special,
    page_upper,
)
from pagelab.storage.format.tid import load_tid
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u16, load_u32
from pagelab.storage.rewrite.tid_map import KILLED

Links = NDArray[np.uint32]  # One row for each old page, with these columns.
NEXT_BLOCK, BUCKET, FLAGS = range(3)
LINK_COLUMNS = 3
_UNREACHED_ENTRIES = 1 << 16  # This flag is on a page with entries, until a bucket's chain leads to it.

# These are the results of `check_chains`.
SOUND, PAST_THE_END, NOT_OF_BUCKET, UNREACHED = range(4)


@kernel
def take_entries(
    pages: Bytes, high_mask: int, is_populating: Bytes, links: Links, codes: Integers, tids: Integers
) -> tuple[int, int]:
    """Unpack checked pages and note their links. `is_populating` has a flag for each bucket.

    Return the number of entries or a fault, and the index of the page with that fault.
    """
    count = 0
    for index in range(len(pages)):
        page = pages[index]
        special = len(page) - layout.SPECIAL_BYTES
        links[index, FLAGS] = 0
        if is_new(page):  # The buckets of the last phase are zeros until they are needed.
            continue
        if page_special(page) != special:
            return fault(faults.BAD_SPECIAL_AREA, len(page) - page_special(page)), index
        flags = load_u16(page, special + layout.HASHO_FLAG)
        if flags & (LH_BUCKET_PAGE | LH_OVERFLOW_PAGE):
            bucket = load_u32(page, special + layout.HASHO_BUCKET)
            if bucket >= len(is_populating):
                return fault(faults.UNKNOWN_BUCKET, bucket), index
            links[index, NEXT_BLOCK] = load_u32(page, special + layout.HASHO_NEXTBLKNO)
            links[index, BUCKET] = bucket
            links[index, FLAGS] = flags | (_UNREACHED_ENTRIES if line_pointer_count(page) else 0)
            count = _take_page(page, bucket, high_mask, is_populating, codes, tids, count)
            if count < 0:
                return count, index
    return count, 0


@inline
def _take_page(
    page: Bytes,
    bucket: int,
    high_mask: int,
    is_populating: Bytes,
    codes: Integers,
    tids: Integers,
    count: int,
) -> int:
    """Append the entries of one page. Return the new count of entries, or a fault."""
    upper, special, previous_code = page_upper(page), page_special(page), 0
    skipped_flag = INDEX_MOVED_BY_SPLIT_MASK if is_populating[bucket] else 0
    if line_pointer_count(page) > layout.entries_per_page(len(page)):
        return at_offset(fault(faults.BAD_LINE_POINTER, 0), line_pointer_count(page))
    for offset in range(1, line_pointer_count(page) + 1):
        pointer = line_pointer(page, offset)
        if not item_fits(pointer, ENTRY_BYTES, upper, special):
            return at_offset(fault(faults.BAD_LINE_POINTER, 0), offset)
        at = lp_off(pointer)
        info, code = load_u16(page, at + T_INFO), load_u32(page, at + layout.HASH_CODE)
        if info & ~INDEX_MOVED_BY_SPLIT_MASK != ENTRY_BYTES:
            return at_offset(fault(faults.BAD_INDEX_ENTRY, 0), offset)
        if code < previous_code or code & layout.mask_covering(bucket) != bucket:
            return at_offset(fault(faults.MISPLACED_HASH_CODE, bucket), offset)
        previous_code, home = code, layout.bucket_of(code, len(is_populating) - 1, high_mask)
        if home == bucket:
            is_taken = info & skipped_flag == 0
        else:
            is_taken = is_populating[home] != 0 and layout.split_from(home) == bucket
        if is_taken:
            codes[count] = code
            tids[count] = load_tid(page, at) | (KILLED if lp_flags(pointer) == LP_DEAD else 0)
            count += 1
    return count


@kernel
def check_chains(links: Links, spares: Integers, is_populating: Bytes) -> tuple[int, int, int]:
    """Follow each bucket's chain, and set `is_populating` from its primary page. This uses up `links`.

    Return SOUND or what is wrong, with the block and the bucket concerned.
    """
    for bucket in range(len(is_populating)):
        block = 1 + bucket + (spares[layout.phase_of(bucket) - 1] if bucket else 0)
        page_type = LH_BUCKET_PAGE
        while block != NO_BLOCK:
            if block >= len(links):
                return PAST_THE_END, block, bucket
            flags = np.int64(links[block, FLAGS])
            if flags & LH_PAGE_TYPE != page_type or links[block, BUCKET] != bucket:
                return NOT_OF_BUCKET, block, bucket
            if page_type == LH_BUCKET_PAGE:
                is_populating[bucket] = flags & LH_BUCKET_BEING_POPULATED != 0
            links[block, FLAGS] = 0  # A chain that loops then fails on its second visit.
            block, page_type = int(np.int64(links[block, NEXT_BLOCK])), LH_OVERFLOW_PAGE
    for block in range(len(links)):
        if links[block, FLAGS] & _UNREACHED_ENTRIES:
            return UNREACHED, block, int(np.int64(links[block, BUCKET]))
    return SOUND, 0, 0
