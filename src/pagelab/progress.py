"""How the library, which never prints, tells its caller what it is doing."""

from collections.abc import Callable
from typing import NamedTuple


class Step(NamedTuple):
    """Where long work stands. `total` is None while it is unknown."""

    label: str
    done: float = 0
    total: float | None = None
    seconds_left: float | None = None


class Notice(NamedTuple):
    """Something the user should hear now, and not only when the work ends."""

    text: str


Progress = Callable[[Step | Notice], None]


def silent(event: Step | Notice) -> None:
    """The default listener."""
