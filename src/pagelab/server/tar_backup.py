"""Unpack a base backup in pg_basebackup's tar format, compressed or not, for as long as it is needed."""

import errno
import io
import os
import re
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pagelab.base.files import digest_of
from pagelab.base.scratch import locked, place_for_servers, scratch_directory
from pagelab.errors import Refused
from pagelab.progress import Notice, Step, report_progress
from pagelab.text.user_files import open_user_file

_ARCHIVE = re.compile(r"(base|pg_wal|\d+)\.tar(\.\w+)?")


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield a data directory: `path` itself, or the backup that it names, unpacked in the cache.

    The name depends only on the archives, so that a run which names it can be resumed.
    """
    if not (archives := _archives(path)):
        yield path
        return
    place = place_for_servers()
    stamps = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in archives.values()]
    link = place / f"backup-{digest_of(stamps)}"
    with locked(link.with_suffix(".lock")), scratch_directory(place) as scratch:
        directory = scratch / "backup"
        directory.mkdir(0o700)
        report_progress(Notice(f"The backup is unpacked in {scratch}, which is removed at the end."))
        for name, archive in archives.items():
            inside = {"base": "", "pg_wal": "pg_wal"}.get(name, f"pg_tblspc/{name}")
            _unpack(archive, directory / inside)
        _require_wal(directory, path)
        link.unlink(missing_ok=True)
        link.symlink_to(directory)
        try:
            yield link
        finally:
            link.unlink(missing_ok=True)


def _archives(path: Path) -> dict[str, Path]:
    """Find the archives of the backup that is, or has, `path`. A lone tar file of any name is its base."""
    folder = path.parent if path.is_file() else path
    if not folder.is_dir() or (folder == path and os.path.exists(path / "PG_VERSION")):
        return {}
    found = {
        match[1]: each for each in sorted(folder.glob("*.tar*")) if (match := _ARCHIVE.fullmatch(each.name))
    }
    if path.is_file() and path not in found.values():
        return {"base": path}
    return {"base": found.pop("base"), **found} if "base" in found else {}


def _unpack(archive: Path, target: Path) -> None:
    """Take only files and directories. A link could lead to the live cluster."""
    try:
        with open_user_file(archive, "the backup") as file, tarfile.open(fileobj=file, mode="r|") as members:
            for member in members:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts:
                    raise tarfile.TarError(f'"{name}" lies outside the backup')
                report_progress(Step(f"Unpacking {archive.name}"))
                if member.isdir():
                    (target / name).mkdir(parents=True, exist_ok=True)
                elif member.isfile():
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    with (target / name).open("wb") as copy:
                        shutil.copyfileobj(members.extractfile(member) or io.BytesIO(), copy)
    except tarfile.TarError as error:
        hint = "Give a data directory, or the directory that pg_basebackup --format=tar wrote."
        raise Refused(f'"{archive}" is not a whole tar backup', detail=f"{error}.", hint=hint) from None
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        hint = "Free space, or point PAGELAB_CACHE at a larger disk."
        raise Refused("there is too little disk space to unpack the backup", hint=hint) from None


def _require_wal(directory: Path, path: Path) -> None:
    if not (directory / "global/pg_control").exists():
        hint = "It must hold a whole data directory at its top, as base.tar of pg_basebackup does."
        raise Refused(f'the backup "{path}" has no global/pg_control', hint=hint)
    if not any(directory.glob("pg_wal/" + "[0-9A-F]" * 24)):
        hint = "Put pg_wal.tar beside base.tar, or take the backup without --wal-method=none."
        raise Refused(f'the backup "{path}" has no WAL, so it cannot be recovered', hint=hint)
