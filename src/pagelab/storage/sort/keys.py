"""Finds a record's key, and presents it as a series of words that compare as signed integers.

An integer key is one word. A byte key gives seven bytes to each word, and in the eighth says how many
bytes were left, up to 8 for "more follow". So a key sorts before its extensions, even by zero bytes.
Words are loaded whole: a buffer must reach SLACK_BYTES beyond its last record.
"""

import dataclasses
import operator

from pagelab.errors import Refused
from pagelab.storage.kernels.jit import inline
from pagelab.storage.kernels.raw import Bytes, compare_bytes, load_i64, load_u16, swap_bytes

SLACK_BYTES = 16
MAX_RECORD_BYTES = (1 << 24) - 1

SIGN_BIT = -1 << 63
_BYTES_PER_WORD = 7
_MORE_FOLLOW = 8
_COUNT_BYTES = 2

_SIGNED, _UNSIGNED, _FIXED_BYTES, _REST_OF_RECORD, _COUNTED_BYTES = range(5)

KeyLayout = tuple[int, int, int]  # Kind, position, and the bytes that every record must have from there.


@dataclasses.dataclass(frozen=True)
class IntegerKey:
    """A little-endian integer of 1 to 8 bytes."""

    at: int = 0
    size_bytes: int = 8
    signed: bool = True

    def __post_init__(self) -> None:
        _require_between("the key's position", self.at, 0, MAX_RECORD_BYTES)
        _require_between("an integer key's size", self.size_bytes, 1, 8)


@dataclasses.dataclass(frozen=True)
class BytesKey:
    """A key in memcmp order: `size_bytes` bytes, as many as a 16-bit count at `at` says, or all the rest."""

    at: int = 0
    size_bytes: int | None = None
    counted: bool = False

    def __post_init__(self) -> None:
        _require_between("the key's position", self.at, 0, MAX_RECORD_BYTES)
        if self.size_bytes is not None:
            _require_between("a byte key's size", self.size_bytes, 1, MAX_RECORD_BYTES)
            if self.counted:
                raise Refused("a counted key has no fixed size", hint="Give size_bytes or counted, not both.")


def _require_between(what: str, value: int, least: int, most: int) -> None:
    if not least <= operator.index(value) <= most:
        raise Refused(f"{what} cannot be {value}", hint=f"Give {least} to {most:,} bytes.")


def layout_of(key: IntegerKey | BytesKey) -> KeyLayout:
    if isinstance(key, IntegerKey):
        return _SIGNED if key.signed else _UNSIGNED, int(key.at), int(key.size_bytes)
    if not isinstance(key, BytesKey):
        raise Refused(f"cannot sort by {key!r}", hint="Give an IntegerKey or a BytesKey.")
    if key.counted:
        return _COUNTED_BYTES, int(key.at), _COUNT_BYTES
    return _FIXED_BYTES if key.size_bytes else _REST_OF_RECORD, int(key.at), int(key.size_bytes or 0)


@inline
def holds_key(key: KeyLayout, data: Bytes, at: int, length: int) -> bool:
    kind, position, size = key
    if length < position + size:
        return False
    return kind != _COUNTED_BYTES or length >= position + size + load_u16(data, at + position)


@inline
def _key_bytes(key: KeyLayout, data: Bytes, at: int, length: int) -> tuple[int, int]:
    kind, position, size = key
    if kind == _COUNTED_BYTES:
        return at + position + _COUNT_BYTES, load_u16(data, at + position)
    return at + position, size if kind == _FIXED_BYTES else length - position


@inline
def key_word(key: KeyLayout, data: Bytes, at: int, length: int, depth: int) -> int:
    """Return word `depth` of a record's key. Ask for it only if `key_continues` after the word before."""
    kind, position, size = key
    if kind <= _UNSIGNED:
        return load_i64(data, at + position) << 64 - 8 * size ^ (SIGN_BIT if kind == _UNSIGNED else 0)
    start, count = _key_bytes(key, data, at, length)
    left = count - _BYTES_PER_WORD * depth
    word = load_i64(data, start + _BYTES_PER_WORD * depth) & (1 << 8 * min(left, _BYTES_PER_WORD)) - 1
    return (swap_bytes(word) | min(left, _MORE_FOLLOW)) ^ SIGN_BIT


@inline
def key_continues(key: KeyLayout, word: int) -> bool:
    return key[0] > _UNSIGNED and word & 0xFF == _MORE_FOLLOW


@inline
def compare_byte_keys(
    key: KeyLayout, data: Bytes, at: int, length: int, other_at: int, other_length: int
) -> int:
    start, count = _key_bytes(key, data, at, length)
    other_start, other_count = _key_bytes(key, data, other_at, other_length)
    order = compare_bytes(data, start, data, other_start, min(count, other_count))
    return order if order else count - other_count
