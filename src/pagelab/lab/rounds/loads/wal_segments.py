"""Keep WAL segments ready ahead of a server, as recycling does on one that has run for a while.

A new cluster has none, so its commits would wait while each segment is filled with zeros. The files are kept
from round to round. Their old contents do no harm, because a round's server never recovers from its WAL.
"""

import os
import random
import uuid
from pathlib import Path

from pagelab.base.units import MB
from pagelab.lab.rounds.loads.server_watch import ServerWatch
from pagelab.server import Server

_SEGMENTS_IN_RESERVE = 1


class WalSegments:
    def __init__(self, server: Server, watch: ServerWatch, scratch: Path) -> None:
        self._server, self._directory = server, server.directory / "pg_wal"
        self._size, self._timeline = watch.wal_segment_bytes, watch.timeline
        self._spares = scratch / f"spare-wal-{self._size}"
        self._spares.mkdir(exist_ok=True)
        self._position = watch.wal_position()
        self._first = self._last = self._position // self._size
        self._longest_step = 0
        self.of_standby: WalSegments | None = None  # Once it streams, it reads only what it has received.
        _drop_from_kernel_cache(self._path(self._first))

    def keep_ahead(self, position: int, expected_bytes: float = 0) -> None:
        """Provide for `expected_bytes` after `position`, and for twice the most WAL between two calls."""
        self._longest_step = max(self._longest_step, position - self._position)
        self._position = position
        wanted = int(position + max(expected_bytes, 2 * self._longest_step)) // self._size
        for number in range(max(self._last, position // self._size) + 1, wanted + _SEGMENTS_IN_RESERVE + 1):
            if not self._path(number).exists():
                self._take_spare().rename(self._path(number))
            self._last = number
        if self.of_standby:
            self.of_standby.keep_ahead(position, expected_bytes)

    def take_back(self) -> None:
        """Keep the segments for later rounds. The server must have stopped."""
        first = self._path(self._first).name
        for path in self._directory.glob("[0-9A-F]" * len(first)):
            if path.name > first and path.stat().st_size == self._size:
                _drop_from_kernel_cache(path)
                path.rename(self._spares / uuid.uuid4().hex)

    def _path(self, number: int) -> Path:
        high, low = divmod(number, (1 << 32) // self._size)
        return self._directory / f"{self._timeline:08X}{high:08X}{low:08X}"

    def _take_spare(self) -> Path:
        # The choice is random, so that no side always gets the same place on the disk.
        if spares := list(self._spares.iterdir()):
            return random.choice(spares)
        path = self._spares / uuid.uuid4().hex
        with path.open("wb") as file:
            for _ in range(self._size // MB):
                file.write(bytes(MB))
            file.flush()
            os.fsync(file.fileno())
        self._server.account.give(path)
        _drop_from_kernel_cache(path)
        return path


def _drop_from_kernel_cache(path: Path) -> None:
    """Do what the server does with each segment that it has filled."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
