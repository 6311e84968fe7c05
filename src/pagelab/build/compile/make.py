"""Run the build tools with a log, and stop all of their processes when pagelab stops."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab.base.files import make_public_directory
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import start_process
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.errors import BuildFailed
from pagelab.progress import Step, report_progress

# Builds are relocatable, so one prefix serves all, and ccache sees the same headers in each.
PREFIX = "/usr/local/pgsql"
# Installed programs and libraries find libpq relative to themselves, so an install can be copied anywhere.
RELATIVE_RPATH = "rpathdir=$$ORIGIN/../lib"

_ERROR_LINE = re.compile(r"\berror:|\bError:|\bERROR:|undefined reference|\*\*\* |\bld: ")
_LINES_AFTER_ERROR = 10
_LONGEST_LINE = 240


def make_command(*arguments: str) -> list[str]:
    return ["make", f"-j{len(os.sched_getaffinity(0))}", *arguments]


def outdate(product: Path) -> None:
    """Have a file made again. PostgreSQL's makefiles would not miss it if it were deleted."""
    with suppress(FileNotFoundError):
        os.utime(product, (1, 1))


def suits_make(path: Path) -> bool:
    """Tell whether a path is free of the spaces, quotes and other characters that break makefiles."""
    return re.fullmatch(r"[\w/.+-]+", str(path.resolve()), re.ASCII) is not None


@contextmanager
def work_directory() -> Iterator[Path]:
    choices = (work_place(), Path(tempfile.gettempdir()), Path("/tmp"))
    with scratch_directory(next(filter(suits_make, choices))) as scratch:
        yield scratch.resolve()


class ToolKilled(BuildFailed):
    """A build tool was ended by a signal, so it may have left a file half written."""


class BuildLog:
    def __init__(self, name: str, subject: str, environment: dict[str, str]) -> None:
        self.path = Path(cache_directory(), "logs", f"{name}.log")
        hold(self.path)
        make_public_directory(self.path.parent)
        self.path.write_text("")
        self.environment = environment
        self._subject = subject

    def run(
        self,
        command: list[str],
        directory: Path,
        on_line: Callable[[str], None] = lambda _: None,
        name: str = "",
    ) -> None:
        lines = []
        with (
            self.path.open("a", buffering=1, errors="replace") as log,
            self._start(command, directory) as process,
        ):
            assert process.stdout is not None
            try:
                log.write(f"$ {shlex.join(command)}\n")
                for line in process.stdout:
                    log.write(line)
                    lines.append(line.rstrip())
                    on_line(line)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode != 0:
            failure = ToolKilled if process.returncode < 0 else BuildFailed
            raise failure(
                f"{self._subject} did not build: {name or Path(command[0]).name} failed",
                detail="\n" + _first_error(lines),
                hint=f'The whole log is "{self.path}". Nothing was installed.',
            )

    def _start(self, command: list[str], directory: Path) -> subprocess.Popen[str]:
        # If pagelab is killed, make gets SIGTERM, and its children die on writing to the closed pipe.
        return start_process(
            command,
            cwd=directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            umask=0o022,
            start_new_session=True,
            death_signal=signal.SIGTERM,
        )


def _first_error(lines: list[str]) -> str:
    """Return the lines around the first error, which parallel make buries under later output."""
    messages = [line for line in lines if len(line) < _LONGEST_LINE or _ERROR_LINE.search(line)]
    messages = [line for line in messages if not re.match(r"make(\[\d+\]: (Enter|Leav|Nothing)| -C)", line)]
    last_screen = max(len(messages) - _LINES_AFTER_ERROR, 0)
    first = next((number for number, line in enumerate(messages) if _ERROR_LINE.search(line)), last_screen)
    return "\n".join(messages[max(first - 1, 0) : first + _LINES_AFTER_ERROR])


class LineCounter:
    """Report progress by counting the lines of output that start with a prefix."""

    def __init__(self, label: str, prefix: str, expected: float) -> None:
        self._label, self._prefix, self._expected = label, prefix, expected
        self._seen = 0
        self._started = time.monotonic()

    def count(self, line: str) -> None:
        if line.startswith(self._prefix):
            self._seen += 1
            total = max(self._expected, self._seen + 1)
            pace = (time.monotonic() - self._started) / self._seen
            seconds_left = pace * (total - self._seen) if self._seen > total / 20 else None
            report_progress(Step(self._label, self._seen, total, seconds_left))
