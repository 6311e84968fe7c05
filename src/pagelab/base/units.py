"""Parse sizes, times and percentages, and format them as PostgreSQL does (1 kB is 1024 bytes)."""

import re

from pagelab.errors import Refused
from pagelab.geometry import BLOCK_SIZES

KB, MB, GB, TB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: factor
    for prefix, factor in (("k", KB), ("m", MB), ("g", GB), ("t", TB))
    for suffix in ("", "b", "ib")
}
_SECONDS = {
    name: factor
    for names, factor in (
        (("ms",), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hour", "hours"), 3600),
    )
    for name in names
}


def _quantity(text: str, factors: "dict[str, int] | dict[str, float]", kind: str, examples: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([a-z%]*)\s*", text.lower())
    if not match or match[2] not in factors:
        raise Refused(f'"{text}" is not {kind}', hint=f"Write it like {examples}.")
    return float(match[1]) * factors[match[2]]


def parse_size(text: str | int, *, bare_unit: int = 1) -> int:
    """Return a size in bytes. A number without a unit is multiplied by `bare_unit`."""
    return round(_quantity(str(text), _BYTES | {"": bare_unit}, "a size", "4kB, 64MB or 1GB"))


def parse_block_size(text: str | int, allowed: tuple[int, ...] = BLOCK_SIZES) -> int:
    """Return a block size in bytes. A small number without a unit means kB, as in PostgreSQL's configure."""
    size = parse_size(text)
    if str(text).strip().isdigit() and size * KB <= allowed[-1]:
        size *= KB
    if size not in allowed:
        choices = ", ".join(short_size(choice) for choice in allowed)
        raise Refused(f'PostgreSQL has no block size of "{text}"', hint=f"Choose one of {choices}.")
    return size


def setting_number(text: str) -> int | None:
    """Parse an integer without a unit as the server does, for which 0x10, 020 and 15.7 are all 16."""
    text = text.strip().lower()
    if re.fullmatch(r"[-+]?(0x[0-9a-f]+|0[0-7]+)", text):
        return int(text, 16 if "x" in text else 8)
    return round(float(text)) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", text) else None


def parse_seconds(text: str | float) -> float:
    return _quantity(str(text), _SECONDS, "a time", "90s, 2min or 1h")


def parse_percent(text: str | float) -> float:
    return _quantity(str(text), {"": 1, "%": 1}, "a percentage", "2%")


def exact_size(size_bytes: int) -> str:
    """Format a size in the largest unit that divides it, as in a setting: 4kB, 1536MB."""
    for unit, factor in (("TB", TB), ("GB", GB), ("MB", MB), ("kB", KB)):
        if size_bytes and size_bytes % factor == 0:
            return f"{size_bytes // factor}{unit}"
    return f"{size_bytes}B"


def short_size(block_size: int) -> str:
    """Format a block size as in a SPEC: 4k."""
    return f"{block_size // KB}k"


def format_size(size_bytes: float) -> str:
    for unit, factor in (("TB", TB), ("GB", GB), ("MB", MB), ("kB", KB)):
        if abs(size_bytes) >= factor:
            return f"{format_number(size_bytes / factor)} {unit}"
    return f"{size_bytes:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, factor, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= least:
            return f"{format_number(seconds / factor)} {unit}"
    return f"{format_number(seconds * 1e6)} us"


def format_number(value: float) -> str:
    """Format a number with at least three significant digits, and never with an exponent."""
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    exponent = int(f"{value:e}".partition("e")[2])
    return f"{value:.{2 - exponent}f}"
