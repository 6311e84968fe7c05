"""Picks IDs for values that move out of line: from the cluster's next OID on, skipping those in use."""

from collections.abc import Iterator

import numpy as np

from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import PageReader
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.relations.relation import FIRST_USER_OID, Relation
from pagelab.storage.relations.value_sizes import live_batches

_OIDS = 1 << 32
_WINDOW = 1 << 25  # The ids that are looked at together, at a byte each. Each window reads the table again.
_STEP = 1 << 12


class ValueIds:
    def __init__(self, source: DataDirectory, toast_table: Relation) -> None:
        # The generator must not refer to `self`: the cycle would keep its window until a garbage collection.
        self._steps = _unused_ids(source, toast_table)
        self._ready = np.empty(0, np.int64)
        self.last: int | None = None

    def take(self, count: int) -> Integers:
        while len(self._ready) < count:
            self._ready = np.concatenate([self._ready, next(self._steps)])
        ids, self._ready = self._ready[:count], self._ready[count:]
        self.last = int(ids[-1])
        return ids


def _unused_ids(source: DataDirectory, toast_table: Relation) -> Iterator[Integers]:
    for skipped in range(0, _OIDS, _WINDOW):
        first = source.control.next_oid + skipped
        is_used = np.zeros(_WINDOW, np.bool_)
        for batch in live_batches(source, PageReader(source), toast_table):
            places = (batch.first_columns(batch.live_spans()[0]) - first) % _OIDS
            is_used[places[places < _WINDOW]] = True
        for start in range(0, _WINDOW, _STEP):
            ids = (np.flatnonzero(~is_used[start : start + _STEP]) + first + start) % _OIDS
            yield ids[ids >= FIRST_USER_OID]
