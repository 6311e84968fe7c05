"""Turn an installed tree into a build, which becomes visible only once it is safely on disk."""

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from pagelab.base.files import make_public_directory, remove_tree, sync_filesystem, write_json
from pagelab.base.units import short_size
from pagelab.build.compile.recipe import version_numbers
from pagelab.build.compile.toolchain import FEATURES
from pagelab.build.extensions.installing import inherit_extensions
from pagelab.build.links import advance_links
from pagelab.pgdata.control import ClusterFormat
from pagelab.registry.builds import MANIFEST, Build, builds_directory, list_builds

_HEADERS = ("pg_config.h", "catalog/catversion.h", "catalog/pg_control.h")


def build_with_key(key: str) -> Build | None:
    return next((build for build in list_builds() if build.key == key), None)


def describe(install: Path, **known: Any) -> Build:
    """Describe the build in `install`. The sizes come from its headers, since a patch may change them."""
    server = next(install.glob("include/**/server/pg_config.h")).parent
    text = "".join((server / header).read_text(errors="replace") for header in _HEADERS)
    macros = dict(re.findall(r'(?m)^#define\s+(\w+)[ \t]+"?([^\s"]+)', text))
    block_size = int(macros["BLCKSZ"])
    major, minor = version_numbers(macros["PG_VERSION"])
    return Build(
        directory=str(install),
        version=macros["PG_VERSION"],
        major=major,
        minor=minor,
        format=ClusterFormat(
            control_version=int(macros["PG_CONTROL_VERSION"]),
            catalog_version=int(macros["CATALOG_VERSION_NO"]),
            block_size=block_size,
            wal_block_size=int(macros["XLOG_BLCKSZ"]),
            segment_bytes=int(macros["RELSEG_SIZE"]) * block_size,
        ),
        features=[feature.name for feature in FEATURES if feature.macro in macros],
        built_at=time.time(),
        **known,
    )


def move_home(staged: Build) -> Build:
    """Move a build into the home and publish it. The caller must hold the lock on its key."""
    inherit_extensions(staged)
    version = re.sub(r"[^\w.]", "_", staged.version)
    name = f"{version}-{short_size(staged.format.block_size)}-{staged.key}"
    directory = make_public_directory(Path(builds_directory())) / name
    remove_tree(directory)  # A killed attempt may have left it.
    shutil.move(staged.directory, directory)
    return publish(staged._replace(directory=str(directory)))


def publish(build: Build) -> Build:
    sync_filesystem(Path(build.directory))
    write_json(Path(build.directory) / MANIFEST, build.manifest())
    os.utime(builds_directory())  # This outdates the note that the clients' shims go by.
    advance_links()
    return build
