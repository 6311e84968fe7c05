"""Estimate the time and disk space that a measurement needs, before it starts."""

import os
from collections.abc import Sequence
from pathlib import Path

from pagelab.base.files import free_bytes
from pagelab.base.units import format_seconds, format_size
from pagelab.build import Spec, matching_builds
from pagelab.errors import Refused

_BUILD_CORE_SECONDS = 540
_CONFIGURE_SECONDS = 30


def time_notice(specs: Sequence[Spec], loading_seconds: float, budget_seconds: float | None) -> str:
    """Say how long the measurement will take. `budget_seconds` is None if --rounds was given."""
    missing = sum(not matching_builds(spec) for spec in specs)
    building = missing * (_CONFIGURE_SECONDS + _BUILD_CORE_SECONDS / len(os.sched_getaffinity(0)))
    parts = {
        f"for {missing} {'build' if missing == 1 else 'builds'} of PostgreSQL (needed only once)": building,
        "to prepare the data": loading_seconds,
        "of measuring": budget_seconds or 0,
    }
    listed = ", ".join(f"{_rounded_time(seconds)} {what}" for what, seconds in parts.items() if seconds)
    rounds = "" if budget_seconds else ", plus the rounds of measuring"
    return f"This takes about {_rounded_time(sum(parts.values()))}{rounds}: {listed}."


def require_space(place: Path, needed_bytes: int, hint: str) -> None:
    if needed_bytes > (free := free_bytes(place)):
        raise Refused(
            "there is too little disk space to measure",
            detail=f'The copies take about {format_size(needed_bytes)}, and "{place}" has '
            f"{format_size(free)} free.",
            hint=hint,
        )


def _rounded_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes > 1 else format_seconds(max(round(seconds), 1))
