"""Find an extension among Debian's source packages: those that build a postgresql-MAJOR-NAME."""

import re
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path

from pagelab.build.sources.providers import Offer
from pagelab.build.sources.providers.apt import DebianArchive, SourcePackage

_BINARY = re.compile(r"postgresql-(\d+)-(.+)")
_FOR_ONE_MAJOR = re.compile(r"^postgresql-\d+-|-\d+(\.\d+)?$")  # As in pgaudit-18 and postgresql-18-age.


class DebianExtensions:
    description = "Debian"

    def __init__(self, scratch: Path) -> None:
        self._archive = DebianArchive(scratch)

    def offers(self, name: str, major: int) -> list[Offer]:
        offers = []
        for package in choose_packages(self._packages, name, major):
            majors = _majors(package)
            caution = f"Debian builds this version for PostgreSQL {max(majors)}, not for {major}."
            offers.append(
                Offer(
                    _project(package),
                    package.upstream_version,
                    f"Debian's source package {package.name} {package.version}",
                    partial(self._archive.fetch, package),
                    "" if major in majors else caution,
                )
            )
        return offers

    @cached_property
    def _packages(self) -> list[SourcePackage]:
        return self._archive.matching(r"\nBinary:(?:.|\n )*?postgresql-\d+-")


def choose_packages(packages: Iterable[SourcePackage], name: str, major: int) -> list[SourcePackage]:
    """Return the packages that `name` means: first those that Debian builds for `major`, the newest first."""
    extensions = [one for one in packages if _majors(one) and not re.fullmatch(r"postgresql-\d+", one.name)]
    # The SQL name often lacks a prefix that the project has: vector comes from pgvector.
    for prefix in ("", "pg", "pgsql", "postgresql"):
        if found := [package for package in extensions if prefix + _letters(name) in _names(package)]:
            break
    usable = [one for one in found if major in _majors(one) or not _FOR_ONE_MAJOR.search(one.name)]
    usable.sort(key=lambda one: (major in _majors(one), _numbers(one.version)), reverse=True)
    first_of_each = {package.sha256: package for package in reversed(usable)}
    return [package for package in usable if first_of_each[package.sha256] is package]


def _majors(package: SourcePackage) -> set[int]:
    return {int(match[1]) for match in map(_BINARY.fullmatch, package.binaries) if match}


def _project(package: SourcePackage) -> str:
    return _FOR_ONE_MAJOR.sub("", package.name).replace("-", "_")


def _names(package: SourcePackage) -> set[str]:
    suffixes = [match[2] for match in map(_BINARY.fullmatch, package.binaries) if match]
    return set(map(_letters, [package.name, _project(package), *package.binaries, *suffixes]))


def _letters(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.rpartition(":")[2])]
