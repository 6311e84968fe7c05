"""Output that all commands share: results go to stdout, and progress and notices to stderr."""

import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated

from cyclopts import Parameter

from pagelab.progress import Notice, Progress, Step, reporting_to
from pagelab.report import Table, printable, to_json, to_text

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]

_LOG_LINE_SECONDS = 20
_MOST_STYLED_ROWS = 300  # Styling takes a millisecond a row.


def show_table(table: Table) -> None:
    if sys.stdout.isatty() and len(table.rows) <= _MOST_STYLED_ROWS:
        from rich.console import Console

        from pagelab.report import to_terminal

        Console().print(to_terminal(table))
    else:
        sys.stdout.write(to_text(table))


def show_tables(tables: Iterable[Table]) -> None:
    for position, table in enumerate(tables):
        if position:
            show_text("")
        show_table(table)


def show_json(value: object) -> None:
    sys.stdout.write(to_json(value))


def show_text(text: str) -> None:
    sys.stdout.write(printable(text, "\n") + "\n")


def show_notice(text: str) -> None:
    sys.stderr.write(printable(text, "\n") + "\n")


def own_command() -> list[str]:
    """Return the command with which the user's shell can run this pagelab."""
    found, script = shutil.which("pagelab"), os.path.join(os.path.dirname(sys.executable), "pagelab")
    if not os.path.exists(script):
        return [sys.executable, "-m", "pagelab"]
    return ["pagelab" if found and os.path.samefile(found, script) else script]


@contextmanager
def progress_display() -> Iterator[None]:
    """Show the library's progress during the block: a bar on a terminal, an occasional line elsewhere."""
    with ExitStack() as stack:
        listener: Progress = _LineProgress()
        if sys.stderr.isatty():
            from pagelab.cli.progress_bar import ProgressBar  # Drawing libraries are slow to import.

            listener = stack.enter_context(closing(ProgressBar()))
        with reporting_to(listener):
            yield


class _LineProgress:
    def __init__(self) -> None:
        self._written_at = time.monotonic()

    def __call__(self, event: Step | Notice) -> None:
        if isinstance(event, Notice):
            show_notice(event.text)
        elif time.monotonic() - self._written_at > _LOG_LINE_SECONDS:
            show_notice(": ".join(part for part in (event.label, event.status) if part))
            self._written_at = time.monotonic()
