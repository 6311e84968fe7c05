"""The finished builds in pagelab's home. A directory counts once it has a manifest, which is written last."""

import json
import os
from typing import Any, NamedTuple

from pagelab.base.cpu import cpu_flags
from pagelab.base.home import home_directory
from pagelab.errors import Corrupt, Refused
from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.pgdata.control import ClusterFormat

MANIFEST = "pagelab-build.json"
MANIFEST_VERSION = 1
KEPT_EXTENSIONS = "pagelab-extensions"
STOCK_LINEAGE = "stock"


class Build(NamedTuple):
    directory: str
    key: str  # A digest of everything that affects the binaries.
    lineage: str  # A digest of the user's source, patches and flags. It is empty for a plain build.
    spec: str
    version: str
    major: int
    minor: int
    format: ClusterFormat
    cpu: str
    cpu_flags: list[str]
    features: list[str]
    source: str
    patches: list[str]
    compiler: str
    objects: str  # The key of the kept objects that relink its server; empty if there are none.
    built_at: float

    @property
    def name(self) -> str:
        return os.path.basename(self.directory)

    @property
    def bindir(self) -> str:
        return os.path.join(self.directory, "bin")

    @property
    def is_plain(self) -> bool:
        return not self.lineage

    @property
    def is_stock(self) -> bool:
        return self.lineage == STOCK_LINEAGE

    @property
    def runs_here(self) -> bool:
        return not self.cpu_flags or cpu_flags().issuperset(self.cpu_flags)

    @property
    def extensions(self) -> list[str]:
        """Return the names of the extensions that `pagelab extension install` has added."""
        kept = os.path.join(self.directory, KEPT_EXTENSIONS)
        return sorted(os.listdir(kept)) if os.path.isdir(kept) else []

    def require_runnable(self) -> None:
        if not self.runs_here:
            hint = "Choose a lower cpu= level."
            raise Refused(f"this processor cannot run a build for {self.cpu}", hint=hint)

    def manifest(self) -> dict[str, Any]:
        fields = self._asdict() | {"format": self.format._asdict()}
        del fields["directory"]
        return {"format_version": MANIFEST_VERSION, **fields}


def builds_directory() -> str:
    return os.path.join(home_directory(), "builds")


def list_builds() -> list[Build]:
    """Return every finished build, the most preferred first."""
    root = builds_directory()
    builds = []
    for name in os.listdir(root) if os.path.isdir(root) else ():
        directory = os.path.join(root, name)
        path = os.path.join(directory, MANIFEST)
        remedy = f'Delete "{directory}" and build it again.'
        if fields := read_record(path, MANIFEST_VERSION, remedy):
            try:
                fields["format"] = ClusterFormat(**fields["format"])
                builds.append(Build(directory, **fields))
            except (KeyError, TypeError):
                raise Corrupt(f'"{path}" is damaged', hint=remedy) from None
    return sorted(builds, key=_preference, reverse=True)


def read_record(path: str, known_version: int, remedy: str) -> dict[str, Any] | None:
    """Read one of pagelab's JSON files, and check and drop its version. Return None if it is missing."""
    try:
        with open(path, "rb") as file:
            fields: dict[str, Any] = json.load(file)
        is_newer = fields.pop("format_version") > known_version
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Corrupt(f'"{path}" is damaged', hint=remedy) from None
    if is_newer:
        raise Refused(f'"{path}" was written by a newer pagelab', hint="Upgrade pagelab.")
    return fields


def _preference(build: Build) -> tuple[float, ...]:
    is_standard = build.format.block_size == DEFAULT_BLOCK_SIZE
    return build.major, build.minor, is_standard, len(build.cpu_flags), len(build.features), build.built_at
