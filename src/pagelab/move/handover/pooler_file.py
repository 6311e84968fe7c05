"""Reads and repoints the [databases] entries of PgBouncer's configuration, and leaves all else as it is."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import write_atomically
from pagelab.errors import Refused, unreadable

_ENTRY = re.compile(r"""\s*("(?:[^"]|"")*"|'(?:[^']|'')*'|[^\s=;#\[%]+)\s*=(.*?)\s*""")
_PARAMETER = re.compile(r"\s*(\w+)\s*=\s*('(?:[^']|'')*'|\S*)")
_MOST_INCLUDE_DEPTH = 10


class Entry(NamedTuple):
    name: str
    host: str
    port: str
    file: Path
    line: int


def read_entries(path: Path, working_directory: Path) -> list[Entry]:
    entries, section = [], ""
    for file, number, line in _lines(path, working_directory, 0):
        if heading := re.match(r"\s*\[(.*?)\]", line):
            section = heading[1]
        elif section == "databases" and (entry := _ENTRY.fullmatch(line)):
            values = {key: _unquoted(value) for key, value in _PARAMETER.findall(entry[2])}
            entries.append(
                Entry(_unquoted(entry[1]), values.get("host", ""), values.get("port", "5432"), file, number)
            )
    return entries


def repoint(entries: Sequence[Entry], addresses: Mapping[str, Sequence[str]]) -> None:
    """Give the entries the host and the port that `addresses` has for their names."""
    wrong = [
        one for one in entries if list(addresses.get(one.name, (one.host, one.port))) != [one.host, one.port]
    ]
    for file in {entry.file for entry in wrong}:
        lines = _read(file)
        for entry in (entry for entry in wrong if entry.file == file):
            lines[entry.line] = _with_address(lines[entry.line], *addresses[entry.name])
        status = file.stat()
        write_atomically(file, "\n".join(lines), status.st_mode & 0o777, owner=status)


def require_writable(entries: Sequence[Entry]) -> None:
    for file in {entry.file for entry in entries}:
        if not os.access(file.parent, os.W_OK) or os.geteuid() not in (0, file.stat().st_uid):
            detail = "PgBouncer can be repointed only through its configuration file."
            raise Refused(
                f'cannot replace "{file}"', detail=detail, hint="Run the command as its owner, or as root."
            )


def _with_address(line: str, host: str, port: str) -> str:
    entry = _ENTRY.fullmatch(line)
    assert entry
    others = _PARAMETER.sub(lambda match: "" if match[1] in ("host", "port") else match[0], entry[2])
    quoted = host if re.fullmatch(r"[^\s']*", host) else "'" + host.replace("'", "''") + "'"
    address = f"host={quoted} port={port}" if host else f"port={port}"
    return f"{line[: entry.start(2)]} {address} {others.strip()}".rstrip() + line[entry.end(2) :]


def _lines(path: Path, working_directory: Path, depth: int) -> Iterator[tuple[Path, int, str]]:
    file = (working_directory / path).resolve()
    for number, line in enumerate(_read(file)):
        if (include := re.match(r"\s*%include\s+(.*?)\s*$", line)) and depth < _MOST_INCLUDE_DEPTH:
            yield from _lines(Path(include[1]), working_directory, depth + 1)
        else:
            yield file, number, line


def _read(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).split("\n")
    except FileNotFoundError:
        raise Refused(
            f'PgBouncer\'s configuration "{file}" is not on this machine',
            detail="PgBouncer can be repointed only through that file.",
            hint="Start it with the file's absolute path; or leave out --pgbouncer, and repoint it yourself.",
        ) from None
    except OSError as error:
        raise unreadable(file, error) from None


def _unquoted(text: str) -> str:
    return text[1:-1].replace(text[0] * 2, text[0]) if text[:1] in ("'", '"') else text
