"""The one way to start a process. The process is logged, runs as the right user, and ends with pagelab."""

import errno
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pagelab.base.accounts import Account
from pagelab.base.debug_log import log_command
from pagelab.errors import Refused, ServerFailed

Command = Sequence[str | bytes | Path]

_SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


def start_process(
    command: Command, *, starter: "Callable[..., subprocess.Popen[Any]]" = subprocess.Popen, **options: Any
) -> "subprocess.Popen[Any]":
    """Start a process. It takes the options of `subprocess.Popen`, and those of `_prepared`."""
    with _prepared(command, **options) as arguments:
        return starter(**arguments)


def run_process(command: Command, **options: Any) -> "subprocess.CompletedProcess[Any]":
    """Run a process to its end. It takes the options of `subprocess.run`, and those of `_prepared`."""
    with _prepared(command, **options) as arguments:
        return subprocess.run(**arguments)


@contextmanager
def _prepared(
    command: Command,
    *,
    account: Account | None = None,
    death_signal: signal.Signals = signal.SIGKILL,
    cores: Collection[int] = (),
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Yield the arguments for `subprocess` that run the command as `account` and on `cores`.

    The process gets `death_signal` when the thread that started it ends. A preexec_fn could deadlock in a
    program with threads, so setpriv asks the kernel for the signal, and the cores are inherited.
    """
    log_command(command, options.get("cwd"))
    environment = dict(os.environ if options.get("env") is None else options["env"])
    program = os.fsdecode(command[0])
    # setpriv would report a missing program only through its exit status.
    wanted = os.path.join(options.get("cwd") or "", program) if "/" in program else program
    if not shutil.which(wanted, path=environment.get("PATH", os.defpath)):
        number = errno.EACCES if "/" in program and os.path.exists(wanted) else errno.ENOENT
        raise OSError(number, os.strerror(number), program)
    prefix = [_system_program("setpriv"), f"--pdeathsig={death_signal.name}", "--"]
    # A shell that starts pagelab in the background makes it ignore these, but a server must obey them.
    if signal.SIG_IGN in map(signal.getsignal, (signal.SIGINT, signal.SIGQUIT)):
        prefix = [_system_program("env"), "--default-signal=INT,QUIT", *prefix]
    # A process that inherited the environment could fail to start while another thread hides libpq's part.
    options["env"] = environment
    if account:
        options |= account.subprocess_options() | {"env": account.environment(environment)}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    if options.get("text") or options.get("encoding"):
        options.setdefault("errors", "replace")
    own_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or own_cores)
    try:
        yield {"args": [*prefix, *command], **options}
    finally:
        os.sched_setaffinity(0, own_cores)


def memory_limiter(most_bytes: int) -> list[str]:
    """Return a prefix that bounds the private memory of a command, and that of each of its children."""
    inherited, _ = resource.getrlimit(resource.RLIMIT_DATA)
    limit = most_bytes if inherited == resource.RLIM_INFINITY else min(most_bytes, inherited)
    return [_system_program("prlimit"), f"--data={limit}", "--"]


def _system_program(name: str) -> str:
    if not (path := shutil.which(name, path=_SYSTEM_PATH) or shutil.which(name)):
        raise Refused(f"pagelab needs the program {name}", hint="Install util-linux and coreutils.")
    return path


def clean_environment() -> dict[str, str]:
    """Return the environment without the variables that redirect or translate PostgreSQL's programs."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "LC_", "LANG"))}
    return kept | {"LC_ALL": "C"}


def run_program(command: Command, account: Account, *, cwd: Path = Path("/"), stdin: str = "") -> str:
    """Run one of PostgreSQL's programs to its end, and return what it printed."""
    done = run_process(
        command,
        account=account,
        death_signal=signal.SIGTERM,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=clean_environment(),
    )
    if done.returncode != 0:
        program = Path(os.fsdecode(command[0])).name
        raise ServerFailed(f"{program} failed", detail=last_lines(done.stderr or done.stdout))
    return str(done.stdout)


def last_lines(text: str, count: int = 12) -> str:
    return "\n".join(text.strip().splitlines()[-count:])
