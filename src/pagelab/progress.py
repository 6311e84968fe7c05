"""How the library, which never prints, tells its caller what it is doing.

A public function hands its `progress` argument to `reporting_to`. Any code that it calls in the same thread
then reaches that callback through `report_progress`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pagelab.base.units import format_seconds


class Step(NamedTuple):
    """The progress of long work. `total` is None while it is unknown."""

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
    """A message that the user should see now, and not only when the work ends."""

    text: str


Progress = Callable[[Step | Notice], None]


def silent(event: Step | Notice) -> None:
    """Ignore an event."""


_listener: ContextVar[Progress] = ContextVar("progress", default=silent)
current_listener = _listener.get


def report_progress(event: Step | Notice) -> None:
    current_listener()(event)


@contextmanager
def reporting_to(progress: Progress | None) -> Iterator[None]:
    """Send this thread's events to `progress` during the block. With None, they go where they went before."""
    token = _listener.set(current_listener() if progress is None else progress)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def steps_prefixed(prefix: str) -> Iterator[None]:
    """Put `prefix` before the label of each step that is reported during the block."""
    outer = current_listener()
    with reporting_to(
        lambda event: outer(event._replace(label=prefix + event.label) if isinstance(event, Step) else event)
    ):
        yield
