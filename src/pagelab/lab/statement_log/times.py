"""Read a log's times. They name their zone only by an abbreviation, which several zones may share."""

import functools
import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pagelab.errors import Refused

_SECOND_ENDS_AT, _HOUR_ENDS_AT = len("2000-01-01 00:00:00"), len("2000-01-01 00")


def microseconds_of(time: str, zone: str) -> int:
    """Return the microseconds since the epoch. `zone` is the server's log_timezone, if that is known."""
    moment, _, abbreviation = time.rpartition(" ")
    if not moment:
        return round(float(time) * 1e6)
    fraction = float(moment[_SECOND_ENDS_AT:] or 0)
    return _seconds_of(moment[:_SECOND_ENDS_AT], abbreviation, zone) * 10**6 + round(fraction * 1e6)


@functools.lru_cache(maxsize=16)
def _seconds_of(moment: str, abbreviation: str, zone: str) -> int:
    seconds = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
    return int(seconds - _offset_seconds(moment[:_HOUR_ENDS_AT], abbreviation, zone))


@functools.lru_cache(maxsize=16)
def _offset_seconds(hour: str, abbreviation: str, zone: str) -> float:
    if abbreviation in ("UTC", "GMT"):
        return 0
    if re.fullmatch(r"[-+]\d\d(\d\d)?", abbreviation):
        return _offset_of(datetime.fromisoformat(f"{hour}:00{abbreviation}"))
    offsets = _offsets(hour, abbreviation, {zone}) or _offsets(hour, abbreviation, available_timezones())
    if len(offsets) != 1:
        raise Refused(
            f'the time zone "{abbreviation}" of the log is ambiguous or unknown',
            hint="Name the server's log_timezone after the file: --workload FILE:zone=America/Chicago",
        )
    return offsets.pop()


def _offsets(hour: str, abbreviation: str, names: set[str]) -> set[float]:
    zones: list[tzinfo] = []
    for name in names:
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            zones.append(ZoneInfo(name))
    local = datetime.fromisoformat(f"{hour}:30")
    moments = (local.replace(tzinfo=zone, fold=fold) for zone in zones for fold in (0, 1))
    return {_offset_of(moment) for moment in moments if moment.tzname() == abbreviation}


def _offset_of(moment: datetime) -> float:
    offset = moment.utcoffset()
    return offset.total_seconds() if offset else 0
