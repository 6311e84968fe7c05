"""Merges runs with a tree of losers: one comparison for each level, and no branch on its outcome.

Each run is a source, with a slice of the arena as its buffer. Leaf `n + source` has no storage; node `i`
keeps the loser of the match between its children `2i` and `2i + 1`, and node 0 the overall winner.
A contestant is a key word and a tag. The tag is the source's number, which breaks ties in favour of the
earlier run and so keeps the sort stable.
"""

import errno
from collections.abc import Sequence

import numpy as np

from pagelab.base.units import KB
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, choose, copy_bytes, prefetch
from pagelab.storage.sort.arena import MAX_FRAME_HEADER_BYTES, gather_frames, read_frame, write_frame
from pagelab.storage.sort.keys import SIGN_BIT, KeyLayout, compare_byte_keys, key_continues, key_word
from pagelab.storage.sort.tape import Run, Tape, read_file

_MIN_BUFFER_BYTES = 4 * KB
_MAX_BUFFER_BYTES = 128 * KB  # More would only push the buffers out of the CPU's cache.

# The columns of a source: its current record, its buffer, and what is left of its run.
_AT, _LENGTH, _BUFFER, _FILLED, _BUFFER_END, _NEXT, _END, _IS_RESIDENT = range(8)
_SOURCE_COLUMNS = 8
_WORD, _TAG = range(2)
_STATE_BYTES = 8 * (_SOURCE_COLUMNS + 2)

# At first every node holds a dummy that beats all. Entering the sources one by one drives them out.
_DUMMY_WORD, _DUMMY_TAG = SIGN_BIT, -1
_EXHAUSTED_WORD, _EXHAUSTED_TAG = ~SIGN_BIT, 1 << 62

_STREAK = 8  # After so many wins in a row, a source is likely to go on winning.

_Inputs = tuple[int, Integers]  # The tape's descriptor, and the entries of a run that is still in memory.


def merge_order(space_bytes: int, longest_record: int) -> int:
    """Return how many runs can be merged at once in this much of the arena."""
    least_buffer = max(_MIN_BUFFER_BYTES, longest_record + MAX_FRAME_HEADER_BYTES)
    return max(space_bytes - 8, 0) // (least_buffer + _STATE_BYTES)


def comfortable_bytes(runs: int) -> int:
    """Return the space beyond which a merge of this many runs gains nothing."""
    return runs * (_MAX_BUFFER_BYTES + _STATE_BYTES)


class Merge:
    """Merges runs on the tape, and the `resident` entries as a last run. Its buffers are `arena[space]`."""

    def __init__(
        self,
        arena: Bytes,
        space: range,
        key: KeyLayout,
        longest_record: int,
        tape: Tape,
        runs: Sequence[Run],
        resident: Integers,
    ) -> None:
        self._arena, self._key, self._tape, self._resident = arena, key, tape, resident
        extents = [*runs, Run(0, len(resident))] if len(resident) else runs
        count = len(extents)
        state_at = (space.start + 7) & ~7
        buffers_at = state_at + count * _STATE_BYTES
        state = arena[state_at:buffers_at].view(np.int64)
        self._tree = state[: 2 * count].reshape(count, 2)
        self._tree[:] = _DUMMY_WORD, _DUMMY_TAG
        self._sources = sources = state[2 * count :].reshape(count, _SOURCE_COLUMNS)
        useful_bytes = max(_MAX_BUFFER_BYTES, longest_record + MAX_FRAME_HEADER_BYTES)
        buffer_bytes = min((space.stop - buffers_at) // count, useful_bytes)
        sources[:] = 0
        for column in (_AT, _BUFFER, _FILLED):
            sources[:, column] = buffers_at + buffer_bytes * np.arange(count)
        sources[:, _BUFFER_END] = sources[:, _BUFFER] + buffer_bytes
        sources[:, [_NEXT, _END]] = extents
        sources[-1, _IS_RESIDENT] = len(resident) > 0
        self._entered = 0

    def take_records(self, data: Bytes, bounds: Integers) -> int:
        """Fill a batch and return its number of records, which is 0 at the end."""
        return self._take(data, bounds)[0]

    def take_frames(self, data: Bytes) -> int:
        """Fill a piece of a new run and return its number of bytes, which is 0 at the end."""
        return self._take(data, np.empty(0, np.int64))[1]

    def _take(self, data: Bytes, bounds: Integers) -> tuple[int, int]:
        inputs = self._tape.descriptor, self._resident
        count, used, error_number = _merge(
            self._arena, self._key, inputs, self._sources, self._tree, self._entered, data, bounds
        )
        if error_number:
            raise self._tape.failure("read", error_number)
        self._entered = len(self._sources)
        return count, used


@kernel
def _refill(arena: Bytes, inputs: _Inputs, source: Integers) -> int:
    """Move the unread part to the buffer's start and fill the rest. Return an errno, or 0."""
    descriptor, resident = inputs
    unread_at = source[_AT] + source[_LENGTH]
    filled = source[_BUFFER] + source[_FILLED] - unread_at
    copy_bytes(arena, source[_BUFFER], arena, unread_at, source[_FILLED] - unread_at)
    if source[_IS_RESIDENT]:
        count, used = gather_frames(arena, resident[source[_NEXT] :], arena[filled : source[_BUFFER_END]])
        source[_NEXT] += count
        filled += used
    else:
        end = min(source[_BUFFER_END], filled + source[_END] - source[_NEXT])
        while filled < end:
            got = read_file(descriptor, arena, filled, end - filled, source[_NEXT])
            if got > 0:
                source[_NEXT] += got
                filled += got
            elif got != -errno.EINTR:
                return -got if got else errno.EIO
    source[_AT], source[_LENGTH], source[_FILLED] = source[_BUFFER], 0, filled
    return 0


@inline
def _advance(arena: Bytes, source: Integers) -> bool:
    """Move to the next record if the buffer holds all of it, and tell whether it does."""
    at, length = read_frame(arena, source[_AT] + source[_LENGTH])
    if at + length > source[_FILLED]:
        return False
    source[_AT], source[_LENGTH] = at, length
    for ahead in (0, 64, 128):  # The record after it will be needed the moment this one wins.
        prefetch(arena, at + length + 8 + ahead)
    return True


@kernel
def _wins_tie(arena: Bytes, key: KeyLayout, sources: Integers, tag: int, other: int) -> bool:
    order = compare_byte_keys(
        key, arena, sources[tag, _AT], sources[tag, _LENGTH], sources[other, _AT], sources[other, _LENGTH]
    )
    return order < 0 if order else tag < other


@inline
def _replay(
    arena: Bytes, key: KeyLayout, sources: Integers, tree: Integers, leaf: int, word: int, tag: int
) -> None:
    """Play the matches from a leaf to the top."""
    one = np.uint64(1)
    node = np.uint64(leaf) >> one
    while node:
        held_word, held_tag = tree[node, _WORD], tree[node, _TAG]
        held_wins = held_word < word
        if held_word == word:
            continues = key_continues(key, word)
            held_wins = _wins_tie(arena, key, sources, held_tag, tag) if continues else held_tag < tag
        tree[node, _WORD] = choose(held_wins, word, held_word)
        tree[node, _TAG] = choose(held_wins, tag, held_tag)
        word, tag = choose(held_word < word, held_word, word), choose(held_wins, held_tag, tag)
        node >>= one
    tree[0, _WORD], tree[0, _TAG] = word, tag


@inline
def _runner_up(tree: Integers, leaf: int) -> int:
    """Return the least word that the winner at this leaf has beaten. Any smaller word wins again."""
    word, node = _EXHAUSTED_WORD, leaf >> 1
    while node:
        word, node = min(word, tree[node, _WORD]), node >> 1
    return word


@kernel
def _merge(
    arena: Bytes,
    key: KeyLayout,
    inputs: _Inputs,
    sources: Integers,
    tree: Integers,
    entered: int,
    data: Bytes,
    bounds: Integers,
) -> tuple[int, int, int]:
    """Fill `data` with the next records, framed if `bounds` is empty. Return their count, bytes and errno."""
    count, used, framed = 0, 0, len(bounds) == 0
    room = len(data) - MAX_FRAME_HEADER_BYTES if framed else len(data)
    streak, rival = 0, _DUMMY_WORD
    while True:
        if entered < len(sources):
            number = entered
            entered += 1
        else:
            number = tree[0, _TAG]
            if number == _EXHAUSTED_TAG or used + sources[number, _LENGTH] > room or count + 1 == len(bounds):
                return count, used, 0
            count += 1
            if framed:
                used = write_frame(data, used, arena, sources[number, _AT], sources[number, _LENGTH])
            else:
                copy_bytes(data, used, arena, sources[number, _AT], sources[number, _LENGTH])
                used += sources[number, _LENGTH]
                bounds[count] = used

        source = sources[number]
        has_record = _advance(arena, source)
        if not has_record:
            error_number = _refill(arena, inputs, source)
            if error_number:
                return count, used, error_number
            has_record = _advance(arena, source)
        word, tag = _EXHAUSTED_WORD, _EXHAUSTED_TAG
        if has_record:
            word, tag = key_word(key, arena, source[_AT], source[_LENGTH], 0), number
        elif source[_FILLED] != source[_BUFFER]:  # The run ends in the middle of a record.
            return count, used, errno.EIO
        if word >= rival:  # In input that is nearly in order, most records need no match.
            _replay(arena, key, sources, tree, len(sources) + number, word, tag)
            streak = choose(tree[0, _TAG] == number, streak + 1, 0)
            rival = _runner_up(tree, len(sources) + number) if streak >= _STREAK else _DUMMY_WORD
