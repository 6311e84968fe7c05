"""Record which builds and cached files a process is using, so that no other pagelab deletes them.

The home and the cache each have one lock file, in which every path stands for one byte. A process that uses
a path holds a shared lock on that byte, and one that deletes it needs an exclusive lock. So any number of
paths cost one descriptor, a path can be held before it exists, and the kernel drops a killed process's locks.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pagelab.base.files import digest_of, make_public_directory
from pagelab.base.home import cache_directory, home_directory

PRUNABLE = (
    "ccache",
    "conda",
    "data",
    "empty",
    "kernels",
    "logs",
    "mirrors",
    "objects",
    "sources",
    "suites",
    "trees",
)

_LOCK_FILE = "in-use.lock"
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length and pid.

_Descriptors = dict[Path, int]  # The open descriptor of each lock file.
_process_descriptors: _Descriptors = {}
_block_descriptors: ContextVar[_Descriptors] = ContextVar("descriptors")


def hold(path: Path) -> None:
    """Protect `path` from deletion until the enclosing `holding` block, or else this process, ends.

    Call it before checking whether the path exists. A path that pagelab never deletes is ignored.
    """
    if place := _locate(path):
        lock_file, names = place
        with suppress(OSError):  # A home or a cache that is read-only can still be used.
            descriptor = _descriptor(lock_file)
            for name in names:
                _lock(descriptor, fcntl.F_OFD_SETLKW, fcntl.F_RDLCK, name)


@contextmanager
def holding() -> Iterator[None]:
    """Release, at the end of the block, what was held during it."""
    descriptors: _Descriptors = {}
    token = _block_descriptors.set(descriptors)
    try:
        yield
    finally:
        _block_descriptors.reset(token)
        for descriptor in descriptors.values():
            os.close(descriptor)


@contextmanager
def claimed(path: Path) -> Iterator[bool]:
    """Yield whether `path` is unused. If it is, nobody can begin to use it until the block ends."""
    place = _locate(path)
    assert place, path
    lock_file, names = place
    descriptor = _open(lock_file, os.O_RDWR)
    try:
        try:
            _lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, names[-1])
            is_unused = True
        except BlockingIOError:
            is_unused = False
        yield is_unused
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    place = _locate(path)
    assert place, path
    lock_file, names = place
    with suppress(OSError), lock_file.open("rb") as file:
        return _lock(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, names[-1]) != fcntl.F_UNLCK
    return False


def _locate(path: Path) -> tuple[Path, list[str]] | None:
    """Return the lock file for a path, and the names of the directory and the entry that it lies in."""
    for root, directories in ((cache_directory(), PRUNABLE), (home_directory(), ("builds",))):
        parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
        if parts and parts[0] in directories:
            # An entry and the lock file beside it share one byte.
            entries = [f"{parts[0]}/{name.removesuffix('.lock').removesuffix('.git')}" for name in parts[1:2]]
            return Path(root, _LOCK_FILE), [parts[0], *entries]
    return None


def _descriptor(lock_file: Path) -> int:
    descriptors = _block_descriptors.get(_process_descriptors)
    for path, descriptor in list(descriptors.items()):
        if os.fstat(descriptor).st_nlink == 0:  # The whole home or cache has been deleted since.
            os.close(descriptors.pop(path))
    if lock_file not in descriptors:
        descriptors[lock_file] = _open(lock_file, os.O_RDONLY)
    return descriptors[lock_file]


def _open(lock_file: Path, access: int) -> int:
    make_public_directory(lock_file.parent)
    descriptor = os.open(lock_file, access | os.O_CREAT)
    with suppress(OSError):  # Other users of the home must be able to read it, whatever the umask.
        os.fchmod(descriptor, 0o644)
    return descriptor


def _lock(descriptor: int, command: int, kind: int, name: str) -> int:
    request = _FLOCK.pack(kind, os.SEEK_SET, int(digest_of(name), 16), 1, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, request))[0])
