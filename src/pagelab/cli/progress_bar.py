"""The progress bar. No thread draws it, since that would disturb a measurement."""

import time

import rich.progress
from rich.console import Console
from rich.text import Text

from pagelab.progress import Notice, Step
from pagelab.report import printable

_REDRAW_SECONDS = 0.1


class ProgressBar:
    def __init__(self) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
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
            self._bar.add_task(label, total=event.total, completed=int(event.done), status=event.status)
            self._label, self._drawn_at = event.label, time.monotonic()

    def close(self) -> None:
        self._bar.stop()
