"""What every command shows the same way: results on stdout, progress and notices on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import rich.progress
from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from pagelab.progress import Notice, Progress, Step
from pagelab.report.table import Table, printable, to_json, to_terminal, to_text
from pagelab.units import format_seconds

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]

_REDRAW_SECONDS = 0.1
_LOG_LINE_SECONDS = 20


def show_table(table: Table) -> None:
    if sys.stdout.isatty():
        Console().print(to_terminal(table))
    else:
        sys.stdout.write(to_text(table))


def show_json(value: object) -> None:
    sys.stdout.write(to_json(value))


def show_text(text: str) -> None:
    sys.stdout.write(printable(text, "\n") + "\n")


def show_notice(text: str) -> None:
    sys.stderr.write(printable(text, "\n") + "\n")


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal, an occasional line elsewhere. No thread draws it: that would disturb a measurement."""
    if not sys.stderr.isatty():
        yield _LineProgress()
        return
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=24),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    try:
        yield _BarProgress(bar)
    finally:
        bar.stop()


def _status(step: Step) -> str:
    share = f"{min(step.done / step.total, 1):.0%}" if step.total else ""
    left = "" if step.seconds_left is None else f"{format_seconds(max(round(step.seconds_left), 1))} left"
    return ", ".join(part for part in (share, left) if part)


class _BarProgress:
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar = bar
        self._label = ""
        self._drawn_at = 0.0

    def __call__(self, event: Step | Notice) -> None:
        if isinstance(event, Notice):
            self._bar.console.print(Text(printable(event.text, "\n")), soft_wrap=True)
        elif event.label != self._label or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._bar.start()
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            label = printable(event.label)
            self._bar.add_task(label, total=event.total, completed=int(event.done), status=_status(event))
            self._label, self._drawn_at = event.label, time.monotonic()


class _LineProgress:
    def __init__(self) -> None:
        self._written_at = time.monotonic()

    def __call__(self, event: Step | Notice) -> None:
        if isinstance(event, Notice):
            show_notice(event.text)
        elif time.monotonic() - self._written_at > _LOG_LINE_SECONDS:
            show_notice(": ".join(part for part in (event.label, _status(event)) if part))
            self._written_at = time.monotonic()
