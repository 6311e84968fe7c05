"""PostgreSQL's page checksum: 32 independent lanes of an FNV-like hash.

The lanes are written as one vector. In an array, the compiler would store and load them for every round.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pagelab.geometry import Geometry
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Buffer, Bytes, load_u16

PD_CHECKSUM = 8

_LANES = 32
_VECTOR = ir.VectorType(raw.I32, _LANES)
_CHECKSUM_LANE = PD_CHECKSUM // 4
_FNV_PRIME, _SHIFT = 16777619, 17
_CLOSING_ROUNDS = 2  # These mix in zeros after the page.

# fmt: off
_LANE_SEEDS = np.array([
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
], dtype=np.uint32)
# fmt: on


@inline
def page_checksum(page: Bytes, block: int, geometry: Geometry) -> int:
    """Return the checksum that the page's header should hold."""
    return (_fold_lanes(page, geometry.block_size, load_u16(page, PD_CHECKSUM)) ^ block) % 0xFFFF + 1


def _emit_fold(builder: Any, page: Any, size: Any, stored: Any) -> Any:
    def mix(value: Any) -> Any:
        product = builder.mul(value, _VECTOR([_FNV_PRIME] * _LANES))
        return builder.xor(product, builder.lshr(value, _VECTOR([_SHIFT] * _LANES)))

    def words(at: Any) -> Any:
        return builder.load(raw.pointer(builder, page, at, _VECTOR), align=1)

    cancelling = builder.insert_element(
        _VECTOR(None), builder.trunc(stored, raw.I32), raw.I32(_CHECKSUM_LANE)
    )
    seeds = builder.xor(_VECTOR(_LANE_SEEDS.tolist()), cancelling)
    # The loop carries the lanes unmixed, so that a round's two XORs are neighbours and can fuse.
    lanes = cgutils.alloca_once_value(builder, builder.xor(seeds, words(raw.I64(0))))
    with cgutils.for_range_slice(builder, raw.I64(4 * _LANES), size, raw.I64(4 * _LANES)) as (at, _):
        builder.store(builder.xor(mix(builder.load(lanes)), words(at)), lanes)
    value = mix(builder.load(lanes))
    for _ in range(_CLOSING_ROUNDS):
        value = mix(value)
    return builder.zext(
        raw.call_function(builder, f"llvm.vector.reduce.xor.v{_LANES}i32", raw.I32, [value]), raw.I64
    )


@raw.instruction(types.int64, _emit_fold)
def _fold_lanes(page: Buffer, size: int, stored: int) -> int:
    """Hash the page as if its checksum field were zero. XORing `stored` into that lane first cancels it."""
    lanes = _LANE_SEEDS.copy()
    lanes[_CHECKSUM_LANE] ^= stored
    for words in [*raw.span(page, 0, size).view(np.uint32).reshape(-1, _LANES), *[0] * _CLOSING_ROUNDS]:
        lanes = (lanes ^ words) * _FNV_PRIME ^ (lanes ^ words) >> _SHIFT
    return int(np.bitwise_xor.reduce(lanes))
