"""Block sizes, and the limits that follow from them."""

from typing import NamedTuple

BLOCK_SIZES = (1024, 2048, 4096, 8192, 16384, 32768)
WAL_BLOCK_SIZES = (*BLOCK_SIZES, 65536)
DEFAULT_BLOCK_SIZE = 8192
DEFAULT_SEGMENT_BYTES = 1 << 30

PAGE_HEADER_BYTES = 24
LINE_POINTER_BYTES = 4
ROW_HEADER_BYTES = 24
INDEX_ENTRY_CAP_BYTES = 8191  # The length of an index tuple has 13 bits, whatever the block size.
MEMBER_GROUP_BYTES = 20  # A group in pg_multixact/members is four status bytes and four transaction IDs.

# Two divisors are not powers of two: the heap blocks on a visibility map page, and the member groups on a
# page. For n < 2**k and d <= 2**j, take m = ceil(2**(k+j) / d). Then m*d = 2**(k+j) + e with 0 <= e < d, so
# n*m / 2**(k+j) = n/d + n*e / (d * 2**(k+j)), whose last term is under 1/d and cannot change the floor.
#
# A 32-bit block number times its m would not fit 64 bits. But the map's divisor is a multiple of 32 at every
# size, so five bits are shifted out first: k = 27, j = 12, and the product stays under 2**60.
MAP_COMMON_SHIFT = 5
MAP_RECIPROCAL_SHIFT = 27 + 12
# For member groups k = 30 and j is the divisor's length in bits, so the product stays under 2**62.
_MEMBER_GROUP_BITS = 30
_LOG_SEGMENT_SHIFT = 5  # An SLRU segment has 32 pages.

_CHUNK_OVERHEAD_BYTES = ROW_HEADER_BYTES + 12  # The 12 are chunk_id, chunk_seq and the length of chunk_data.
_BTREE_SPECIAL_BYTES = 16
_LONGEST_INDEX_TUPLE = INDEX_ENTRY_CAP_BYTES & -8
_PIVOT_TID_BYTES = 8


class Geometry(NamedTuple):
    """The numbers that depend on the block size. Kernels take them as an argument, and so compile once."""

    block_size: int
    block_shift: int
    max_rows_per_page: int
    map_blocks_per_page: int
    map_reciprocal: int
    log_segment_shift: int
    member_groups_per_page: int
    member_reciprocal: int
    member_reciprocal_shift: int

    @classmethod
    def of(cls, block_size: int) -> "Geometry":
        if block_size not in BLOCK_SIZES:
            raise ValueError(f"PostgreSQL has no block size of {block_size}")
        block_shift = block_size.bit_length() - 1
        content_bytes = block_size - PAGE_HEADER_BYTES
        map_blocks = content_bytes * 4
        member_groups = block_size // MEMBER_GROUP_BYTES
        member_shift = _MEMBER_GROUP_BITS + member_groups.bit_length()
        return cls(
            block_size=block_size,
            block_shift=block_shift,
            max_rows_per_page=content_bytes // (ROW_HEADER_BYTES + LINE_POINTER_BYTES),
            map_blocks_per_page=map_blocks,
            map_reciprocal=_reciprocal(map_blocks >> MAP_COMMON_SHIFT, MAP_RECIPROCAL_SHIFT),
            log_segment_shift=block_shift + _LOG_SEGMENT_SHIFT,
            member_groups_per_page=member_groups,
            member_reciprocal=_reciprocal(member_groups, member_shift),
            member_reciprocal_shift=member_shift,
        )

    @property
    def max_row_bytes(self) -> int:
        return self._share_of_page(1)

    @property
    def toast_threshold_bytes(self) -> int:
        """Return the row length above which the server compresses values or moves them to TOAST."""
        return self._share_of_page(4)

    @property
    def toast_chunk_bytes(self) -> int:
        return self.toast_threshold_bytes - _CHUNK_OVERHEAD_BYTES

    @property
    def large_object_chunk_bytes(self) -> int:
        return self.block_size // 4

    @property
    def index_compression_bytes(self) -> int:
        """Return the length above which the server tries to compress a value in an index."""
        return self.max_row_bytes // 16

    @property
    def max_index_entry_bytes(self) -> int:
        """Return the limit for a B-tree tuple. It leaves room for the heap TID that a pivot may gain."""
        return min(self._share_of_page(3, _BTREE_SPECIAL_BYTES), _LONGEST_INDEX_TUPLE) - _PIVOT_TID_BYTES

    def _share_of_page(self, items: int, special_bytes: int = 0) -> int:
        overhead = PAGE_HEADER_BYTES + items * LINE_POINTER_BYTES + 7 & -8
        return (self.block_size - overhead - special_bytes) // items & -8


def _reciprocal(divisor: int, shift: int) -> int:
    return -(-(1 << shift) // divisor)
