"""A process that settles the move if the switch is killed, so that both servers are not left closed."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from pagelab.base.processes import start_process
from pagelab.errors import PagelabError
from pagelab.move.handover.settling import settle
from pagelab.move.sides import sides_of
from pagelab.move.state import opened

_PATIENCE_SECONDS, _RETRY_SECONDS = 60, 0.5


@contextmanager
def watched(new: Path) -> Iterator[None]:
    with start_process(
        [sys.executable, "-P", "-m", __name__, new],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        death_signal=signal.SIGCONT,  # It is meant to outlive this process.
    ) as process:
        try:
            assert process.stdout
            process.stdout.readline()  # Once it is ready, it no longer competes for the processor.
            yield
        finally:
            process.kill()


def _watch(new: Path) -> None:
    sys.stdout.write("ready\n")
    sys.stdout.flush()
    sys.stdin.read()  # The pipe ends when the switch does.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and new.exists():
        with suppress(PagelabError, psycopg.Error), opened(new) as move, sides_of(move) as sides:
            return settle(sides)
        time.sleep(_RETRY_SECONDS)
    return None


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
