"""Find every place that holds pages of a cluster, because full_page_writes is one setting for all of them.

Only calls that raise errors are used. Path.exists, is_dir and glob can treat "permission denied" as "not
found", and a tablespace that was skipped that way could make the verdict wrongly safe.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from pagelab.errors import Refused
from pagelab.pgdata.config_files import read_settings

# How many levels of directories lie between each of a data directory's entries and the relations' files.
_LEVELS_BELOW = {"global": 0, "base": 1, "pg_tblspc": 3}


class Place(NamedTuple):
    path: Path
    doubt: str = ""  # Why the place cannot be looked at.


def places_of(target: Path) -> Iterator[Place]:
    """Yield the places of the cluster that `target` holds or configures, or else `target` itself."""
    try:
        names = _names_in(target)
    except OSError as error:
        yield Place(target)
        yield unreadable(target, error)  # It may be a data directory with tablespaces.
        return
    is_cluster = "PG_VERSION" in names and "global" in names
    if is_cluster:
        yield from _places_of_cluster(target)
    if "postgresql.conf" in names:
        yield from _configured_places(target, is_cluster=is_cluster)
    elif not is_cluster:
        yield Place(target)


def unreadable(path: Path, error: OSError) -> Place:
    advice = "; run as the cluster's owner or as root" if isinstance(error, PermissionError) else ""
    return Place(path, f"it cannot be read ({error.strerror}){advice}")


def _configured_places(directory: Path, *, is_cluster: bool) -> Iterator[Place]:
    """Follow data_directory in a postgresql.conf that is kept apart from its data, as on Debian."""
    file = directory / "postgresql.conf"
    try:
        data_directory = read_settings(file).get("data_directory", "")
    except Refused as error:
        yield Place(file, f"it may put the data elsewhere, and pagelab {error.message}")
        return
    if os.path.isabs(data_directory):
        yield from _places_of_cluster(Path(data_directory))
    elif data_directory or not is_cluster:
        yield Place(file, "it gives no absolute data_directory; probe the data directory itself")


def _places_of_cluster(directory: Path) -> Iterator[Place]:
    for name, levels in _LEVELS_BELOW.items():
        yield from _places_under(directory / name, levels)


def _places_under(path: Path, levels: int) -> Iterator[Place]:
    """Yield the real path of each directory and linked file, since any may be on other storage."""
    try:
        real = Path(os.path.realpath(path, strict=True))
        inner = []
        if S_ISDIR(real.stat().st_mode):
            with os.scandir(real) as entries:
                inner = [Path(each) for each in entries if levels > 0 or (levels == 0 and each.is_symlink())]
    except OSError as error:
        # A running server removes files at any time. A link that leads nowhere is storage that is missing.
        if not isinstance(error, FileNotFoundError) or path.name in _LEVELS_BELOW or os.path.islink(path):
            yield unreadable(path, error)
        return
    yield Place(real)
    for entry in sorted(inner):
        yield from _places_under(entry, levels - 1)


def _names_in(path: Path) -> list[str]:
    return os.listdir(path) if S_ISDIR(path.stat().st_mode) else []
