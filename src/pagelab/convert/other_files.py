"""What the user or an extension keeps in the data directory, such as certificates."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pagelab.convert.results import Finding
from pagelab.dispatch.clusters import MARKER
from pagelab.ownership import Ownership

_OF_THE_OLD_SERVER = frozenset(
    "backup_label backup_label.old backup_manifest core current_logfiles log logfile lost+found pg_log "
    "postmaster.opts postmaster.pid recovery.done recovery.signal server.log standby.signal tablespace_map "
    f"tablespace_map.old {MARKER}".split()
)
# Not before the new server has finished, which has room for only a few.
_REPLICATION_ORIGINS = "pg_logical/replorigin_checkpoint"


def find_other_files(old: Path, empty_cluster: Path) -> list[Path]:
    """Each directory comes before what it holds."""
    known = _OF_THE_OLD_SERVER | set(os.listdir(empty_cluster))
    converted = {link.resolve() for link in [old / "pg_wal", *(old / "pg_tblspc").glob("*")]}

    def walk(path: Path) -> Iterator[Path]:
        if path.resolve() not in converted:
            yield path
            if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
                yield from (found for entry in path.iterdir() for found in walk(entry))

    tops = [entry for entry in old.iterdir() if entry.name not in known]
    return [found for top in [*tops, *old.glob(_REPLICATION_ORIGINS)] for found in walk(top)]


def unreadable(paths: list[Path]) -> Iterator[Finding]:
    for path in paths:
        if not path.is_symlink() and not os.access(path, os.R_OK):
            hint = "Move it out of the data directory, or give it to the cluster's owner."
            yield Finding("file", f'"{path}" cannot be read, and so not copied', hint=hint)


def copy_other_files(paths: list[Path], old: Path, new: Path, ownership: Ownership) -> None:
    for source in paths:
        target = new / source.relative_to(old)
        if source.is_symlink():
            real = source.resolve()
            is_inside = real.is_relative_to(old.resolve())
            target.symlink_to(os.path.relpath(real, source.parent.resolve()) if is_inside else real)
            os.chown(target, ownership.uid, ownership.gid, follow_symlinks=False)
        elif source.is_dir():
            ownership.make_directory(target)
        elif source.is_file():
            target.unlink(missing_ok=True)
            with source.open("rb") as original, open(ownership.open_for_writing(target), "wb") as copy:
                shutil.copyfileobj(original, copy)
            target.chmod(stat.S_IMODE(source.stat().st_mode) & ownership.directory_mode | 0o600)
