"""The new cluster is built under a hidden name, and gets its own only when it is whole and on disk.

What a killed conversion leaves, the next one to the same place removes. It removes only what it can prove to
be such a leftover: the hidden directory, and the tablespaces and WAL directory that it links to and that name
it in return.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree, sync_directory, syncing_filesystem
from pagelab.base.ownership import Ownership
from pagelab.errors import Refused

_SUFFIX = ".pagelab-partial"
_MOVING = "moving"  # This file lists what is being moved up into a directory that cannot be replaced.
_WAL = "pg_wal"
_LAST = "PG_VERSION"  # It is moved last, because no server starts without it.


def staging_directory(new: Path) -> Path:
    """Name the hidden directory. It is beside `new`, or inside it if `new` cannot be replaced."""
    is_fixed = os.path.ismount(new) or (new.is_dir() and not os.access(new.parent, os.W_OK))
    return new / _SUFFIX if is_fixed else new.with_name(f".{new.name}{_SUFFIX}")


def is_free(new: Path) -> bool:
    if not new.is_dir():
        return not os.path.lexists(new)
    return set(os.listdir(new)) <= {_SUFFIX, *_half_moved(new)}


def is_free_tablespace(location: Path, version_directory: str, new: Path | None) -> bool:
    if not os.path.lexists(location / version_directory):
        return location.is_dir() or not os.path.lexists(location)
    return new is not None and (location, version_directory) in _claimed_tablespaces(new)


def is_free_wal_directory(location: Path, new: Path | None) -> bool:
    if not location.is_dir():
        return not os.path.lexists(location)
    return not _entries(location) or (new is not None and _claimed_wal_directory(new) == location)


class Staging:
    def __init__(self, new: Path, ownership: Ownership) -> None:
        self.path = staging_directory(new)
        self.ownership = ownership
        self._new = new

    def publish(self) -> None:
        """Give the cluster its final name. Call this only after everything has been synced."""
        claimed = _claimed_tablespaces(self._new)
        if wal := _claimed_wal_directory(self._new):
            claimed.append((wal, _WAL))
        if self.path.parent == self._new:
            names = sorted(os.listdir(self.path), key=lambda name: name == _LAST)
            (self.path / _MOVING).write_bytes(b"\0".join(map(os.fsencode, names)))
            self.ownership.claim(self._new, self.ownership.directory_mode)
            for name in names:
                if name == _LAST:
                    sync_directory(self._new)
                os.rename(self.path / name, self._new / name)
            remove_tree(self.path)
        else:
            os.rename(self.path, self._new)
        sync_directory(self.path.parent)
        for location, version_directory in claimed:
            _claim_file(location, version_directory).unlink()


@contextmanager
def staged(
    new: Path,
    ownership: Ownership,
    version_directory: str,
    tablespaces: Mapping[int, Path | None],
    wal: Path | None = None,
) -> Iterator[Staging]:
    staging = Staging(new, ownership)
    make_public_directory(staging.path.parent)
    with _held(staging.path, new):
        try:
            _clear(new)
            ownership.claim(staging.path, ownership.directory_mode)
            ownership.make_directory(staging.path / "pg_tblspc")
            for oid, location in tablespaces.items():
                link = staging.path / "pg_tblspc" / str(oid)
                if location is not None:
                    _take_tablespace(location, version_directory, link, staging)
                ownership.make_directory(link / version_directory)
            if wal is not None:
                _take_wal_directory(wal, staging)
            yield staging
        finally:
            if staging.path.exists():
                # The error that brought us here matters more. The next run tries again.
                with suppress(OSError):
                    _clear(new)
                    staging.path.rmdir()


def discard_partial(new: Path) -> None:
    """Remove what a killed conversion has left, in its tablespaces and WAL directory too."""
    if (staging := staging_directory(new)).exists():
        with _held(staging, new):
            _clear(new)
            staging.rmdir()


@contextmanager
def synced_at_end(staging: Staging, locations: list[Path]) -> Iterator[None]:
    with ExitStack() as stack:
        for place in {place.stat().st_dev: place for place in [staging.path, *locations]}.values():
            stack.enter_context(syncing_filesystem(place))
        yield


@contextmanager
def _held(staging: Path, new: Path) -> Iterator[None]:
    staging.mkdir(0o700, exist_ok=True)
    descriptor = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The lock is worthless if its last holder has just renamed the directory.
            is_ours = os.path.samestat(os.fstat(descriptor), staging.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise Refused(
                f'another conversion is writing "{new}"', hint="Wait for it, or choose another place."
            )
        yield
    finally:
        os.close(descriptor)


def _take_tablespace(location: Path, version_directory: str, link: Path, staging: Staging) -> None:
    make_public_directory(location.parent)
    staging.ownership.make_directory(location)
    if not any(location.iterdir()):
        staging.ownership.claim(location, staging.ownership.directory_mode)
    if os.path.lexists(location / version_directory):
        raise Refused(f'"{location}" already holds {version_directory}', hint="Choose another directory.")
    _link_and_claim(location, version_directory, link, staging)


def _take_wal_directory(location: Path, staging: Staging) -> None:
    make_public_directory(location.parent)
    staging.ownership.make_directory(location)
    if _entries(location):
        raise Refused(f'"{location}" is not an empty directory', hint="Choose another for --waldir.")
    staging.ownership.claim(location, staging.ownership.directory_mode)
    _link_and_claim(location, _WAL, staging.path / _WAL, staging)


def _link_and_claim(location: Path, version_directory: str, link: Path, staging: Staging) -> None:
    link.symlink_to(location)
    os.chown(link, staging.ownership.uid, staging.ownership.gid, follow_symlinks=False)
    staging.ownership.write(_claim_file(location, version_directory), os.fsencode(staging.path))


def _claim_file(location: Path, version_directory: str) -> Path:
    return location / f".{version_directory}{_SUFFIX}"


def _claimed_tablespaces(new: Path) -> list[tuple[Path, str]]:
    staging = staging_directory(new)
    top = new if "pg_tblspc" in _half_moved(new) and (new / "pg_tblspc").exists() else staging
    return [
        (link.readlink(), claim.name[1:].removesuffix(_SUFFIX))
        for link in (top / "pg_tblspc").glob("*")
        if link.is_symlink()
        for claim in link.glob(f".PG_*{_SUFFIX}")
        if claim.read_bytes() == os.fsencode(staging)
    ]


def _claimed_wal_directory(new: Path) -> Path | None:
    staging = staging_directory(new)
    link = (new if _WAL in _half_moved(new) and os.path.lexists(new / _WAL) else staging) / _WAL
    claim = _claim_file(link, _WAL)
    is_ours = link.is_symlink() and claim.exists() and claim.read_bytes() == os.fsencode(staging)
    return link.readlink() if is_ours else None


def _entries(directory: Path) -> list[Path]:
    return [entry for entry in directory.iterdir() if entry.name != "lost+found"]


def _remove(entry: Path) -> None:
    remove_tree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def _half_moved(new: Path) -> list[str]:
    staging = new / _SUFFIX
    if not (staging / _LAST).exists() or not (staging / _MOVING).exists():
        return []
    return [os.fsdecode(name) for name in (staging / _MOVING).read_bytes().split(b"\0") if name]


def _clear(new: Path) -> None:
    staging = staging_directory(new)
    for location, version_directory in _claimed_tablespaces(new):
        remove_tree(location / version_directory)
        _claim_file(location, version_directory).unlink()
    if wal := _claimed_wal_directory(new):
        for entry in sorted(_entries(wal), key=_claim_file(wal, _WAL).__eq__):  # The claim is removed last.
            _remove(entry)
    for name in _half_moved(new):
        with suppress(FileNotFoundError):
            os.rename(new / name, staging / name)
    for entry in staging.iterdir():
        _remove(entry)
