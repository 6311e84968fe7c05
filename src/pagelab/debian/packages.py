"""Makes Debian packages of a finished build, with dpkg-buildpackage and debhelper. Nothing is compiled.

The bytes depend on the build and the options alone: no clock, user, umask or scratch path gets in.
"""

import os
import re
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from pagelab.base.files import file_sha256, require_makeable
from pagelab.base.in_use import hold, holding
from pagelab.base.scratch import scratch_directory
from pagelab.build import BuildLog, named_or_built, origin_of, parse_spec, work_directory
from pagelab.debian.package_contents import Packages, write_source_package
from pagelab.errors import Refused
from pagelab.progress import Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import format_pairs

_DEFAULT_MAINTAINER = "pagelab <pagelab@example.org>"
_TOOLS = {"dpkg-buildpackage": "dpkg-dev", "dh": "debhelper", "make": "make", "objcopy": "binutils"}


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
            tree = work / packages.package
            date = write_source_package(tree, build, origin, packages, maintainer or _DEFAULT_MAINTAINER)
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
