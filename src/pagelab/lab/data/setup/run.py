"""Run a setup file through the variant's own psql or pg_restore, and return the errors that it met."""

import os
import re
import subprocess
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pagelab.base.processes import Command, clean_environment, last_lines, start_process
from pagelab.lab.data.setup.errors import SetupError, parse_errors
from pagelab.lab.data.setup.file import SetupFile
from pagelab.server import Server
from pagelab.text.sql_scanner import END_OF_DATA, script_parts

SEED = "SELECT pg_catalog.setseed(0)"

_RELATIVE_INCLUDE = re.compile(rb"^\s*\\(?:ir|include_relative)[ \t]+(?!'?[/~]|\s)")
_CONNECT = re.compile(rb"\s*\\c(onnect)?(\s|$)")
_ONLY_ADDS_DATA = re.compile(rb"(?s)(INSERT INTO |SELECT pg_catalog\.lowrite\().*\);\s*")


def run_setup_file(
    setup: SetupFile, server: Server, database: str, skipped: Mapping[int, Collection[str]]
) -> list[SetupError]:
    """Load the file, stopping at its first error. The list is empty if the load succeeded.

    `skipped` holds the statements to leave out, by their line.
    """
    if setup.is_archive:
        succeeded, errors = _pg_restore(setup, server, database, "--exit-on-error")
    else:
        succeeded, errors = _psql(server, database, _lines(setup, skipped), "ON_ERROR_STOP=on")
    # A script may turn ON_ERROR_STOP off for a while, so earlier errors were meant to be passed over.
    return [] if succeeded else _from_last_statement(errors)


def rehearse_dump(setup: SetupFile, server: Server, database: str) -> list[SetupError]:
    """Run a dump without its rows and without stopping at errors, to find its prerequisites quickly."""
    if setup.is_archive:
        return _pg_restore(setup, server, database, "--schema-only")[1]
    line_numbers = array("Q", [0])

    def without_rows() -> Iterator[bytes]:
        number = 0
        for kind, lines in script_parts(setup.readable):
            if kind != "data" and not _ONLY_ADDS_DATA.fullmatch(b"".join(lines)):
                line_numbers.extend(range(number + 1, number + len(lines) + 1))
                yield from [*lines[:-1], _adapt_command(lines[-1], setup)] if kind == "command" else lines
            elif kind == "data" and lines and lines[-1] in END_OF_DATA:
                line_numbers.append(number + len(lines))
                yield lines[-1]
            number += len(lines)

    _, errors = _psql(server, database, without_rows(), "ON_ERROR_STOP=off")
    return [each if each.included_file else replace(each, line=line_numbers[each.line]) for each in errors]


def _lines(setup: SetupFile, skipped: Mapping[int, Collection[str]]) -> Iterator[bytes]:
    """Yield the script for psql, in which every line keeps its number."""
    number = 0
    for kind, lines in script_parts(setup.readable):
        if kind == "data":
            yield b"".join(lines)
        else:
            for offset, line in enumerate(lines, 1):
                for statement in skipped.get(number + offset, ()):
                    line = _without(statement, line)
                yield _adapt_command(line, setup) if kind == "command" and offset == len(lines) else line
        number += len(lines)


def _without(statement: str, line: bytes) -> bytes:
    """Remove a statement from a line. An empty one stands for a psql command, which fills its line."""
    return line.replace(statement.encode(errors="surrogateescape"), b"", 1) if statement else b"\n"


def _adapt_command(line: bytes, setup: SetupFile) -> bytes:
    if include := _RELATIVE_INCLUDE.match(line):
        # psql reads from a pipe, so it must be told where the file lies. It joins the two parts of the name.
        directory = os.fsencode(setup.given.parent).replace(b"\\", b"\\\\").replace(b"'", b"''")
        return b"%b'%b'/%b" % (include[0], directory, line[include.end() :])
    if not setup.is_dump and _CONNECT.match(line) and b"\\\\" not in line:
        return b"%b \\\\ %b;\n" % (line.rstrip(), SEED.encode())  # A new session starts with a random seed.
    return line


def _from_last_statement(errors: list[SetupError]) -> list[SetupError]:
    last = errors[-1]
    return [error for error in errors if (error.included_file, error.line) == (last.included_file, last.line)]


def _pg_restore(
    setup: SetupFile, server: Server, database: str, option: str
) -> tuple[bool, list[SetupError]]:
    options = [option, "--no-tablespaces", "--no-subscriptions", "-d", server.conninfo(database)]
    return _run([server.bindir / "pg_restore", *options, setup.readable])


def _psql(
    server: Server, database: str, script: Iterable[bytes], variable: str
) -> tuple[bool, list[SetupError]]:
    options = ["-Xq", "--echo-errors", "-v", variable, "-d", server.conninfo(database), "-c", SEED]
    return _run([server.bindir / "psql", *options], script)


def _run(command: Command, script: Iterable[bytes] | None = None) -> tuple[bool, list[SetupError]]:
    """Run as the caller and not as the server's user, because the files that it reads are the caller's.

    The script gets a pipe of its own. On standard input, a shell command in it could swallow the rest.
    """
    reading_end, writing_end = os.pipe()
    script_name = f"/dev/fd/{reading_end}"
    with (
        tempfile.TemporaryFile() as output,
        open(reading_end, "rb") as reader,
        start_process(
            command if script is None else [*command, "-f", script_name],
            stdout=subprocess.DEVNULL,
            stderr=output,
            pass_fds=[reading_end],
            env=clean_environment(),
        ) as process,
    ):
        try:
            reader.close()
            with suppress(BrokenPipeError), open(writing_end, "wb") as writer:
                writer.writelines(script or ())
            process.wait()
        finally:
            process.kill()
        output.seek(0)
        printed = output.read().decode(errors="surrogateescape")
    errors = parse_errors(printed, script_name)
    if process.returncode and not errors:
        ending = f"{Path(str(command[0])).name} ended with status {process.returncode}."
        errors = [SetupError(f"{ending}\n{last_lines(printed, 4)}".strip())]
    return process.returncode == 0, errors
