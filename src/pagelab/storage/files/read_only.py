"""Opens a cluster's files, always read-only. Only `small_files` opens them too, with the same flags."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pagelab.errors import PagelabError, from_os_error, unreadable
from pagelab.storage.format.faults import damaged_file

READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC  # A FIFO must not make us wait.


@contextmanager
def worded_errors() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise unreadable(error.filename, error) from None
    except OSError as error:
        raise from_os_error(error) from None


def open_read_only(path: str | Path) -> int | None:
    """Return a file descriptor, or None if there is no such file."""
    try:
        descriptor = os.open(path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        with worded_errors():
            raise
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise damaged_file(path, "It is not a regular file.")
    return descriptor


def read_file(path: Path, most_bytes: int = -1) -> bytes | None:
    """Return the file's content, or None if there is no such file."""
    descriptor = open_read_only(path)
    if descriptor is None:
        return None
    with open(descriptor, "rb") as file:
        try:
            return file.read(most_bytes)
        except OSError as error:
            raise PagelabError(f'cannot read "{path}"', detail=f"{error.strerror}.") from None


def list_directory(path: str | Path) -> list[str]:
    """Return the names in a directory, or none if there is no such directory."""
    with worded_errors():
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []
