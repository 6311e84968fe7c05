"""What a build keeps of each extension: its source, with a record of how it was built and what it installed.

The first release of pagelab kept the source alone, so every field of the record may be missing.
"""

import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import write_json
from pagelab.base.home import home_directory
from pagelab.base.scratch import locked
from pagelab.build.extensions.compiling import Extension
from pagelab.build.sources.trees import Source
from pagelab.pgdata.config_files import parse_line
from pagelab.registry.builds import KEPT_EXTENSIONS, Build, list_builds, read_record

RECORD = "pagelab-extension.json"
REPLACED = "pagelab-replaced.tar"  # It holds the build's own files that the extension was installed over.

_RECORD_VERSION = 1
_CONTROL_FILES = "share/extension"

# Some packages have libraries and SQL extensions with names that differ from their own.
_PACKAGES = {
    r"(rt)?postgis([-_](\d.*|raster.*|topology.*|sfcgal.*))?": "postgis",
    r"address_standardizer.*": "address_standardizer",
    r"h3_postgis": "h3",
    r"libpgrouting.*": "pgrouting",
    r"pg_partman_bgw": "pg_partman",
    r"pglogical_(origin|output)": "pglogical",
    r"pldbgapi|plugin_debugger": "pldebugger",
    r"pointcloud_postgis": "pointcloud",
    r"timescaledb-.*": "timescaledb",
}


class Record(NamedTuple):
    variables: Sequence[str] = ()
    is_in_spec: bool = False
    libraries: Sequence[str] = ()  # The names of its libraries and control files, which identify it.
    options: Sequence[str] = ()
    version: str = ""
    origin: str = ""
    files: Sequence[str] = ()  # The paths are relative to the build.

    def write(self, directory: Path) -> None:
        write_json(directory / RECORD, {"format_version": _RECORD_VERSION, **self._asdict()})


class Kept(NamedTuple):
    build: Build
    name: str
    record: Record

    @property
    def directory(self) -> Path:
        return Path(self.build.directory, KEPT_EXTENSIONS, self.name)

    @property
    def provides(self) -> dict[str, str]:
        """Return the default version of each SQL extension that it has installed."""
        place = Path(self.build.directory, _CONTROL_FILES)
        controls = [place / name for name in self.record.libraries if name.endswith(".control")]
        return {
            path.stem: _default_version(path) for path in controls if path.is_file() and "--" not in path.name
        }

    def is_called(self, name: str) -> bool:
        """Tell whether this is the name of its source, of one of its SQL extensions, or of a library."""
        return name == self.name or name in (file.rpartition(".")[0] for file in self.record.libraries)

    def overlaps(self, record: Record) -> bool:
        return not set(self.record.libraries).isdisjoint(record.libraries)

    def as_extension(self) -> Extension:
        """Return what builds it again in the same way."""
        directory, record = self.directory, self.record

        def copy_to(tree: Path) -> None:
            shutil.copytree(directory, tree, symlinks=True, ignore=shutil.ignore_patterns(RECORD, REPLACED))

        source = Source(str(directory), record.origin, copy_to, lambda name: (directory / name).read_bytes())
        return Extension(
            self.name, source, tuple(record.variables), False, tuple(record.options), record.version
        )


@dataclass(frozen=True)
class InstalledExtension:
    name: str
    build: str
    version: str  # The release, or else the default version of its SQL extension. It may be empty.
    provides: dict[str, str]  # The default version of each SQL extension.
    origin: str
    variables: list[str]
    options: list[str]
    is_in_spec: bool


def list_extensions(builds: Iterable[Build] = ()) -> list[InstalledExtension]:
    """Return what has been added to `builds`, or to any build. PostgreSQL's own modules are not listed."""
    return [describe_kept(kept) for build in list(builds) or list_builds() for kept in kept_in(build)]


def describe_kept(kept: Kept) -> InstalledExtension:
    record, provides = kept.record, kept.provides
    version = record.version or provides.get(kept.name) or next(iter(provides.values()), "")
    choices = list(record.variables), list(record.options)
    return InstalledExtension(
        kept.name, kept.build.name, version, provides, record.origin, *choices, record.is_in_spec
    )


def kept_in(build: Build) -> list[Kept]:
    return [Kept(build, name, _read_record(build, name)) for name in build.extensions]


def package_for(name: str) -> str:
    """Return the name under which to look for the source of a SQL extension or a library."""
    known = (package for pattern, package in _PACKAGES.items() if re.fullmatch(pattern, name))
    return next(known, name)


def changing_extensions() -> AbstractContextManager[int]:
    return locked(Path(home_directory(), "locks", "extensions"))


def _read_record(build: Build, name: str) -> Record:
    directory = Path(build.directory, KEPT_EXTENSIONS, name)
    remedy = "Delete it, and install the extension again."
    if fields := read_record(str(directory / RECORD), _RECORD_VERSION, remedy):
        return Record(**{field: value for field, value in fields.items() if field in Record._fields})
    # Without a record, it is known by those of its source's control files and modules that are installed.
    stems = {path.name.partition(".")[0] for path in directory.rglob("*.control*")}
    stems = stems or {path.stem for path in directory.glob("*.c")}
    paths = [path for stem in stems for path in (f"{_CONTROL_FILES}/{stem}.control", f"lib/{stem}.so")]
    return Record(libraries=sorted(Path(path).name for path in paths if Path(build.directory, path).exists()))


def _default_version(control: Path) -> str:
    return dict(map(parse_line, control.read_text(errors="replace").splitlines())).get("default_version", "")
