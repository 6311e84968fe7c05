"""Checks the options that both forecasts share, and holds their common arithmetic."""

from collections.abc import Callable

from pagelab.base.units import KB, exact_size, parse_block_size
from pagelab.errors import Refused
from pagelab.geometry import BLOCK_SIZES
from pagelab.pgdata.majors import READABLE_MAJORS, READABLE_RANGE

MAX_SETTING_KB = (1 << 31) - 1
MAX_ALIGN = 8


def check_major(major: int) -> None:
    if major not in READABLE_MAJORS:
        raise Refused(f"there is no forecast for PostgreSQL {major}", hint=f"Choose {READABLE_RANGE}.")


def check_block_size(block_size: int) -> None:
    if block_size not in BLOCK_SIZES:
        parse_block_size(f"{block_size}B")  # This raises the standard error for a bad block size.


def check_setting(name: str, value_kb: int, least_kb: int, major: int) -> None:
    if not least_kb <= value_kb <= MAX_SETTING_KB:
        raise Refused(
            f"PostgreSQL {major} does not accept {name} = {setting_text(value_kb)}",
            hint=f"Choose a value from {setting_text(least_kb)} to {setting_text(MAX_SETTING_KB)}.",
        )


def setting_text(value_kb: int) -> str:
    """Write a memory setting in a form that SET accepts."""
    return exact_size(value_kb * KB)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def align(size: int, boundary: int = MAX_ALIGN) -> int:
    return ceil_div(size, boundary) * boundary


def least(low: int, high: int, holds: Callable[[int], bool]) -> int | None:
    """Return the first number of low..high for which `holds` is true. It must stay true from there on."""
    if low > high or not holds(high):
        return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low
