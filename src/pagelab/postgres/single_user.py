"""A server in single-user mode: no other client, no background job, no archiving and no event trigger.

It enters any database as the first superuser, whatever that role's name or the database's settings.
"""

import os
import re
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pagelab.account import server_account
from pagelab.control import Control
from pagelab.errors import ServerFailed
from pagelab.postgres.processes import Command, clean_environment, dies_with_us, last_lines
from pagelab.postgres.server import setting_options
from pagelab.units import GB, exact_size

_PROMPT = b"backend> "
_OWN_SETTINGS = {
    "allow_in_place_tablespaces": "on",
    "exit_on_error": "on",
    "fsync": "off",
    "lc_messages": "C",
    "log_checkpoints": "off",
    "log_line_prefix": "",
    "log_min_error_statement": "panic",
}


class SingleUser:
    """Runs for the length of a `with` block. Nothing is synced to disk, and an error ends the server."""

    def __init__(self, bindir: Path, directory: Path, database: str, settings: Mapping[str, object]) -> None:
        options = setting_options({**settings, **_OWN_SETTINGS})
        self._command: Command = [
            bindir / "postgres",
            "--single",
            "-D",
            directory.absolute(),
            *options,
            "--",
            database,
        ]
        self._account = server_account(directory)

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=self._account.environment(clean_environment()),
            start_new_session=True,
            preexec_fn=dies_with_us(signal.SIGQUIT),
            **self._account.subprocess_options(),
        )
        try:
            self._read_to_prompt()
        except BaseException:
            self._abandon()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                said, _ = self._process.communicate()
                if self._process.returncode != 0:
                    raise _failure(said)
        finally:
            self._abandon()

    def run(self, statement: bytes) -> list[str]:
        """One line of SQL, in the database's encoding. Returns the values of its rows."""
        assert self._process.stdin is not None
        assert b"\n" not in statement
        with suppress(BrokenPipeError):  # What it said before it ended is the better error.
            self._process.stdin.write(statement + b"\n")
            self._process.stdin.flush()
        values = re.findall(rb'(?m)^\t *\d+: \S+ = "(.*)"\t\(typeid', self._read_to_prompt())
        return [value.decode(errors="replace") for value in values]

    def _read_to_prompt(self) -> bytes:
        assert self._process.stdout is not None
        said = bytearray()
        while not said.endswith(_PROMPT):
            if not (more := os.read(self._process.stdout.fileno(), 1 << 16)):
                raise _failure(said)
            said += more
        return bytes(said)

    def _abandon(self) -> None:
        self._process.send_signal(signal.SIGQUIT)
        if self._process.stdin and not self._process.stdin.closed:
            self._process.communicate()
        self._process.wait()


def wal_room(control: Control) -> dict[str, str]:
    """The defaults are too small for large WAL segments."""
    sizes = {
        "min_wal_size": 2 * control.wal_segment_bytes,
        "max_wal_size": max(4 * control.wal_segment_bytes, GB),
    }
    return {name: exact_size(size) for name, size in sizes.items()}


def identifier(name: bytes) -> bytes:
    """Quoted, and on one line."""
    if b"\n" in name:
        return b"U&" + identifier(name.replace(b"\\", b"\\\\").replace(b"\n", b"\\000A"))
    return b'"' + name.replace(b'"', b'""') + b'"'


def literal(text: bytes) -> bytes:
    return b"E'" + text.replace(b"\\", b"\\\\").replace(b"'", b"''").replace(b"\n", b"\\n") + b"'"


def _failure(said: bytes | bytearray) -> ServerFailed:
    lines = re.sub(r"(?m)^((FATAL|ERROR): +|\t.*\n)", "", said.decode(errors="replace"))
    return ServerFailed("the server failed", detail=last_lines(lines, 6) or "It ended without a word.")
