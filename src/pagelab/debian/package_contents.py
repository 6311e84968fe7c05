"""Lays out what goes into a build's Debian packages: its files, its documents and the control files."""

import hashlib
import json
import os
import re
import shutil
import struct
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import jinja2

from pagelab.base.files import digest_of
from pagelab.base.units import exact_size
from pagelab.build import Origin, copy_install
from pagelab.debian.registration import STAND_IN
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build

_FOR_DEVELOPMENT = ("include", "lib/pgxs", "lib/pkgconfig", "lib/*.a")
_BUILD_ID_NOTE, _BUILD_ID_BYTES = struct.pack("=III4s", 4, 20, 3, b"GNU"), 20
_SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Packages:
    package: str  # The server's package. The others add -dev and -dbgsym.
    version: str
    build: str
    bindir: Path  # Where the programs are once it is installed.
    create_command: str  # The installed program that creates a cluster.
    files: tuple[Path, ...]


def write_source_package(
    tree: Path, build: Build, origin: Origin, packages: Packages, maintainer: str
) -> datetime:
    """Fill `tree` with all that dpkg-buildpackage needs, and return the date that its files are to have."""
    record = _record(build, origin, packages)
    date = _date(build, record)
    _stage_install(build, packages, tree / "server", tree / "dev")
    _stage_documents(origin, record, tree / f"server/usr/share/doc/{packages.package}")
    _write_control_files(tree, build, origin, packages, maintainer, date)
    return date


def _record(build: Build, origin: Origin, packages: Packages) -> dict[str, object]:
    return {
        "format_version": 1,
        "package": packages.package,
        "package_version": packages.version,
        **{name: getattr(build, name) for name in ("version", "spec", "source")},
        "source_sha256": origin.source_sha256,
        "abi_tag": origin.abi_tag,
        "patches": [
            {"name": patch.name, "file": file, "sha256": hashlib.sha256(patch.text).hexdigest()}
            for file, patch in zip(_patch_files(origin), origin.patches, strict=True)
        ],
        "extensions": [{"name": one.name, "content": one.content, **one.record} for one in origin.extensions],
        **{name: getattr(build, name) for name in ("compiler", "cpu", "features")},
        **build.format._asdict(),
    }


def _patch_files(origin: Origin) -> list[str]:
    names = (
        re.sub(r"[^\w-]+", "_", patch.name.partition(".")[0], flags=re.ASCII) for patch in origin.patches
    )
    return [f"patches/{number:04}-{name}.patch" for number, name in enumerate(names, 1)]


def _date(build: Build, record: dict[str, object]) -> datetime:
    """Derive the files' date from the input. It differs between versions, since rsync goes by it."""
    if epoch := os.environ.get("SOURCE_DATE_EPOCH"):
        return datetime.fromtimestamp(int(epoch), UTC)
    try:
        day = datetime.strptime(str(build.format.catalog_version)[:8], "%Y%m%d").replace(tzinfo=UTC)
    except ValueError:  # A patch may choose any number.
        day = datetime(2022, 1, 1, tzinfo=UTC)
    return day + timedelta(days=build.minor, seconds=int(digest_of(record), 16) % _SECONDS_A_DAY)


def _stage_install(build: Build, packages: Packages, server: Path, development: Path) -> None:
    prefix = packages.bindir.parent
    install = server / prefix.relative_to("/")
    copy_install(build, install)
    for path in sorted(install.rglob("*")):
        if path.is_file() and not path.is_symlink():
            _adapt(path, packages)
    shutil.copy(STAND_IN, install)
    (install / "format").write_text(_format_line(build) + "\n")
    for path in [path for pattern in _FOR_DEVELOPMENT for path in install.glob(pattern)]:
        moved = development / path.relative_to(server)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)


def _format_line(build: Build) -> str:
    return " ".join(f"{name}={value}" for name, value in build.format._asdict().items())


def _adapt(path: Path, packages: Packages) -> None:
    """Change what ties a file to the place where it was built, or would clash with another size's package."""
    content = changed = path.read_bytes()
    if content.startswith(b"\x7fELF") and (note := content.find(_BUILD_ID_NOTE)) >= 0:
        # Debug symbols are filed under this id. A program that does not use the block size has the same one
        # at every size, and dpkg would refuse the second package that has that file.
        start = note + len(_BUILD_ID_NOTE)
        end = start + _BUILD_ID_BYTES
        own = hashlib.sha256(f"{packages.package}/{path.name}".encode() + content[start:end]).digest()
        changed = content[:start] + own[:_BUILD_ID_BYTES] + content[end:]
    elif path.name == "Makefile.global":
        changed = re.sub(rb"(?m)^(abs_top_(?:build|src)dir =).*", rb"\1 /nonexistent", content)
    elif path.suffix == ".pc":
        changed = re.sub(rb"(?m)^prefix=.*", b"prefix=" + bytes(packages.bindir.parent), content)
    # debhelper leaves a library's execute bit in a private directory, where it means nothing.
    is_program = path.stat().st_mode & 0o100 and ".so" not in path.suffixes
    path.chmod(0o755 if is_program else 0o644)
    if changed != content:
        path.write_bytes(changed)


def _stage_documents(origin: Origin, record: dict[str, object], directory: Path) -> None:
    files = {"source.json": json.dumps(record, indent=2).encode() + b"\n"}
    files |= {file: patch.text for file, patch in zip(_patch_files(origin), origin.patches, strict=True)}
    for extension in origin.extensions:
        files |= {f"licences/{extension.name}/{name}": text for name, text in extension.licences.items()}
        if not extension.licences:
            report_progress(Notice(f"The extension {extension.name} has no licence file to include."))
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def _write_control_files(
    tree: Path, build: Build, origin: Origin, packages: Packages, maintainer: str, date: datetime
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    values = vars(packages) | {
        "build": build,
        "origin": origin,
        "prefix": packages.bindir.parent,
        "block_size": exact_size(build.format.block_size),
        "format": _format_line(build),
        "has_own_time_zones": Path(build.directory, "share/timezone").is_dir(),
        "maintainer": maintainer,
        "date": format_datetime(date),
    }
    places = {name: f"debian/{name}" for name in ("control", "changelog", "copyright", "rules")}
    places |= {
        name: f"debian/{packages.package}.{name}"
        for name in ("preinst", "postinst", "prerm", "triggers", "lintian-overrides")
    }
    places["createcluster"] = f"server/usr/bin/{packages.create_command}"
    places["createcluster.1"] = f"server/usr/share/man/man1/{packages.create_command}.1"
    for template, place in places.items():
        (tree / place).parent.mkdir(parents=True, exist_ok=True)
        (tree / place).write_text(templates.get_template(template).render(values), encoding="utf-8")
    for program in (tree / "debian/rules", tree / places["createcluster"]):
        program.chmod(0o755)
    (tree / f"server{packages.bindir.parent}" / STAND_IN.name).chmod(0o755)
