"""Create, sync, measure and hash files."""

import ctypes
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab.errors import Refused


def make_public_directory(path: Path) -> Path:
    """Make `path` and its parents so that a server's user can enter them, whatever the umask."""
    if not path.is_dir():
        make_public_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    return path


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def free_bytes(place: Path) -> int:
    """Return the free space of the filesystem that `place` is on, or will be created on."""
    return shutil.disk_usage(nearest_existing(place)).free


def require_makeable(path: Path) -> None:
    nearest = nearest_existing(path)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        detail = f'You cannot write in "{nearest}".'
        raise Refused(f'cannot make "{path}"', detail=detail, hint="Choose another location.")


def write_atomically(
    path: Path, text: str, mode: int = 0o644, *, owner: os.stat_result | None = None
) -> None:
    """Write a file so that readers find the old content or the new, even after a power failure."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            if owner:
                os.fchown(descriptor, owner.st_uid, owner.st_gid)
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def write_json(path: Path, value: object, mode: int = 0o644) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n", mode)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_filesystem(path: Path) -> None:
    """Flush everything under `path` to disk. One syncfs is far faster than an fsync of each file."""
    with syncing_filesystem(path):
        pass


@contextmanager
def syncing_filesystem(path: Path) -> Iterator[None]:
    """Sync the filesystem when the block ends, and raise an error if any write failed during it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path)


def tree_bytes(root: Path) -> int:
    return sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir())


def digest_of(value: object) -> str:
    """Return a short, stable hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
