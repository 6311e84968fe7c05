"""Variable-length values in catalog rows. They are few and short, so this is plain Python.

Damage raises ValueError, IndexError or struct.error.
"""

import struct

_PGLZ, _LZ4 = 0, 1
_SIZE_BITS = 30
_MOST_BYTES = 1 << 20
# dimensions, start of the null bitmap, element type, then the length and lower bound of the one dimension
_ARRAY_HEADER = struct.Struct("<5I")


def value_span(data: bytes, at: int, alignment: int) -> tuple[int, int]:
    """The start and end of the value that follows `at`. Padding is zero, and a short header never is."""
    if data[at] == 0:
        at += -at % alignment
    length = data[at] >> 1 if data[at] & 1 else struct.unpack_from("<I", data, at)[0] >> 2
    if not (1 if data[at] & 1 else 4) <= length <= len(data) - at:
        raise ValueError("a value runs past its row")
    return at, at + length


def payload(value: bytes) -> bytes:
    """Without its header, and decompressed."""
    if value[0] & 1:
        return value[1:]
    if not value[0] & 2:
        return value[4:]
    method, size = divmod(struct.unpack_from("<I", value, 4)[0], 1 << _SIZE_BITS)
    if method not in (_PGLZ, _LZ4) or size > _MOST_BYTES:
        raise ValueError("a compressed value has an impossible header")
    output = _expand_pglz(value[8:]) if method == _PGLZ else _expand_lz4(value[8:])
    if len(output) != size:
        raise ValueError("a compressed value has the wrong length")
    return bytes(output)


def text_array(content: bytes) -> list[bytes]:
    """The elements of a one-dimensional array without nulls."""
    dimensions, null_bitmap, _, count, _ = _ARRAY_HEADER.unpack_from(content)
    if dimensions != 1 or null_bitmap:
        raise ValueError("an array has an unexpected shape")
    elements, end = [], _ARRAY_HEADER.size
    for _ in range(count):
        start, end = value_span(content, end + -end % 4, 4)
        elements.append(payload(content[start:end]))
    return elements


def _expand_pglz(source: bytes) -> bytearray:
    output, at = bytearray(), 0
    while at < len(source):
        is_copy, at = source[at], at + 1
        for bit in range(8):
            if at >= len(source):
                break
            if not is_copy >> bit & 1:
                output.append(source[at])
                at += 1
                continue
            length, distance = (source[at] & 0x0F) + 3, (source[at] & 0xF0) << 4 | source[at + 1]
            at += 2
            if length == 18:
                length, at = length + source[at], at + 1
            _repeat(output, distance, length)
    return output


def _expand_lz4(source: bytes) -> bytearray:
    output, at = bytearray(), 0
    while True:
        token = source[at]
        literals, at = _lz4_length(source, at + 1, token >> 4)
        output += source[at : at + literals]
        at += literals
        if at >= len(source):
            return output
        distance = source[at] | source[at + 1] << 8
        length, at = _lz4_length(source, at + 2, token & 0x0F)
        _repeat(output, distance, length + 4)


def _lz4_length(source: bytes, at: int, length: int) -> tuple[int, int]:
    goes_on = length == 0x0F
    while goes_on:
        length, goes_on, at = length + source[at], source[at] == 0xFF, at + 1
    return length, at


def _repeat(output: bytearray, distance: int, length: int) -> None:
    if not 0 < distance <= len(output):
        raise ValueError("a compressed value refers to bytes before its start")
    output += (output[-distance:][:length] * (length // distance + 1))[:length]
