"""Each instruction, compiled, against its own definition in Python."""

import numpy as np
import pytest
from numba.core.errors import TypingError

from pagelab.geometry import BLOCK_SIZES, Geometry
from pagelab.storage.format.checksum import page_checksum
from pagelab.storage.kernels import raw
from pagelab.storage.kernels.jit import inline, kernel


@inline
def loads(data, at):
    unsigned = raw.load_u8(data, at), raw.load_u16(data, at), raw.load_u32(data, at)
    return unsigned, (raw.load_i32(data, at), raw.load_i64(data, at))


@inline
def bit_counts(word):
    return raw.popcount(word), raw.trailing_zeros(word), raw.leading_zeros(word), raw.swap_bytes(word)


def exercise(data, at, word):
    raw.prefetch(data, 1 << 40)
    raw.store_u8(data, at, word)
    raw.store_u16(data, at + 3, word)
    raw.store_u32(data, at + 7, word)
    raw.store_u64(data, at + 13, word)
    raw.copy_bytes(data, at + 30, data, at + 25, 19)
    raw.fill_bytes(data[50:], at, 5, word)
    order = raw.compare_bytes(data, at, data, 9, 11)
    return loads(data, at + 1), bit_counts(word), order < 0, order > 0, raw.choose(order < 0, at, word)


compiled = kernel(exercise)


def test_instructions_do_what_their_definitions_say():
    random = np.random.default_rng(1)
    words = [0, 1, -1, -(1 << 63), *(int(random.integers(-(1 << 63), 1 << 63)) >> n for n in range(64))]
    for number, word in enumerate(words):
        data = random.integers(0, 256, 80, dtype=np.uint8)
        expected = data.copy()
        assert compiled(data, number % 17, word) == exercise(expected, number % 17, word)
        assert data.tobytes() == expected.tobytes()


def test_a_strided_array_does_not_compile():
    with pytest.raises(TypingError):
        kernel(lambda data: raw.load_u16(data, 0))(np.zeros(8, np.uint8)[::2])


def test_python_callers_get_a_bounds_check():
    with pytest.raises(IndexError):
        raw.load_u32(np.zeros(8, np.uint8), 5)


@kernel
def checksum_of(page, block, geometry):
    return page_checksum(page, block, geometry)


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_the_vector_checksum_does_what_its_definition_says(size):
    page = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    assert checksum_of(page, 2**32 - 2, Geometry.of(size)) == page_checksum(
        page, 2**32 - 2, Geometry.of(size)
    )
