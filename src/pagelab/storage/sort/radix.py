"""Sorts the entries with a most-significant-digit radix sort that reads records only to break ties.

A range is split by the highest bits in which its words differ. One that fits the scratch space is dealt
into about as many buckets as it has entries, which leaves little for an insertion sort. A larger one is
split in place. When a range's words are all equal they are replaced: by the key's next words, and after
the last by the places, which differ.
"""

import numpy as np

from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, leading_zeros, prefetch
from pagelab.storage.sort.arena import ENTRY_BYTES, PLACE, WORD, length_of, position_of
from pagelab.storage.sort.keys import KeyLayout, compare_byte_keys, key_continues, key_word

_FEW = 24  # Up to this many entries, insertion is fastest.
_IN_PLACE_BITS = 8
_SCRATCH_BITS = 15
_PREFETCH_ENTRIES = 8
_MAX_SCRATCH_ENTRIES = 1 << 16
_ENTRIES_PER_CALL = 1 << 24  # Ctrl-C takes effect between calls.

_START, _END, _DEPTH = range(3)  # The columns of the stack of ranges that wait.

# A range split in place keeps its largest part for last, so each level on the stack at least halves.
# Ranges that came through the scratch space are disjoint parts of one that fitted it.
_STACK_RANGES = (40 << _IN_PLACE_BITS) + _MAX_SCRATCH_ENTRIES // _FEW

_Workspace = tuple[Integers, Integers, Integers]  # Scratch entries, bucket heads, bucket ends.


def sort_entries(arena: Bytes, entries: Integers, key: KeyLayout, spare: Bytes) -> None:
    scratch_entries = min(len(spare) // ENTRY_BYTES, _MAX_SCRATCH_ENTRIES)
    scratch = spare[: scratch_entries * ENTRY_BYTES].view(np.int64).reshape(-1, 2)
    space = scratch, np.empty(1 << _SCRATCH_BITS, np.int64), np.empty(1 << _IN_PLACE_BITS, np.int64)
    stack = np.empty((_STACK_RANGES, 3), np.int64)
    stack[0], waiting = (0, len(entries), 0), 1
    _reverse(entries)  # Restore the order of arrival, so that sorted input is recognized.
    while waiting:
        waiting = _sort_ranges(arena, entries, key, stack, waiting, space)


@inline
def _digit(word: int, least: int, shift: int) -> np.uint64:
    """Return a word's bucket. It is unsigned, since the difference of two words may not fit a signed one."""
    return np.uint64(word - least) >> np.uint64(shift)


@inline
def _push(stack: Integers, waiting: int, start: int, end: int, depth: int) -> int:
    stack[waiting, _START], stack[waiting, _END], stack[waiting, _DEPTH] = start, end, depth
    return waiting + 1


@kernel
def _wins_tie(arena: Bytes, key: KeyLayout, place: int, other: int) -> bool:
    order = compare_byte_keys(
        key, arena, position_of(place), length_of(place), position_of(other), length_of(other)
    )
    return order < 0 if order else place < other


@inline
def _precedes(arena: Bytes, key: KeyLayout, word: int, place: int, other_word: int, other_place: int) -> bool:
    if word != other_word:
        return word < other_word
    return _wins_tie(arena, key, place, other_place) if key_continues(key, word) else place < other_place


@kernel
def _insert_all(arena: Bytes, key: KeyLayout, source: Integers, target: Integers) -> None:
    """Sort `source` into `target` by insertion. The two arrays may be the same."""
    for index in range(len(source)):
        word, place = source[index, WORD], source[index, PLACE]
        at = index
        while at > 0 and _precedes(arena, key, word, place, target[at - 1, WORD], target[at - 1, PLACE]):
            target[at, WORD], target[at, PLACE] = target[at - 1, WORD], target[at - 1, PLACE]
            at -= 1
        target[at, WORD], target[at, PLACE] = word, place


@inline
def _extremes(entries: Integers) -> tuple[int, int]:
    least = most = entries[0, WORD]
    for index in range(len(entries)):
        least, most = min(least, entries[index, WORD]), max(most, entries[index, WORD])
    return least, most


@inline
def _take_next_words(arena: Bytes, entries: Integers, key: KeyLayout, depth: int) -> None:
    continues = key_continues(key, entries[0, WORD])
    for index in range(len(entries)):
        place = entries[index, PLACE]
        if continues:
            entries[index, WORD] = key_word(key, arena, position_of(place), length_of(place), depth)
        else:
            entries[index, WORD] = place


@inline
def _is_in_order(entries: Integers, key: KeyLayout) -> bool:
    """Tell whether the entries are certainly sorted, without reading their records."""
    for index in range(1, len(entries)):
        before, word = entries[index - 1, WORD], entries[index, WORD]
        if before > word:
            return False
        if before == word and (key_continues(key, word) or entries[index - 1, PLACE] > entries[index, PLACE]):
            return False
    return True


@inline
def _swap(entries: Integers, first: int, second: int) -> None:
    entries[first, WORD], entries[second, WORD] = entries[second, WORD], entries[first, WORD]
    entries[first, PLACE], entries[second, PLACE] = entries[second, PLACE], entries[first, PLACE]


@kernel
def _reverse(entries: Integers) -> None:
    for index in range(len(entries) // 2):
        _swap(entries, index, len(entries) - 1 - index)


@inline
def _find_starts(entries: Integers, least: int, shift: int, starts: Integers) -> None:
    """Compute where each digit's bucket will begin."""
    for digit in range(len(starts)):
        starts[digit] = 0
    for index in range(len(entries)):
        starts[_digit(entries[index, WORD], least, shift)] += 1
    total = 0
    for digit in range(len(starts)):
        starts[digit], total = total, total + starts[digit]


@inline
def _deal(entries: Integers, least: int, shift: int, heads: Integers, scratch: Integers) -> None:
    """Copy each entry to its bucket. `heads` goes in as the buckets' starts and comes out as their ends."""
    for index in range(len(entries)):
        digit = _digit(entries[index, WORD], least, shift)
        head = np.uint64(heads[digit])
        scratch[head, WORD], scratch[head, PLACE] = entries[index, WORD], entries[index, PLACE]
        heads[digit] += 1


@inline
def _deal_in_place(entries: Integers, least: int, shift: int, heads: Integers, ends: Integers) -> None:
    """Swap each entry into its bucket. A displaced entry waits for the next sweep, so swaps can overlap."""
    for bucket in range(len(heads)):
        ends[bucket] = heads[bucket + 1] if bucket + 1 < len(heads) else len(entries)
    unsettled = len(entries)
    while unsettled:
        for bucket in range(len(heads)):
            unsettled -= ends[bucket] - heads[bucket]
            for index in range(heads[bucket], ends[bucket]):
                digit = _digit(entries[index, WORD], least, shift)
                at = heads[digit]
                heads[digit] = at + 1
                prefetch(entries, ENTRY_BYTES * (at + _PREFETCH_ENTRIES))
                _swap(entries, index, at)


@inline
def _push_buckets(stack: Integers, waiting: int, start: int, depth: int, ends: Integers) -> int:
    first, largest, begin = waiting, 0, 0
    for end in ends:
        if end - begin > 1:
            waiting = _push(stack, waiting, start + begin, start + end, depth)
            if end - begin > largest:
                largest = end - begin
                _swap(stack, first, waiting - 1)  # This swaps start and end. The depths are equal.
        begin = end
    return waiting


@kernel
def _sort_ranges(
    arena: Bytes, entries: Integers, key: KeyLayout, stack: Integers, waiting: int, space: _Workspace
) -> int:
    """Sort ranges from the stack for a limited time, and return how many still wait."""
    scratch, all_heads, all_ends = space
    work = 0
    while waiting and work < _ENTRIES_PER_CALL:
        waiting -= 1
        start, depth = stack[waiting, _START], stack[waiting, _DEPTH]
        part = entries[start : stack[waiting, _END]]
        work += len(part)
        if len(part) <= _FEW:
            _insert_all(arena, key, part, part)
            continue
        if _is_in_order(part, key):
            continue
        least, most = _extremes(part)
        if least == most:
            _take_next_words(arena, part, key, depth + 1)
            waiting = _push(stack, waiting, start, start + len(part), depth + 1)
            continue

        fits = len(part) <= len(scratch)
        bits = min(64 - leading_zeros(len(part)), _SCRATCH_BITS) if fits else _IN_PLACE_BITS
        shift = max(64 - leading_zeros(most - least) - bits, 0)
        heads = all_heads[: np.int64(_digit(most, least, shift)) + 1]
        _find_starts(part, least, shift, heads)
        if not fits:
            _deal_in_place(part, least, shift, heads, all_ends)
            waiting = _push_buckets(stack, waiting, start, depth, heads)
            continue

        # One insertion sort brings back each stretch of small buckets. Large ones wait for another round.
        _deal(part, least, shift, heads, scratch)
        returned = begin = 0
        for end in heads:
            if end - begin > _FEW:
                _insert_all(arena, key, scratch[returned:begin], part[returned:begin])
                copy_bytes(
                    part, ENTRY_BYTES * begin, scratch, ENTRY_BYTES * begin, ENTRY_BYTES * (end - begin)
                )
                waiting = _push(stack, waiting, start + begin, start + end, depth)
                returned = end
            begin = end
        _insert_all(arena, key, scratch[returned:begin], part[returned:begin])
    return waiting
