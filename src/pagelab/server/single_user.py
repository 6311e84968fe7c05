"""A server in single-user mode: no other client, no background job, no archiving and no event trigger.

It enters any database as the first superuser, whatever that role's name or the database's settings. Its
search_path holds no schema that a user can create objects in, so no user's function can stand in for one of
PostgreSQL's own.

Statements and text results are in the database's encoding. They pass through Python as `os.fsdecode` makes
them, which keeps every byte.
"""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

from pagelab.base.accounts import server_account
from pagelab.base.debug_log import log_statement
from pagelab.base.processes import clean_environment, last_lines, start_process
from pagelab.base.units import GB, exact_size
from pagelab.errors import ServerFailed
from pagelab.pgdata.control import Control
from pagelab.server.private_server import setting_options

_PROMPT = b"backend> "
_END_OF_ROW = b"\t----\n"
_VALUE = re.compile(rb'(?m)^\t *\d+: \S+ = "(.*)"\t\(typeid')
# The server indents the further lines of a message, so a user's text cannot pass for the start of one.
_MESSAGE = re.compile(r"(?m)^(\w{5}) ([A-Z]+):  (.*(?:\n\t.*)*)")
SESSION_SETTINGS = {
    "allow_in_place_tablespaces": "on",
    "fsync": "off",
    "lc_messages": "C",
    "log_line_prefix": "%e ",
    "log_min_error_statement": "panic",
    "log_min_messages": "error",
    "search_path": "pg_catalog, pg_temp",
}


class StatementFailed(ServerFailed):
    """The server reported an error. If `is_fatal`, it has ended."""

    def __init__(self, sqlstate: str, detail: str, *, is_fatal: bool) -> None:
        super().__init__("the server failed", detail=detail)
        self.sqlstate, self.is_fatal = sqlstate, is_fatal


class Session(Protocol):
    """A single-user server, or a session that behaves like one."""

    def run(self, statement: str) -> list[list[str]]: ...


class SingleUser:
    """Runs for the length of a `with` block. Nothing is synced to disk."""

    def __init__(
        self,
        bindir: Path,
        directory: Path,
        database: str,
        settings: Mapping[str, object],
        *,
        wrapper: Sequence[str] = (),
    ) -> None:
        options = setting_options({**settings, **SESSION_SETTINGS})
        self._command: list[str | Path] = [*wrapper, bindir / "postgres", "--single"]
        self._command += ["-D", directory.absolute(), *options, "--", database]
        self._account = server_account(directory)

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)
        self._process = start_process(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd="/",
            env=clean_environment(),
            start_new_session=True,
            death_signal=signal.SIGQUIT,
            account=self._account,
        )
        try:
            self._read_answer()
        except BaseException:
            self._abandon()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._process.communicate()
                if self._process.returncode != 0:
                    self._raise_logged_error(has_ended=True)
        finally:
            self._abandon()

    def run(self, statement: str) -> list[list[str]]:
        """Run one line of SQL and return its rows. Select no nulls, and select text through `hex_of`."""
        assert self._process.stdin is not None
        assert "\n" not in statement
        log_statement(statement)
        with suppress(BrokenPipeError):  # What it logged before it ended is the better error.
            self._process.stdin.write(os.fsencode(statement) + b"\n")
            self._process.stdin.flush()
        rows = (_VALUE.findall(row) for row in self._read_answer().split(_END_OF_ROW))
        return [[os.fsdecode(value) for value in row] for row in rows if row]

    def _read_answer(self) -> bytes:
        assert self._process.stdout is not None
        answer, has_ended = bytearray(), False
        while not has_ended and not answer.endswith(_PROMPT):
            more = os.read(self._process.stdout.fileno(), 1 << 16)
            answer += more
            has_ended = not more
        self._raise_logged_error(has_ended=has_ended)
        return bytes(answer)

    def _raise_logged_error(self, *, has_ended: bool) -> None:
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        messages = _MESSAGE.findall(log)
        for position, (sqlstate, severity, text) in enumerate(messages):
            if severity in ("ERROR", "FATAL"):
                details = [more for _, label, more in messages[position : position + 2] if label == "DETAIL"]
                detail = error_sentences(*(part.replace("\n\t", "\n") for part in (text, *details)))
                raise StatementFailed(sqlstate, detail, is_fatal=has_ended)
        if has_ended:
            detail = last_lines(log, 6) or f"It ended with status {self._process.wait()} and no message."
            raise ServerFailed("the server failed", detail=detail)

    def _abandon(self) -> None:
        self._process.send_signal(signal.SIGQUIT)
        if self._process.stdin and not self._process.stdin.closed:
            self._process.communicate()
        self._process.wait()
        self._log.close()


def error_sentences(message: str, detail: str = "") -> str:
    """Join the server's message and its detail in one line."""
    return f"{message[:1].upper()}{message[1:]}. {detail}".strip().replace("\n", " ")


def wal_room(control: Control) -> dict[str, str]:
    """Return WAL size settings that suit the cluster. The defaults are too small for large segments."""
    sizes = {
        "min_wal_size": 2 * control.wal_segment_bytes,
        "max_wal_size": max(4 * control.wal_segment_bytes, GB),
    }
    return {name: exact_size(size) for name, size in sizes.items()}


def identifier(name: str) -> str:
    """Quote a name so that it takes one line."""
    if "\n" in name:
        return "U&" + identifier(name.replace("\\", "\\\\").replace("\n", "\\000A"))
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n") + "'"


def hex_of(expression: str) -> str:
    """Return SQL that selects a text in hexadecimal, so that it cannot be mistaken for the server's words."""
    return f"encode(textsend(({expression})::text), 'hex')"


def from_hex(value: str) -> str:
    return os.fsdecode(bytes.fromhex(value))
