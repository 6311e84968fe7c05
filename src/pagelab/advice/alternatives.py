"""Settings that shrink the WAL as smaller pages do, and need no conversion."""

from collections.abc import Mapping
from typing import NamedTuple

from pagelab.base.units import MB, exact_size, parse_seconds, parse_size
from pagelab.lab import SPACING_FACTOR

_OFF = ("off", "false", "no", "0")
_MOST_CHECKPOINT_SECONDS = 86_400


class Alternative(NamedTuple):
    label: str
    variant: str
    advice: str
    in_production: dict[str, str]


def alternatives_for(settings: Mapping[str, str], *, is_steady: bool) -> list[Alternative]:
    """Return those for a load that writes, on a cluster with these settings."""
    if settings.get("full_page_writes", "on").lower() in _OFF:
        return []
    found = []
    if settings.get("wal_compression", "off").lower() in _OFF:
        label, compressed = "wal_compression", {"wal_compression": "lz4"}
        found.append(
            Alternative(
                label, f"set.wal_compression=lz4,name={label}", "set wal_compression = lz4", compressed
            )
        )
    if is_steady:
        label, advice = "rarer checkpoints", "space the checkpoints twice as far"
        found.append(
            Alternative(label, f"set.{SPACING_FACTOR}=2,name={label}", advice, rarer_checkpoints(settings, 2))
        )
    return found


def rarer_checkpoints(settings: Mapping[str, str], factor: int) -> dict[str, str]:
    timeout = settings.get("checkpoint_timeout", "5min")
    seconds = _MOST_CHECKPOINT_SECONDS if timeout.strip().endswith("d") else parse_seconds(timeout) * factor
    return {
        "checkpoint_timeout": f"{min(round(seconds), _MOST_CHECKPOINT_SECONDS)}s",
        "max_wal_size": exact_size(parse_size(settings.get("max_wal_size", "1GB"), bare_unit=MB) * factor),
    }
