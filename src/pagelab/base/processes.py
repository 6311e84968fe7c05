"""Child processes that never outlive pagelab, and PostgreSQL's programs run as the right user."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pagelab.base.accounts import Account
from pagelab.errors import ServerFailed

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl

Command = Sequence[str | Path]


def dies_with_us(last_signal: int = signal.SIGKILL, cores: Collection[int] = ()) -> Callable[[], None]:
    """A `preexec_fn`: the kernel sends the child `last_signal` when the thread that started it ends."""
    parent = os.getpid()

    def prepare() -> None:
        # A shell that starts us in the background makes us ignore these, and children would inherit that.
        for inherited in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(inherited, signal.SIG_DFL)
        _prctl(_PR_SET_PDEATHSIG, last_signal)
        if os.getppid() != parent:
            os._exit(1)
        if cores:
            os.sched_setaffinity(0, cores)

    return prepare


def clean_environment() -> dict[str, str]:
    """Ours, less what would point PostgreSQL's programs elsewhere or translate their messages."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "LC_", "LANG"))}
    return kept | {"LC_ALL": "C"}


def run_program(command: Command, account: Account, *, cwd: Path = Path("/"), stdin: str = "") -> str:
    """Run one of PostgreSQL's programs to its end, and return what it printed."""
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=cwd,
        env=account.environment(clean_environment()),
        preexec_fn=dies_with_us(signal.SIGTERM),
        **account.subprocess_options(),
    )
    if done.returncode != 0:
        raise ServerFailed(f"{Path(command[0]).name} failed", detail=last_lines(done.stderr or done.stdout))
    return str(done.stdout)


def last_lines(text: str, count: int = 12) -> str:
    return "\n".join(text.strip().splitlines()[-count:])
