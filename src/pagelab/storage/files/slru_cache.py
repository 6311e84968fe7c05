"""Reads the segments of pg_xact and pg_multixact that kernels ask for, and keeps them in memory."""

import threading
from pathlib import Path

import numpy as np

from pagelab.geometry import Geometry
from pagelab.storage.files.read_only import read_file
from pagelab.storage.visibility.slru import LOG_COUNT, LOG_DIRECTORIES, SEGMENT_LENGTH_BITS, Logs

_LONGEST_LOG_BYTES = 6 << 32  # 2**32 members of five bytes, and the slack at the end of each page.


class SlruCache:
    """Holds SLRU segments for all threads. A `Logs` taken from it stays valid while the cache grows."""

    def __init__(self, data_directory: Path, geometry: Geometry) -> None:
        self._data_directory = data_directory
        self._segment_bytes = 1 << geometry.log_segment_shift
        self._used_bytes = self._segment_bytes  # Position 0 is reserved to mean "not read yet".
        self._lock = threading.Lock()
        keys = LOG_COUNT * _LONGEST_LOG_BYTES // self._segment_bytes
        self.logs = Logs(np.zeros(self._used_bytes, np.uint8), np.zeros(keys, np.int64))

    def path(self, key: int) -> Path:
        segment, log = divmod(key, LOG_COUNT)
        return self._data_directory / LOG_DIRECTORIES[log] / f"{segment:04X}"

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
            self.logs.places[key] = start << SEGMENT_LENGTH_BITS | len(segment)
            self._used_bytes += self._segment_bytes
