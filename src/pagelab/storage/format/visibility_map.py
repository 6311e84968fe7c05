"""The visibility map: after each page's header, two bits for each heap block."""

from pagelab.geometry import PAGE_HEADER_BYTES, Geometry
from pagelab.storage.format.addressing import map_page_of
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, load_u8

ALL_VISIBLE, ALL_FROZEN = 1, 2


@inline
def map_bits(pages: Bytes, first_page: int, block: int, geometry: Geometry) -> int:
    """Return a heap block's two bits. `pages` are the map's pages from `first_page` on, and must cover it."""
    page = map_page_of(block, geometry)
    within = block - page * geometry.map_blocks_per_page
    at = ((page - first_page) << geometry.block_shift) + PAGE_HEADER_BYTES + (within >> 2)
    return load_u8(pages, at) >> 2 * (within & 3) & 3


@kernel
def count_map_bits(
    pages: Bytes, first_page: int, first_block: int, end_block: int, geometry: Geometry
) -> tuple[int, int]:
    """Count the all-visible and the all-frozen heap blocks of a range. Those outside `pages` are neither."""
    visible = frozen = 0
    first_block = max(first_block, first_page * geometry.map_blocks_per_page)
    end_block = min(end_block, (first_page + len(pages)) * geometry.map_blocks_per_page)
    for block in range(first_block, end_block):
        bits = map_bits(pages, first_page, block, geometry)
        visible += bits & ALL_VISIBLE != 0
        frozen += bits & ALL_FROZEN != 0
    return visible, frozen
