"""The transaction logs (pg_xact and the two of pg_multixact), read a segment at a time as rows ask for them.

Most rows carry hint bits, so most of a log is never needed. A kernel that meets a segment not yet read
returns LOG_SEGMENT_WANTED; its caller has `LogCache.load` read it, and calls again.
"""

import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pagelab.geometry import Geometry
from pagelab.storage.files.read_only import read_file
from pagelab.storage.format import faults
from pagelab.storage.format.addressing import log_segment_of
from pagelab.storage.format.faults import fault
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes

COMMIT_LOG, MULTIXACT_OFFSETS, MULTIXACT_MEMBERS = range(3)

_DIRECTORIES = ("pg_xact", "pg_multixact/offsets", "pg_multixact/members")
_LOG_COUNT = len(_DIRECTORIES)
_LONGEST_LOG_BYTES = 6 << 32  # 2**32 members of five bytes, and the slack at the end of each page.
_LENGTH_BITS = 21  # A segment has at most 2**20 bytes.


class Logs(NamedTuple):
    """The segments read so far. Each has a key, made of its log and its number."""

    content: Bytes
    places: NDArray[np.int64]  # By key: the segment's start in `content` and its length; 0 until it is read.


@inline
def locate(logs: Logs, log: int, byte: int, size: int, geometry: Geometry) -> int:
    """Where `size` bytes of a log are in `logs.content`, or a fault."""
    segment = log_segment_of(byte, geometry)
    key = segment * _LOG_COUNT + log
    place: int = logs.places[key]
    start, length = place >> _LENGTH_BITS, place & ((1 << _LENGTH_BITS) - 1)
    # A start beyond the content: another thread has read the segment into a larger copy.
    if place == 0 or start >= len(logs.content):
        return fault(faults.LOG_SEGMENT_WANTED, key)
    within = byte - (segment << geometry.log_segment_shift)
    return start + within if within + size <= length else fault(faults.LOG_SEGMENT_MISSING, key)


class LogCache:
    """Shared by threads. A `Logs` taken from it stays valid while it grows."""

    def __init__(self, data_directory: Path, geometry: Geometry) -> None:
        self._data_directory = data_directory
        self._segment_bytes = 1 << geometry.log_segment_shift
        self._used_bytes = self._segment_bytes  # So that no segment's place is 0.
        self._lock = threading.Lock()
        keys = _LOG_COUNT * _LONGEST_LOG_BYTES // self._segment_bytes
        self.logs = Logs(np.zeros(self._used_bytes, np.uint8), np.zeros(keys, np.int64))

    def path(self, key: int) -> Path:
        segment, log = divmod(key, _LOG_COUNT)
        return self._data_directory / _DIRECTORIES[log] / f"{segment:04X}"

    def load(self, key: int) -> None:
        with self._lock:
            if self.logs.places[key]:
                return
            segment = read_file(self.path(key), self._segment_bytes) or b""
            start, content = self._used_bytes, self.logs.content
            if start == len(content):
                larger = np.zeros(2 * start, np.uint8)
                larger[:start] = content
                self.logs = self.logs._replace(content=larger)
            self.logs.content[start : start + len(segment)] = np.frombuffer(segment, np.uint8)
            self.logs.places[key] = start << _LENGTH_BITS | len(segment)
            self._used_bytes += self._segment_bytes
