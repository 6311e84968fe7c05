"""PostgreSQL's page checksum: 32 independent lanes of an FNV-like hash, which the compiler vectorises."""

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import Geometry
from pagelab.storage.jit import inline
from pagelab.storage.raw import Bytes, load_u16, load_u32

PD_CHECKSUM = 8
LANES = 32
Lanes = NDArray[np.uint32]

_ROUND_BYTES = 4 * LANES
_FNV_PRIME = 16777619
# fmt: off
_LANE_SEEDS = np.array([
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
], dtype=np.uint32)
# fmt: on


@inline
def page_checksum(page: Bytes, block: int, geometry: Geometry, lanes: Lanes) -> int:
    """What the page's header should hold. `lanes` is room to work in."""
    for lane in range(LANES):
        lanes[lane] = _LANE_SEEDS[lane]
    # The stored checksum must count as zero. Its lane XORs it in, so doing the same now cancels it.
    lanes[PD_CHECKSUM // 4] ^= load_u16(page, PD_CHECKSUM)
    for at in range(0, geometry.block_size, _ROUND_BYTES):
        for lane in range(LANES):
            lanes[lane] = _mix(load_u32(lanes, 4 * lane) ^ load_u32(page, at + 4 * lane))
    folded = block
    for lane in range(LANES):
        folded ^= _mix(_mix(load_u32(lanes, 4 * lane)))
    return folded % 0xFFFF + 1


@inline
def _mix(value: int) -> int:
    return (value * _FNV_PRIME ^ value >> 17) & 0xFFFFFFFF
