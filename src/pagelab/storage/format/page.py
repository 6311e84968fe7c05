"""The header and line pointers that pages of every kind share.

No bound or offset in a page may be used before `check_pages` has passed that page.
"""

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES, Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.checksum import PD_CHECKSUM, page_checksum
from pagelab.storage.format.faults import NO_FAULT, fault
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, fill_bytes, load_i64, load_u16, load_u32, store_u16, store_u32

Faults = NDArray[np.int64]

PD_LSN = 0
PD_FLAGS = 10
PD_LOWER = 12
PD_UPPER = 14
PD_SPECIAL = 16
PD_PAGESIZE_VERSION = 18
PD_PRUNE_XID = 20

PD_HAS_FREE_LINES, PD_ALL_VISIBLE = 0x1, 0x4
PAGE_FLAGS = {PD_HAS_FREE_LINES: "has free lines", 0x2: "full", PD_ALL_VISIBLE: "all visible"}
LP_UNUSED, LP_NORMAL, LP_REDIRECT, LP_DEAD = range(4)
ALIGNMENT = 8
SEQUENCE_SPECIAL_BYTES = 8

_VALID_FLAGS = sum(PAGE_FLAGS)
_LAYOUT_VERSION = 4


@inline
def page_lower(page: Bytes) -> int:
    return load_u16(page, PD_LOWER)


@inline
def page_upper(page: Bytes) -> int:
    return load_u16(page, PD_UPPER)


@inline
def page_special(page: Bytes) -> int:
    return load_u16(page, PD_SPECIAL)


@inline
def is_new(page: Bytes) -> bool:
    """Tell whether the page was never initialized.

    A relation grows by pages of zeros, which may stay unused.
    """
    return page_upper(page) == 0


@inline
def line_pointer_count(page: Bytes) -> int:
    return max(page_lower(page) - PAGE_HEADER_BYTES, 0) // LINE_POINTER_BYTES


@inline
def line_pointer(page: Bytes, offset: int) -> int:
    """Return the line pointer at an offset number. Those count from 1."""
    return load_u32(page, PAGE_HEADER_BYTES + LINE_POINTER_BYTES * (offset - 1))


@inline
def lp_off(pointer: int) -> int:
    """Return where the item starts or, for a redirect, the offset number that it leads to."""
    return pointer & 0x7FFF


@inline
def lp_flags(pointer: int) -> int:
    return pointer >> 15 & 3


@inline
def lp_len(pointer: int) -> int:
    return pointer >> 17


@inline
def aligned(size: int) -> int:
    return size + ALIGNMENT - 1 & -ALIGNMENT


@inline
def start_page(page: Bytes, special_bytes: int) -> None:
    """Initialize an empty page. Its LSN is 0, which lies before any cluster's WAL."""
    fill_bytes(page, 0, len(page), 0)
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES)
    store_u16(page, PD_UPPER, len(page) - special_bytes)
    store_u16(page, PD_SPECIAL, len(page) - special_bytes)
    store_u16(page, PD_PAGESIZE_VERSION, len(page) | _LAYOUT_VERSION)


@inline
def set_line_pointer(page: Bytes, offset: int, start: int, length: int) -> None:
    at = PAGE_HEADER_BYTES + LINE_POINTER_BYTES * (offset - 1)
    store_u32(page, at, start | LP_NORMAL << 15 | length << 17)


@inline
def item_fits(pointer: int, least_bytes: int, upper: int, special: int) -> bool:
    start, length = lp_off(pointer), lp_len(pointer)
    return length >= least_bytes and start >= upper and start + length <= special and start % ALIGNMENT == 0


@inline
def header_fault(page: Bytes, geometry: Geometry) -> int:
    if is_new(page):
        return NO_FAULT if _is_all_zeros(page, geometry) else fault(faults.HALF_NEW_PAGE, 0)
    if load_u16(page, PD_FLAGS) & ~_VALID_FLAGS:
        return fault(faults.BAD_PAGE_FLAGS, load_u16(page, PD_FLAGS))
    special = page_special(page)
    in_order = PAGE_HEADER_BYTES <= page_lower(page) <= page_upper(page) <= special <= geometry.block_size
    if not in_order or special % ALIGNMENT:
        return fault(faults.BAD_PAGE_BOUNDS, 0)
    if load_u16(page, PD_PAGESIZE_VERSION) != geometry.block_size | _LAYOUT_VERSION:
        return fault(faults.BAD_PAGE_VERSION, load_u16(page, PD_PAGESIZE_VERSION))
    return NO_FAULT


@inline
def _is_all_zeros(page: Bytes, geometry: Geometry) -> bool:
    bits = 0
    for word in range(geometry.block_size // 8):
        bits |= load_i64(page, 8 * word)
    return bits == 0


@kernel
def check_pages(
    pages: Bytes, first_block: int, geometry: Geometry, has_checksums: bool, page_faults: Faults
) -> None:
    """Put each page's first fault, or NO_FAULT, in `page_faults`."""
    for index in range(len(pages)):
        page_faults[index] = page_fault(pages[index], first_block + index, geometry, has_checksums)


@inline
def page_fault(page: Bytes, block: int, geometry: Geometry, has_checksums: bool) -> int:
    if has_checksums and not is_new(page):
        checksum = page_checksum(page, block, geometry)
        if checksum != load_u16(page, PD_CHECKSUM):
            return fault(faults.BAD_CHECKSUM, checksum)
    return header_fault(page, geometry)
