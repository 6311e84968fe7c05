"""Does every division that depends on the block size by a shift or a multiplication.

`pagelab.geometry` proves the multiplications exact.
"""

from pagelab.geometry import MAP_COMMON_SHIFT, MAP_RECIPROCAL_SHIFT, Geometry
from pagelab.storage.kernels.jit import inline


@inline
def map_page_of(block: int, geometry: Geometry) -> int:
    """Return the page of the visibility map that covers a heap block."""
    return (block >> MAP_COMMON_SHIFT) * geometry.map_reciprocal >> MAP_RECIPROCAL_SHIFT


@inline
def member_page_of(group: int, geometry: Geometry) -> int:
    """Return the page of pg_multixact/members that holds a group of four members."""
    return group * geometry.member_reciprocal >> geometry.member_reciprocal_shift


@inline
def log_segment_of(byte: int, geometry: Geometry) -> int:
    """Return the SLRU segment that holds a byte, which is counted from the start of the log."""
    return byte >> geometry.log_segment_shift
