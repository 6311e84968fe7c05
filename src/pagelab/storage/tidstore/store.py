"""The TidStore as Python sees it: it checks input, owns the memory and keeps writers from readers."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pagelab.base.units import KB, exact_size, parse_size
from pagelab.errors import PagelabError, Refused
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.raw import Bytes, Integers, load_i64, store_u64
from pagelab.storage.tidstore import arena, lookup, update
from pagelab.storage.tidstore.memory import PrivateMemory, SharedMemory
from pagelab.storage.tidstore.tid_arrays import MAX_BLOCK, MAX_OFFSET, as_batch, pack_tids, require_storable

MIN_LIMIT_BYTES = 4 * KB  # Holds any one block, so a loop that fills and clears always advances.
_FIRST_BYTES = 64 * KB
_BATCH_TIDS = 8 * MAX_OFFSET
_GROUP_TIDS = 128
_TIDS_PER_CALL = 1 << 20  # Ctrl-C takes effect between calls.


class TidStoreFull(PagelabError):
    """The memory limit was reached. The first `taken` TIDs of the call are in the store, and no others."""

    taken = 0


class TidStore:
    """A set of TIDs. Any thread may use it, and once it is frozen threads do not wait for each other."""

    _memory: PrivateMemory | SharedMemory

    def __init__(self, limit: int | str | None = None, *, ranked: bool = False) -> None:
        self._limit_bytes = None if limit is None else parse_size(limit)
        if self._limit_bytes is not None and self._limit_bytes < MIN_LIMIT_BYTES:
            raise Refused(
                f"a TidStore cannot work in {exact_size(self._limit_bytes)}",
                hint=f"Allow at least {exact_size(MIN_LIMIT_BYTES)}.",
            )
        self._lock = threading.RLock()
        self._start_empty(ranked)

    @classmethod
    def attach(cls, name: str) -> Self:
        """Return the frozen store that another process shares under this name. Nothing is copied."""
        store = cls()
        store._memory, store._is_frozen = SharedMemory.named(name), True
        return store

    def __len__(self) -> int:
        return self._header(arena.MEMBERS)

    @property
    def memory_bytes(self) -> int:
        """Return the bytes in use, with the header and freed pieces. They never exceed the limit."""
        return self._header(arena.TOP)

    def add(self, tids: ArrayLike) -> None:
        """Add TIDs in any order, with repeats. Block by block is fastest."""
        self._change(_checked(tids), update.ADD)

    def remove(self, tids: ArrayLike) -> None:
        """Remove TIDs, ignoring those that are not members. This works in a full store too."""
        self._change(_checked(tids), update.REMOVE)

    def set_block(self, block: int, offsets: ArrayLike) -> None:
        """Replace all offsets of a block. An empty list removes the block."""
        block = operator.index(block)
        tids = np.append(pack_tids(block, 0), _checked(pack_tids(block, offsets)))
        self._change(as_batch(tids), update.REPLACE)

    def clear(self) -> None:
        """Make the store empty and writable. A tree that `freeze` returned stays as it was."""
        with self._lock:
            self._start_empty(bool(self._header(arena.IS_RANKED)))

    def contains(self, tids: ArrayLike) -> NDArray[np.bool_]:
        return self._probe(as_batch(tids), wants_ranks=False)[0]

    def rank(self, tids: ArrayLike) -> Integers:
        """Count for each TID, member or not, the members that lie before it."""
        if not self._header(arena.IS_RANKED):
            raise Refused("this TidStore keeps no ranks", hint="Create it with ranked=True.")
        return self._probe(as_batch(tids), wants_ranks=True)[1]

    def __contains__(self, tid: tuple[int, int]) -> bool:
        block, offset = map(operator.index, tid)
        if not (0 <= block <= MAX_BLOCK and 0 < offset <= MAX_OFFSET):
            return False
        return bool(self.contains([block << OFFSET_BITS | offset])[0])

    def offsets(self, block: int) -> Integers:
        """Return the offsets of a block's members, ascending."""
        block = int(pack_tids(operator.index(block), 0)) >> OFFSET_BITS
        return self._collect(block, block) & OFFSET_MASK

    def batches(self) -> Iterator[Integers]:
        """Yield all members, ascending, in arrays that never split a block."""
        block = 0
        while len(tids := self._collect(block, MAX_BLOCK)):
            block = (int(tids[-1]) >> OFFSET_BITS) + 1
            yield tids

    def __iter__(self) -> Iterator[tuple[int, int]]:
        for tids in self.batches():
            yield from zip((tids >> OFFSET_BITS).tolist(), (tids & OFFSET_MASK).tolist(), strict=True)

    def freeze(self) -> Bytes:
        """End all changes, and return the tree for `tid_is_member` and `tid_rank`."""
        with self._lock, self._reading(with_ranks=True) as tree:
            self._is_frozen = True
            return tree[: self.memory_bytes]

    def share(self) -> str:
        """Freeze the store, move it to shared memory and return the name that `attach` takes."""
        with self._lock:
            if isinstance(self._memory, PrivateMemory):
                self._memory = SharedMemory.holding(self.freeze())
            return self._memory.name

    def __reduce__(self) -> tuple[Callable[[str], "TidStore"], tuple[str]]:
        if isinstance(self._memory, PrivateMemory):
            raise Refused(
                "a TidStore cannot be copied or pickled", hint="Call share() first, to pass it by name."
            )
        return TidStore.attach, (self._memory.name,)

    def __repr__(self) -> str:
        return f"<TidStore of {len(self):,} TIDs in {self.memory_bytes:,} bytes>"

    def _start_empty(self, ranked: bool) -> None:
        memory = PrivateMemory(self._within_limit(_FIRST_BYTES))
        store_u64(memory.view(), arena.IS_RANKED, bool(ranked))
        store_u64(memory.view(), arena.TOP, arena.HEADER_BYTES)
        self._memory = memory
        self._is_frozen = self._ranks_are_stale = False

    def _within_limit(self, size_bytes: int) -> int:
        return min(size_bytes, self._limit_bytes or size_bytes)

    def _header(self, field: int) -> int:
        with self._reading() as tree:
            return load_i64(tree, field)

    @contextmanager
    def _reading(self, *, with_ranks: bool = False) -> Iterator[Bytes]:
        with self._lock:
            tree = self._memory.view()
            if with_ranks and self._ranks_are_stale:
                update.count_ranks(tree, np.empty((update.MAX_HEIGHT, 2), np.int64))
                self._ranks_are_stale = False
            tree.flags.writeable = False
            if not self._is_frozen:
                yield tree
                return
        yield tree

    def _probe(self, tids: Integers, *, wants_ranks: bool) -> tuple[NDArray[np.bool_], Integers]:
        members = np.empty(0 if wants_ranks else len(tids), np.bool_)
        ranks = np.empty(len(tids) if wants_ranks else 0, np.int64)
        scratch = np.empty((2, _GROUP_TIDS), np.int64)
        with self._reading(with_ranks=wants_ranks) as tree:
            for start in range(0, len(tids), _TIDS_PER_CALL):
                part = slice(start, start + _TIDS_PER_CALL)
                lookup.probe(tree, tids[part], scratch, members[part], ranks[part])
        return members, ranks

    def _collect(self, first_block: int, last_block: int) -> Integers:
        tids = np.empty(_BATCH_TIDS, np.int64)
        with self._reading() as tree:
            return tids[: lookup.collect(tree, first_block, last_block, _empty_bitmap(), tids)]

    def _change(self, tids: Integers, operation: int) -> None:
        with self._lock:
            memory = self._memory
            if self._is_frozen or isinstance(memory, SharedMemory):
                raise Refused("this TidStore is frozen", hint="Make all changes before freeze() or share().")
            self._ranks_are_stale = bool(self._header(arena.IS_RANKED))
            done, bitmap = 0, _empty_bitmap()
            while done < len(tids):
                end = _end_of_call(tids, done)
                done += update.change(memory.view(), tids[done:end], operation, bitmap)
                if done < end:
                    self._make_room(memory, done)

    def _make_room(self, memory: PrivateMemory, taken: int) -> None:
        if len(memory) == self._limit_bytes:
            full = TidStoreFull(
                f"the TidStore has reached its limit of {exact_size(len(memory))}",
                detail=f"It holds {len(self):,} TIDs.",
                hint="Use them and clear the store, or raise the limit.",
            )
            full.taken = taken
            raise full
        memory.grow(self._within_limit(2 * len(memory)))


def _checked(tids: ArrayLike) -> Integers:
    batch = as_batch(tids)
    require_storable(batch)
    return batch


def _empty_bitmap() -> Integers:
    return np.zeros(arena.MAX_BITMAP_WORDS, np.int64)


def _end_of_call(tids: Integers, start: int) -> int:
    """Return where one kernel call should end. It never splits a block, whose change must be atomic."""
    end = min(start + _TIDS_PER_CALL, len(tids))
    while end < len(tids) and tids[end] >> OFFSET_BITS == tids[end - 1] >> OFFSET_BITS:
        end += 1
    return end
