"""One program's trial on one build."""

import shlex
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, last_lines, run_process
from pagelab.registry.builds import Build
from pagelab.server import Server, create_private_cluster

TIMEOUT_SECONDS = 3600


class Failed(Exception):
    """The program under test did not do its job. The message goes into the table."""


@dataclass
class Trial:
    build: Build
    directory: Path  # It belongs to the servers' user, and is deleted afterwards.
    tools: Path  # It is shared by all trials.
    log: Path
    version: str = ""

    def __post_init__(self):
        self.bindir = Path(self.build.bindir)
        self.environment = clean_environment() | {"PGHOST": str(self.directory), "PGUSER": "postgres"}
        self.environment["PATH"] = f"{self.bindir}:{self.environment['PATH']}"

    def run(self, *command, cwd=None, check=True, as_server=False):
        """Run a program, log its output and return it."""
        done = run_process(
            [str(word) for word in command],
            account=server_account() if as_server else None,
            cwd=cwd or self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        self.note(f"$ {shlex.join(map(str, command))}\n{done.stdout}")
        if check and done.returncode != 0:
            errors = [line for line in done.stdout.splitlines() if "ERROR" in line]
            raise Failed(
                errors[0].partition("ERROR")[2].strip(": ") if errors else last_lines(done.stdout, 1)
            )
        return done.stdout

    def note(self, text):
        with self.log.open("a") as file:
            file.write(text + "\n")

    @contextmanager
    def server(self, directory=None, **settings):
        """Run a new cluster, or the one in `directory`, and point the clients at it."""
        if directory is None:
            create_private_cluster(self.bindir, directory := self.directory / "data", ["--data-checksums"])
        server = Server(self.bindir, directory, {"fsync": "off"} | settings)
        try:
            with server:
                self.environment["PGHOST"] = str(server.socket_directory)
                yield server
        finally:
            self.note(last_lines(server.log(), 30))

    def new_directory(self, name):
        (self.directory / name).mkdir(mode=0o700)
        server_account().give(self.directory / name)
        return self.directory / name


def require(condition, failure):
    if not condition:
        raise Failed(failure)


def tally(passed, failed):
    """Return the text for a suite that passed, and raise Failed for one that did not."""
    total = len(passed) + len(failed)
    require(total, "no test ran")
    require(not failed, f"{len(passed)} of {total} pass; not {', '.join(failed)}")
    return f"{total} of {total} pass"
