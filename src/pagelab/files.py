"""File operations that stay correct under a kill, or beside a second pagelab."""

import codecs
import ctypes
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import Refused

_OWNER_LOCK = ".owner"
_SCRATCH_PREFIX = "pagelab-scratch-"


class Ownership(NamedTuple):
    """Whose a cluster's files are, and whether its group may read them."""

    uid: int
    gid: int
    directory_mode: int

    @property
    def file_mode(self) -> int:
        return self.directory_mode & 0o666

    def open_for_writing(self, path: str | Path) -> int:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            self.claim(descriptor, self.file_mode)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def write(self, path: Path, content: bytes) -> None:
        with open(self.open_for_writing(path), "wb") as file:
            file.write(content)
            file.truncate()

    def make_directory(self, path: Path) -> None:
        """With any parents that are missing."""
        if not path.is_dir():
            self.make_directory(path.parent)
            path.mkdir(0o700)
            self.claim(path, self.directory_mode)

    def claim(self, file: int | Path, mode: int) -> None:
        status = os.stat(file)
        if (status.st_uid, status.st_gid) != (self.uid, self.gid):
            os.chown(file, self.uid, self.gid)
        if status.st_mode & 0o777 != mode:
            os.chmod(file, mode)


def make_public_directory(path: Path) -> Path:
    """Make `path` and its parents so that a server's user can enter them, whatever the umask."""
    if not path.is_dir():
        make_public_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    return path


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    """Readers find the old content or the new, also after a power cut."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def write_json(path: Path, value: object, mode: int = 0o644) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n", mode)


def sync_filesystem(path: Path) -> None:
    """Put everything under `path` on disk. For a tree, one call is far quicker than one for each file."""
    with syncing_filesystem(path):
        pass


@contextmanager
def syncing_filesystem(path: Path) -> Iterator[None]:
    """Syncs when the block ends, and reports any write that has failed on its way to disk since it began."""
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
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_user_text(path: Path, what: str) -> str:
    """A text file as any editor saves it: with or without a byte order mark, with any line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Refused(
            f'cannot read {what} "{path}"', detail=f"{error.strerror}.", hint="Check the path."
        ) from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
        bad_position = raw.find(b"\0") if "\0" in text else None
    except UnicodeDecodeError as error:
        bad_position = error.start
    if bad_position is not None:
        line = raw.count(b"\n", 0, bad_position) + 1
        raise Refused(
            f'{what} "{path}" is not UTF-8 text',
            detail=f"Line {line} has the byte 0x{raw[bad_position]:02x}.",
            hint="Save the file as UTF-8.",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None, *, shared: bool = False) -> Iterator[int]:
    """Hold a lock that the kernel drops when its holders die. Yields the descriptor, for children to hold."""
    make_public_directory(path.parent)
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, mode)
        yield file.fileno()


def server_pid(path: Path) -> int | None:
    """A pid file survives a crash and travels with a copy, so the process must be at work in `path`."""
    with suppress(ValueError, IndexError, OSError):
        pid_file = path / "postmaster.pid"
        lines = pid_file.read_bytes().split(b"\n") if pid_file.is_file() else []
        pid = abs(int(lines[0]))  # Negative for a single-user server.
        try:
            return pid if os.path.samefile(f"/proc/{pid}/cwd", path) else None
        except PermissionError:  # It is alive, and someone else's.
            return pid if os.path.samefile(lines[1], path) else None
    return None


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
    """A directory that goes when the block ends. What a killed process leaves, the next one sweeps away."""
    make_public_directory(parent)
    with _directory_lock(parent):
        abandoned = list(_abandoned(parent))
        path = Path(tempfile.mkdtemp(dir=parent, prefix=_SCRATCH_PREFIX))
        path.chmod(0o755)
        owner = (path / _OWNER_LOCK).open("w")
        fcntl.flock(owner, fcntl.LOCK_EX)
    with owner:
        try:
            for other in abandoned:  # Not under the lock, since it can take long.
                shutil.rmtree(other, ignore_errors=True)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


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
