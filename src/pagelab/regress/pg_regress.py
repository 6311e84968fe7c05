"""Run one of PostgreSQL's test suites against a running server."""

import os
import re
import select
import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from pagelab.base.files import make_public_directory
from pagelab.base.processes import clean_environment, last_lines, start_process
from pagelab.base.units import KB, format_seconds
from pagelab.errors import ServerFailed
from pagelab.progress import Step, report_progress
from pagelab.regress.suites import Suite
from pagelab.server import Server

DEFAULT_TIMEOUT_SECONDS = 600

_SOME_DIFFER = 1  # The driver's exit status; 2 means that it could not run the tests.
_TEST_ENDED = re.compile(r"(?m) \d+ ms$")
_READ_BYTES = 64 * KB


def run_suite(
    suite: Suite,
    server: Server,
    output: Path,
    *,
    library_directory: Path | None = None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Run a suite, leaving `output`/results/TEST.out and the database "regression". Diffs raise no error.

    The server must have been started with `suite.settings`. Functions that the tests create name regress.so
    by its full path, in `library_directory` if that is given. The time limit is for one group of tests.
    """
    make_public_directory(output)
    server.account.give(output)
    server.account.require_reach(suite.directory, "the tests in", "Set PAGELAB_CACHE to a path it can read.")
    address = conninfo_to_dict(server.conninfo())
    command = [
        str(suite.driver),
        *(f"--{name}={address[name]}" for name in ("host", "port", "user")),
        f"--bindir={server.bindir}",
        f"--inputdir={suite.directory}",
        f"--outputdir={output.absolute()}",
        f"--dlpath={library_directory or suite.library.parent}",
        *suite.options,
    ]
    printed = ""
    with start_process(
        command,
        cwd=suite.directory,  # Some tests name their data files relative to it.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=clean_environment(),
        umask=0o022,
        start_new_session=True,
        account=server.account,
    ) as driver:
        try:
            for text in _output_of(driver, suite, timeout_seconds):
                printed += text
                done = len(_TEST_ENDED.findall(printed))
                report_progress(Step(f"Testing {suite.name}", done, len(suite.tests)))
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
            raise
    if driver.returncode not in (0, _SOME_DIFFER):
        raise ServerFailed(f"{suite.driver.name} could not run {suite.name}", detail=last_lines(printed, 6))


def _output_of(driver: subprocess.Popen[bytes], suite: Suite, timeout_seconds: float) -> Iterator[str]:
    assert driver.stdout is not None
    while select.select([driver.stdout], [], [], timeout_seconds)[0]:
        if not (chunk := os.read(driver.stdout.fileno(), _READ_BYTES)):
            return
        yield chunk.decode(errors="replace")
    raise ServerFailed(f"no test of {suite.name} ended within {format_seconds(timeout_seconds)}")
