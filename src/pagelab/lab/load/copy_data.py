"""The client's end of COPY: the data that it sends, and the files that a \\copy writes."""

import atexit
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pagelab.base.files import make_public_directory
from pagelab.base.scratch import work_place
from pagelab.base.units import KB
from pagelab.errors import ServerFailed
from pagelab.text.sql_copy import DataFile, InlineData, current_sha256
from pagelab.text.sql_scripts import Statement
from pagelab.text.user_files import as_utf8, read_chunks

SENT_FILES_VARIABLE = "PAGELAB_SENT_FILES"  # On another host, it names the directory of the files sent there.

_CHUNK_BYTES = 64 * KB
_SIGNATURE_BYTES = 4  # A byte order mark or the mark of a compressed file shows within these.


class CopyFiles:
    """The files of one connection. What \\copy writes stays private, so no file of the user's is replaced."""

    def __init__(self) -> None:
        self._written: dict[str, IO[bytes]] = {}

    def open_output(self, path: str) -> IO[bytes]:
        if path not in self._written:
            self._written[path] = _private_file()
        self._written[path].seek(0)
        self._written[path].truncate()
        return self._written[path]

    def chunks(self, statement: str) -> Iterator[bytes]:
        """Yield the data of a COPY FROM STDIN, which is never all in memory if it comes from a file."""
        data = statement.data if isinstance(statement, Statement) else None
        if data is None:
            raise ServerFailed("a COPY FROM STDIN has no data; make it a statement of its own")
        if isinstance(data, InlineData):
            yield from (data.rows[at : at + _CHUNK_BYTES] for at in range(0, len(data.rows), _CHUNK_BYTES))
        elif kept := self._written.get(data.path) or _unpacked(_unchanged_path(data), data.sha256):
            yield from _read(kept)
        else:
            with _unchanged_path(data).open("rb") as file:
                yield from _read(file)

    def close(self) -> None:
        for file in self._written.values():
            file.close()


def holds(path: Path, sha256: str) -> bool:
    try:
        return path.is_file() and current_sha256(path) == sha256
    except OSError:
        return False


def _unchanged_path(data: DataFile) -> Path:
    sent = [Path(directory, data.sha256)] if (directory := os.environ.get(SENT_FILES_VARIABLE)) else []
    for path in [*sent, Path(data.path)]:
        if holds(path, data.sha256):
            return path
    raise ServerFailed(f'"{data.path}" was changed or removed during the run')


def _read(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(functools.partial(file.read, _CHUNK_BYTES), b"")


@functools.cache
def _unpacked(path: Path, _sha256: str) -> IO[bytes] | None:
    """Decompress and recode a file once, so that this is not timed. Return None if it needs neither."""

    def plain_chunks() -> Iterator[bytes]:
        return as_utf8(read_chunks(path, "data file"), f'"{path}"')

    with path.open("rb") as raw:
        if next(plain_chunks(), b"")[:_SIGNATURE_BYTES] == raw.read(_SIGNATURE_BYTES):
            return None
    file = _private_file()
    atexit.register(file.close)
    file.writelines(plain_chunks())
    return file


def _private_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=make_public_directory(work_place()))
