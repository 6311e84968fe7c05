"""Ids for values that move out of line: from the cluster's next OID on, skipping those in the TOAST table."""

from collections.abc import Iterator

import numpy as np

from pagelab.storage.directory import DataDirectory
from pagelab.storage.reader import HeapRules, PageReader
from pagelab.storage.relation import FIRST_USER_OID, Relation
from pagelab.storage.rewrite.items import Integers

_OIDS = 1 << 32
_WINDOW = 1 << 25  # Of ids, a byte each. Each window costs one more reading of the TOAST table.
_STEP = 1 << 16


class ValueIds:
    def __init__(self, source: DataDirectory, toast_table: Relation) -> None:
        self._source, self._path = source, str(toast_table.path)
        self._steps = self._unused()
        self._ready = np.empty(0, np.int64)
        self.last: int | None = None

    def take(self, count: int) -> Integers:
        while len(self._ready) < count:
            self._ready = np.concatenate([self._ready, next(self._steps)])
        ids, self._ready = self._ready[:count], self._ready[count:]
        self.last = int(ids[-1])
        return ids

    def _unused(self) -> Iterator[Integers]:
        for skipped in range(0, _OIDS, _WINDOW):
            first = self._source.control.next_oid + skipped
            is_used = np.zeros(_WINDOW, np.bool_)
            for ids in self._used():
                places = (ids - first) % _OIDS
                is_used[places[places < _WINDOW]] = True
            for start in range(0, _WINDOW, _STEP):
                ids = (np.flatnonzero(~is_used[start : start + _STEP]) + first + start) % _OIDS
                yield ids[ids >= FIRST_USER_OID]

    def _used(self) -> Iterator[Integers]:
        reader = PageReader(self._source)
        for extent in self._source.forks.find(self._path).whole():
            for batch in reader.sound_batches(extent, HeapRules()):
                yield batch.first_columns(batch.live_spans()[0])
