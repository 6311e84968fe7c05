"""Locates bytes in the SLRU logs (pg_xact and the two of pg_multixact), which are read a segment at a time.

Most rows carry hint bits, so most of a log is never needed. A kernel that meets a segment not yet read
returns LOG_SEGMENT_WANTED; its caller has `SlruCache.load` read it, and calls again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.addressing import log_segment_of
from pagelab.storage.format.faults import fault
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes

COMMIT_LOG, MULTIXACT_OFFSETS, MULTIXACT_MEMBERS = range(3)

LOG_DIRECTORIES = ("pg_xact", "pg_multixact/offsets", "pg_multixact/members")
LOG_COUNT = len(LOG_DIRECTORIES)
SEGMENT_LENGTH_BITS = 21  # A segment has at most 2**20 bytes.


class Logs(NamedTuple):
    """The segments read so far. Each has a key, made of its log and its number."""

    content: Bytes
    places: NDArray[np.int64]  # By key: the segment's start in `content` and its length; 0 until it is read.


@inline
def locate(logs: Logs, log: int, byte: int, size: int, geometry: Geometry) -> int:
    """Return where `size` bytes of a log are in `logs.content`, or a fault."""
    segment = log_segment_of(byte, geometry)
    key = segment * LOG_COUNT + log
    place: int = logs.places[key]
    start, length = place >> SEGMENT_LENGTH_BITS, place & ((1 << SEGMENT_LENGTH_BITS) - 1)
    # A start beyond the content means that another thread has read the segment into a larger copy.
    if place == 0 or start >= len(logs.content):
        return fault(faults.LOG_SEGMENT_WANTED, key)
    within = byte - (segment << geometry.log_segment_shift)
    return start + within if within + size <= length else fault(faults.LOG_SEGMENT_MISSING, key)
