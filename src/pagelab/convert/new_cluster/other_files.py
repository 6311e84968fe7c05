"""Carries over what the user or an extension keeps in the data directory, such as certificates."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pagelab.base.ownership import Ownership
from pagelab.convert.old_cluster.relations import OldCluster
from pagelab.convert.results import Finding
from pagelab.registry.clusters import MARKER
from pagelab.storage import list_directory

_LOGS = ("core", "log", "logfile", "pg_log", "server.log")

_OF_THE_OLD_SERVER = frozenset(
    "backup_label backup_label.old backup_manifest current_logfiles lost+found postmaster.opts "
    "postmaster.pid recovery.done recovery.signal standby.signal tablespace_map "
    f"tablespace_map.old {MARKER}".split()
)
# The names that PostgreSQL itself uses in the directories where extensions keep their files too.
_POSTGRESQL_NAME = re.compile(
    r"(t\d+_)?\d+(_fsm|_vm|_init)?(\.\d+)?|PG_VERSION|pg_control|pg_filenode\.map.*|pg_internal\.init.*"
    r"|pgsql_tmp.*|lost\+found|mappings|snapshots|replorigin_checkpoint\.tmp|.*\.stat|pgstat\.tmp"
)


def find_other_files(old: OldCluster, empty_cluster: Path) -> list[Path]:
    """List the files to carry over, each directory before what it holds."""
    original, known = old.original, {*_OF_THE_OLD_SERVER, *_LOGS, *os.listdir(empty_cluster)}
    converted = {link.resolve() for link in [original / "pg_wal", *(original / "pg_tblspc").glob("*")]}

    def walk(path: Path) -> Iterator[Path]:
        if path.resolve() not in converted:
            yield path
            if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
                yield from (found for entry in path.iterdir() for found in walk(entry))

    tops = [entry for entry in original.iterdir() if entry.name not in known]
    for directory in _shared_directories(original, old):
        tops += (
            directory / name for name in list_directory(directory) if not _POSTGRESQL_NAME.fullmatch(name)
        )
    return [found for top in tops for found in walk(top)]


def _shared_directories(original: Path, old: OldCluster) -> Iterator[Path]:
    control = old.directory.control
    yield from (original / name for name in ("global", "pg_logical", "pg_stat"))
    tablespaces = original.glob(f"pg_tblspc/*/PG_{control.major}_{control.format.catalog_version}")
    for tablespace in (original / "base", *tablespaces):
        yield tablespace
        yield from (tablespace / str(database.oid) for database in old.databases)


def left_behind(original: Path) -> tuple[str, ...]:
    """Describe what the new cluster does not get."""
    logs = [name for name in _LOGS if (original / name).exists()]
    return (
        "Standbys and base backups: the new cluster has its own identity, so take them again.",
        "Cumulative statistics (pg_stat_*). The planner's statistics are kept.",
        "Row addresses: every ctid changes. Every row is frozen, and keeps its xmin.",
        *([f"The old server's logs: {', '.join(logs)}."] if logs else []),
    )


def unreadable(paths: list[Path]) -> Iterator[Finding]:
    for path in paths:
        if not path.is_symlink() and not os.access(path, os.R_OK):
            hint = "Move it out of the data directory, or give it to the cluster's owner."
            yield Finding("file", f'"{path}" cannot be read, so it cannot be copied', hint=hint)


def copy_other_files(paths: list[Path], old: Path, new: Path, ownership: Ownership) -> None:
    for source in paths:
        target = new / source.relative_to(old)
        ownership.make_directory(target.parent)
        if source.is_symlink():
            real = source.resolve()
            if real.is_relative_to(old.resolve()):
                real = Path(os.path.relpath(real, source.parent.resolve()))
            target.symlink_to(real)
            os.chown(target, ownership.uid, ownership.gid, follow_symlinks=False)
        elif source.is_dir():
            ownership.make_directory(target)
        elif source.is_file():
            with source.open("rb") as original, open(ownership.open_for_writing(target), "wb") as copy:
                shutil.copyfileobj(original, copy)
            status = source.stat()
            # The server takes a private key that its group can read only if root owns it.
            allowed = ownership.directory_mode if status.st_uid == ownership.uid else stat.S_IRWXU
            target.chmod(stat.S_IMODE(status.st_mode) & allowed | 0o600)
