"""Locks and scratch directories that stay correct when pagelab is killed, or runs twice at once."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import make_public_directory
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold

_OWNER_LOCK = ".owner"
_SCRATCH_PREFIX = "pagelab-scratch-"


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Hold a lock that the kernel drops when its holders die. Yield its descriptor, to pass to children.

    In the cache, NAME.lock guards the creation of NAME, which `hold` then protects after the block too.
    """
    hold(path)
    make_public_directory(path.parent)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError):
        pass
    return False


@contextmanager
def scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a directory that is deleted when the block ends. Also delete those that killed processes left."""
    path = parent / f"{_SCRATCH_PREFIX}{os.urandom(4).hex()}"
    hold(path)
    make_public_directory(parent)
    with _directory_lock(parent):
        abandoned = list(_abandoned(parent))
        path.mkdir(0o700)
        path.chmod(0o755)
        owner = (path / _OWNER_LOCK).open("w")
        fcntl.flock(owner, fcntl.LOCK_EX)
    with owner:
        try:
            for other in abandoned:  # This can take long, so it is done outside the lock.
                shutil.rmtree(other, ignore_errors=True)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


def work_place() -> Path:
    """Return the parent of the scratch directories that may grow large."""
    return Path(cache_directory(), "work")


def place_for_servers(place: Path | None = None) -> Path:
    """Return `place`, or else `work_place()`, after checking that the servers' user can reach it."""
    place = place or work_place()
    server_account().require_reach(place, "the cache in", "Set PAGELAB_CACHE to a place that it can reach.")
    return place


def _abandoned(parent: Path) -> Iterator[Path]:
    for path in parent.glob(_SCRATCH_PREFIX + "*"):
        with suppress(FileNotFoundError):
            if path.lstat().st_uid == os.geteuid() and not is_locked(path / _OWNER_LOCK):
                yield path


@contextmanager
def _directory_lock(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
