"""How the library, which never prints, tells its caller what it is doing."""

from collections.abc import Callable
from typing import NamedTuple

from pagelab.base.units import format_seconds


class Step(NamedTuple):
    """Where long work stands. `total` is None while it is unknown."""

    label: str
    done: float = 0
    total: float | None = None
    seconds_left: float | None = None

    @property
    def status(self) -> str:
        share = f"{min(self.done / self.total, 1):.0%}" if self.total else ""
        left = "" if self.seconds_left is None else f"{format_seconds(max(round(self.seconds_left), 1))} left"
        return ", ".join(part for part in (share, left) if part)


class Notice(NamedTuple):
    """Something the user should hear now, and not only when the work ends."""

    text: str


Progress = Callable[[Step | Notice], None]


def silent(event: Step | Notice) -> None:
    """The default listener."""
