"""Parses variable-length values in catalog rows. They are few and short, so this is plain Python.

Damage raises ValueError, IndexError or struct.error.
"""

import struct

import numpy as np

from pagelab.storage.format.compression import SIZE_BITS, expand

_MOST_BYTES = 64 << 20
# dimensions, start of the null bitmap, element type, then the length and lower bound of the one dimension
_ARRAY_HEADER = struct.Struct("<5I")


def value_span(data: bytes, at: int, alignment: int) -> tuple[int, int]:
    """Return the start and end of the next value from `at` on.

    Padding is zero, and a short header never is.
    """
    if data[at] == 0:
        at += -at % alignment
    length = data[at] >> 1 if data[at] & 1 else struct.unpack_from("<I", data, at)[0] >> 2
    if not (1 if data[at] & 1 else 4) <= length <= len(data) - at:
        raise ValueError("a value runs past its row")
    return at, at + length


def payload(value: bytes) -> bytes:
    """Return the value without its header, decompressed."""
    if value[0] & 1:
        return value[1:]
    if not value[0] & 2:
        return value[4:]
    return expanded(value[4:])


def expanded(compressed: bytes) -> bytes:
    """Decompress a value whose first word holds its compression method and raw size."""
    method, size = divmod(struct.unpack_from("<I", compressed)[0], 1 << SIZE_BITS)
    if size > _MOST_BYTES:
        raise ValueError("a compressed value has an impossible header")
    output = np.empty(size, np.uint8)
    if not expand(method, np.frombuffer(bytearray(compressed[4:]), np.uint8), output):
        raise ValueError("a compressed value does not expand to its length")
    return output.tobytes()


def text_array(content: bytes) -> list[bytes]:
    """Return the elements of a one-dimensional text array without nulls."""
    dimensions, null_bitmap, _, count, _ = _ARRAY_HEADER.unpack_from(content)
    if dimensions != 1 or null_bitmap:
        raise ValueError("an array has an unexpected shape")
    elements, end = [], _ARRAY_HEADER.size
    for _ in range(count):
        start, end = value_span(content, end + -end % 4, 4)
        elements.append(payload(content[start:end]))
    return elements
