"""The value of --memory: each server's cache, as a size or as a share of the data."""

from pagelab.base.units import MB, parse_percent, parse_size
from pagelab.errors import Refused

_LEAST_BYTES = MB


def cache_bytes(memory: str, data_bytes: int) -> int:
    """Return the size that a text such as 256MB or 10% stands for, in whole megabytes."""
    if memory.strip().endswith("%"):
        return max(round(data_bytes * parse_percent(memory) / 100 / MB) * MB, _LEAST_BYTES)
    if (size := parse_size(memory)) < _LEAST_BYTES:
        raise Refused(f'--memory "{memory}" is less than 1MB', hint="Write it like 256MB or 10%.")
    return size // MB * MB
