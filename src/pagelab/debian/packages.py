"""Makes Debian packages of a finished build, with dpkg-buildpackage and debhelper. Nothing is compiled.

The bytes depend on the build and the options alone: no clock, user, umask or scratch path gets in.
"""

import hashlib
import json
import os
import re
import shutil
import struct
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import jinja2

from pagelab.base.files import digest_of, file_sha256, require_makeable
from pagelab.base.in_use import hold, holding
from pagelab.base.scratch import scratch_directory
from pagelab.base.units import exact_size
from pagelab.build import (
    BuildLog,
    Origin,
    copy_install,
    named_or_built,
    origin_of,
    parse_spec,
    work_directory,
)
from pagelab.debian.registration import STAND_IN
from pagelab.errors import Refused
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import format_pairs

_DEFAULT_MAINTAINER = "pagelab <pagelab@example.org>"
_TOOLS = {"dpkg-buildpackage": "dpkg-dev", "dh": "debhelper", "make": "make", "objcopy": "binutils"}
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


@holding()
def package_build(
    spec: str,
    out: str | Path,
    *,
    name: str | None = None,
    revision: str = "1",
    maintainer: str | None = None,
    progress: Progress | None = None,
) -> Packages:
    """Write the packages of a SPEC, or of a build's name, into the directory `out`."""
    with reporting_to(progress):
        target = Path(os.path.abspath(out))
        _check_options(name, revision, maintainer)
        _require_tools()
        require_makeable(target)
        is_named = any(build.name == spec for build in list_builds())
        asked = None if is_named else parse_spec(spec)
        build = None if asked and asked.stock else named_or_built(spec)
        if build is None or build.is_stock:
            raise Refused(
                "a stock release cannot be packaged",
                detail="It works only where conda-forge's installer put it, with that system's libraries.",
                hint="Give pg= in place of stock=.",
            )
        hold(Path(build.directory))
        origin, flavour = origin_of(build, asked), _flavour(build, name)
        packages = Packages(
            package=f"postgresql-{build.major}-{flavour}",
            version=f"{debian_version(build.version)}-{revision}",
            build=build.name,
            bindir=Path(f"/usr/lib/postgresql-{flavour}/{build.major}/bin"),
            create_command=f"pg_createcluster-{build.major}-{flavour}",
            files=(),
        )
        with work_directory() as work:
            report_progress(Step(f"Packaging {packages.package}"))
            tree, record = work / packages.package, _record(build, origin, packages)
            date = _date(build, record)
            _stage_install(build, packages, tree / "server", tree / "dev")
            _stage_documents(origin, record, tree / f"server/usr/share/doc/{packages.package}")
            _write_control_files(tree, build, origin, packages, maintainer or _DEFAULT_MAINTAINER, date)
            _run_debhelper(tree, packages, date)
            made = sorted(work.glob("*.*deb"), key=lambda path: len(path.name))  # The server's comes first.
            return replace(packages, files=_deliver(made, target))


def debian_version(version: str) -> str:
    """Spell a version so that dpkg sorts 19devel, 19beta1, 19rc1 and 19.0 in this order."""
    spelled = re.sub(r"[^A-Za-z\d.+]", ".", version)
    return re.sub(r"^(\d+)(?=[a-z])", r"\1~", spelled).replace("~devel", "~~devel")


def _check_options(name: str | None, revision: str, maintainer: str | None) -> None:
    rules = (
        ("name", name, r"[a-z\d]+(?:[.+-][a-z\d]+)*(?<!\bdev)(?<!\bdbgsym)", "lower-case letters and digits"),
        ("revision", revision, r"[1-9][A-Za-z\d.+~]*", "a number, or the like of 2+deb12"),
        (
            "maintainer",
            maintainer,
            r"[^<>,\s][^<>,\n]* <[^<>@\s]+@[^<>@\s]+>",
            '"Name <address@example.org>"',
        ),
    )
    for option, value, pattern, wanted in rules:
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            but = ", not ending in dev or dbgsym" if option == "name" else ""
            raise Refused(f'invalid value "{value}" for --{option}', hint=f"Give {wanted}{but}.")
    if not re.fullmatch(r"\d{0,10}", os.environ.get("SOURCE_DATE_EPOCH", ""), re.ASCII):
        raise Refused("SOURCE_DATE_EPOCH is not a time", hint="Give the seconds since 1970, or unset it.")


def _require_tools() -> None:
    if missing := [package for program, package in _TOOLS.items() if not shutil.which(program)]:
        raise Refused(
            f"cannot make Debian packages without {', '.join(missing)}",
            detail="Packages are made on the release of Debian or Ubuntu that they are for.",
            hint=f"Install what is missing, then try again: apt-get install {' '.join(missing)}",
        )


def _flavour(build: Build, name: str | None) -> str:
    """Name all that a cluster depends on, so that only a build that can run it replaces its package."""
    sizes = [
        pair.replace("block=", "").replace("wal-", "wal").replace("=", "")
        for pair in format_pairs(build.format)
    ]
    special = [name] if name else [re.sub(r"[^a-z\d.]+", "-", build.cpu.lower()), build.lineage[:8]]
    return "-".join(filter(None, [*sizes, *special])).lower()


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


def _run_debhelper(tree: Path, packages: Packages, date: datetime) -> None:
    # HOME is the scratch directory, so that the user's options for dpkg play no part.
    environment = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(tree.parent), "LC_ALL": "C.UTF-8"}
    environment |= {"TZ": "UTC", "SOURCE_DATE_EPOCH": str(int(date.timestamp()))}
    log = BuildLog(f"{packages.package}_{packages.version}", f"package {packages.package}", environment)
    log.run(["dpkg-buildpackage", "--build=binary", "--no-sign", "--no-check-builddeps"], tree)


def _deliver(made: list[Path], target: Path) -> tuple[Path, ...]:
    """Copy the packages out, but never give one version two contents: apt would not see an upgrade."""
    for path in made:
        if (target / path.name).exists() and file_sha256(target / path.name) != file_sha256(path):
            raise Refused(
                f'"{target / path.name}" exists, with other contents',
                detail="A machine that has that version would not upgrade to this one.",
                hint="Give a higher --revision, or delete the old files. Nothing was written.",
            )
    with scratch_directory(target) as scratch:
        for copy in [Path(shutil.copy(path, scratch)) for path in made]:
            copy.replace(target / copy.name)
    return tuple(target / path.name for path in made)
