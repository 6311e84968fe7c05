import subprocess
import sys

import numpy as np
import pytest

from pagelab.geometry import BLOCK_SIZES, MAP_COMMON_SHIFT, MAP_RECIPROCAL_SHIFT, Geometry
from pagelab.storage.format.addressing import map_page_of, member_page_of
from pagelab.storage.format.visibility_map import count_map_bits
from pagelab.storage.kernels.jit import kernel

every_size = pytest.mark.parametrize("geometry", [*map(Geometry.of, BLOCK_SIZES)], ids=BLOCK_SIZES)


@kernel
def wrong_at_edges(geometry):
    """A quotient that never falls, and is right on both sides of every step, is right everywhere."""
    wrong = 0
    for page in range(2**32 // geometry.map_blocks_per_page + 1):
        first = page * geometry.map_blocks_per_page
        last = min(first + geometry.map_blocks_per_page, 2**32) - 1
        wrong += map_page_of(first, geometry) != page or map_page_of(last, geometry) != page
    for page in range(2**30 // geometry.member_groups_per_page + 1):
        first = page * geometry.member_groups_per_page
        last = min(first + geometry.member_groups_per_page, 2**30) - 1
        wrong += member_page_of(first, geometry) != page or member_page_of(last, geometry) != page
    return wrong


@kernel
def wrong_anywhere(geometry):
    wrong = 0
    for block in range(2**32):
        within = block - map_page_of(block, geometry) * geometry.map_blocks_per_page
        wrong += (within < 0) | (within >= geometry.map_blocks_per_page)
    return wrong


def test_rows_per_page_are_postgresqls():
    assert [Geometry.of(size).max_rows_per_page for size in BLOCK_SIZES] == [35, 72, 145, 291, 584, 1169]


def test_other_sizes_are_refused():
    with pytest.raises(ValueError, match="65536"):
        Geometry.of(65536)


@every_size
def test_products_fit_64_bits_so_that_quotients_never_fall(geometry):
    assert ((2**32 - 1) >> MAP_COMMON_SHIFT) * geometry.map_reciprocal < 2**63
    assert (2**30 - 1) * geometry.member_reciprocal < 2**63


@every_size
def test_the_proofs_premises_hold(geometry):
    divisor, rest = divmod(geometry.map_blocks_per_page, 1 << MAP_COMMON_SHIFT)
    excess = geometry.map_reciprocal * divisor - 2**MAP_RECIPROCAL_SHIFT
    assert rest == 0
    assert 0 <= excess * (2**32 >> MAP_COMMON_SHIFT) < 2**MAP_RECIPROCAL_SHIFT


@every_size
def test_multiplying_divides_exactly(geometry):
    assert wrong_at_edges(geometry) == 0
    assert wrong_at_edges(geometry._replace(map_reciprocal=geometry.map_reciprocal - 1)) > 0


@pytest.mark.wide
@every_size
def test_every_block_number_one_by_one(geometry):
    assert wrong_anywhere(geometry) == 0


@every_size
def test_map_counts_match_a_naive_reading(geometry):
    rng = np.random.default_rng(geometry.block_size)
    pages = rng.integers(256, size=(3, geometry.block_size), dtype=np.uint8)
    bits = np.unpackbits(pages[:, 24:], bitorder="little").reshape(-1, 2)
    for first_page in (0, 2**32 // geometry.map_blocks_per_page - 2):
        base = first_page * geometry.map_blocks_per_page
        for low, high in np.sort(rng.integers(min(len(bits), 2**32 - base), size=(20, 2))).tolist():
            counted = count_map_bits(pages, first_page, base + low, base + high, geometry)
            assert list(counted) == bits[low:high].sum(axis=0).tolist()
    assert list(count_map_bits(pages, 5, 0, 2**32, geometry)) == bits.sum(axis=0).tolist()


def test_importing_is_cheap():
    modules = "pagelab.geometry, pagelab.storage, pagelab.cli.commands.inspect"
    code = f"import sys, {modules}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
