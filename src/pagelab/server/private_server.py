"""A private server: a child process that ends with pagelab, on a socket that only its user can reach."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, last_lines, run_program, start_process
from pagelab.base.scratch import scratch_directory
from pagelab.base.units import format_seconds
from pagelab.errors import ServerFailed
from pagelab.pgdata.pid_file import read_pid_file

if TYPE_CHECKING:
    import psycopg  # It takes a quarter of a second to load, so only the first connection does.

Connection: TypeAlias = "psycopg.Connection[tuple[Any, ...]]"

SUPERUSER = "postgres"
_PORT = 5432  # Only names the socket file; nothing listens on TCP.
_POLL_SECONDS = 0.002
_TIMEOUT_SECONDS = 600
_LONGEST_SOCKET_PARENT = 50  # The whole path must fit in 107 bytes.
_PRIVATE_RULES = Path("s", "hba.conf")  # The path is relative to the server's scratch directory.
_PRIVATE = {"listen_addresses": "", "port": _PORT, "logging_collector": "off", "log_destination": "stderr"}


def create_private_cluster(
    bindir: Path, directory: Path, options: Sequence[str] = (), superuser: str = SUPERUSER
) -> None:
    """Make a throwaway cluster for `Server`. It is not synced to disk."""
    account = server_account()
    directory.mkdir(mode=0o700)
    account.give(directory)
    defaults = ["--no-sync", "--auth=reject", "--encoding=UTF8", "--locale=C", f"--username={superuser}"]
    run_program([bindir / "initdb", "-D", directory.absolute(), *defaults, *options], account)


def setting_options(settings: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def is_private_start(settings: Mapping[str, str]) -> bool:
    """Tell whether these settings from postmaster.opts are those of pagelab's own throwaway server."""
    rules = Path(settings.get("hba_file", ""))
    return rules.match(str(_PRIVATE_RULES)) and settings.get("unix_socket_directories") == f'"{rules.parent}"'


class Server:
    """A server that runs during a `with` block, or from `start` to `stop`."""

    def __init__(
        self,
        bindir: Path,
        directory: Path,
        settings: Mapping[str, object] | None = None,
        *,
        cores: Collection[int] = (),
        superuser: str = SUPERUSER,
    ) -> None:
        self.bindir = bindir
        self.directory = directory.absolute()
        self.settings = dict(settings or {})
        self.cores = cores
        self.superuser = superuser
        self.wrapper: Sequence[str] = ()  # A command that becomes the server, such as valgrind.
        # If it is set, the server can read these directories, and reach nothing else outside its own.
        self.confined_with: Sequence[Path] | None = None
        self.account = server_account(directory)
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = ExitStack()
        self._final_log = ""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(immediate=kind is not None)

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def start(self, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        """Return when the server takes connections, after recovery if it needs one."""
        try:
            if self._process is None:
                self.launch()
            self._wait_until_ready(timeout_seconds)
        except BaseException:
            self.stop(immediate=True)
            raise

    def stop(self, *, immediate: bool = False, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        """Shut down cleanly; or, with `immediate`, as a crash would."""
        with self._resources:
            if self._process is None:
                return
            try:
                self.begin_stop(immediate=immediate)
                self._wait_until_gone(timeout_seconds)
            finally:
                self.begin_stop(immediate=True)  # The wait may have been interrupted.
                self._process.wait()
                self._final_log = self.log()
                self._process = None

    def begin_stop(self, *, immediate: bool = False) -> None:
        """Signal the server without waiting, so that several can stop at once. Call `stop` afterwards."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if immediate else signal.SIGINT)

    def connect(self, database: str = "postgres", options: str = "", **parameters: str) -> Connection:
        """Connect in autocommit mode, taking nothing from the caller's PG* variables."""
        from psycopg.conninfo import make_conninfo

        from pagelab.server.connections import connect

        return connect(make_conninfo(self.conninfo(database), **parameters), options)

    def conninfo(self, database: str = "postgres") -> str:
        from psycopg.conninfo import make_conninfo

        return make_conninfo(
            host=str(self.socket_directory),
            hostaddr="",
            port=_PORT,
            user=self.superuser,
            dbname=database,
            options="",
            client_encoding="UTF8",
            sslmode="disable",
            gssencmode="disable",
            target_session_attrs="any",
        )

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self._process else self._final_log

    def launch(self) -> None:
        """Start the server without waiting, so that several can start at once. Call `start` afterwards."""
        self.account.require_reach(self.bindir, "the programs in", "Move them to where it can.")
        temporary = tempfile.gettempdir()
        is_closed = self.account.is_borrowed and self.account.obstacle(temporary)
        usable = len(os.fsencode(temporary)) < _LONGEST_SOCKET_PARENT and not is_closed
        scratch = self._resources.enter_context(scratch_directory(Path(temporary if usable else "/tmp")))
        self.socket_directory = scratch / _PRIVATE_RULES.parent
        self.socket_directory.mkdir(mode=0o700)
        self.log_path = self.socket_directory / "log"
        rules = scratch / _PRIVATE_RULES
        rules.write_text("local all all trust\nlocal replication all trust\n")
        self.account.give(rules)
        self.account.give(self.socket_directory)
        private = _PRIVATE | {"unix_socket_directories": f'"{self.socket_directory}"', "hba_file": rules}
        if self.confined_with is not None:  # The usual kind lies in /dev/shm, beside other programs' files.
            private["dynamic_shared_memory_type"] = "sysv"
        own_address = {"PGHOST": str(self.socket_directory), "PGPORT": str(_PORT)}
        program = [*self.wrapper, str(self.bindir / "postgres")]
        with self.log_path.open("ab") as log:
            self._process = start_process(
                [*program, "-D", self.directory, *setting_options(self.settings | private)],
                starter=self._starter(),
                stdout=log,
                stderr=log,
                cwd="/",
                # A loopback dblink or foreign server must come here, and not to the machine's own server.
                env=clean_environment() | own_address,
                start_new_session=True,
                death_signal=signal.SIGQUIT,
                cores=self.cores,
                account=self.account,
            )

    def _starter(self) -> "Callable[..., subprocess.Popen[Any]]":
        if self.confined_with is None:
            return subprocess.Popen
        from pagelab.server.confinement import Confinement

        readable, writable = (
            [self.bindir.parent, *self.confined_with],
            [self.directory, self.socket_directory],
        )
        return self._resources.enter_context(closing(Confinement(readable, writable))).start

    def _wait_until_ready(self, timeout_seconds: float) -> None:
        assert self._process is not None
        deadline = time.monotonic() + timeout_seconds
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise ServerFailed("the server did not start", detail=last_lines(self.log()))
            time.sleep(_POLL_SECONDS)

    def _wait_until_gone(self, timeout_seconds: float) -> None:
        """Wait with a time limit, since a server that is restarting after a crash can ignore the signal."""
        assert self._process is not None
        deadline = time.monotonic() + timeout_seconds
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                message = f"the server did not shut down within {format_seconds(timeout_seconds)}"
                raise ServerFailed(message, detail=last_lines(self.log()))
            time.sleep(_POLL_SECONDS)

    def _is_ready(self) -> bool:
        recorded = read_pid_file(self.directory)
        return recorded.pid == str(self.pid) and recorded.status.strip() == "ready"
