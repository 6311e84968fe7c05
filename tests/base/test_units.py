import pytest

from pagelab.base.units import format_number, parse_block_size, parse_percent, parse_seconds, parse_size
from pagelab.errors import Refused


@pytest.mark.parametrize("text", ["4k", "4kB", "4 KiB", "4096", "4", " 4K ", 4096])
def test_block_sizes_as_people_type_them(text):
    assert parse_block_size(text) == 4096


@pytest.mark.parametrize("text", ["", "3k", "64k", "64", "0", "-4", "4 kilos", "4b", "1e3", "9" * 400])
def test_impossible_block_sizes(text):
    with pytest.raises(Refused):
        parse_block_size(text)


def test_other_quantities():
    assert [parse_size(text) for text in ("64MB", "1.5 gb", "10")] == [64 << 20, 3 << 29, 10]
    assert [parse_seconds(text) for text in ("90s", "2min", "1h", "250ms", "5")] == [90, 120, 3600, 0.25, 5]
    assert [parse_percent(text) for text in ("2%", "0.5")] == [2, 0.5]
    assert [format_number(value) for value in (0.01234, 9.876, 12345.6, 3)] == [
        "0.0123",
        "9.88",
        "12,346",
        "3",
    ]
