"""Build PGXS extensions. Each build gets its own, compiled for its headers and its processor level."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pagelab.base.accounts import current_account
from pagelab.base.files import digest_of, make_public_directory, remove_tree, write_json
from pagelab.base.in_use import hold, holding
from pagelab.base.processes import run_program
from pagelab.build.compile.make import RELATIVE_RPATH, BuildLog, make_command, suits_make, work_directory
from pagelab.build.compile.toolchain import build_environment, default_compiler, require_tools
from pagelab.build.extensions.cpu_flags import check_variable, limit_instruction_set
from pagelab.build.sources.trees import Source, directory_source
from pagelab.build.spec import Spec, flag_words
from pagelab.errors import BuildFailed, Refused
from pagelab.progress import Notice, Step, report_progress
from pagelab.registry.builds import KEPT_EXTENSIONS, Build, list_builds, read_record

# Part of the key of whatever is cached with extensions in it. Raise it when they are compiled differently.
COMPILATION_VERSION = 2

_RECORD = "pagelab-extension.json"  # It lies in the copy of the source that a build keeps.
_RECORD_VERSION = 1


class Extension(NamedTuple):
    name: str
    source: Source
    variables: tuple[str, ...] = ()  # These are passed to make, each as NAME=VALUE.
    is_in_spec: bool = False  # An extension that the SPEC names is part of the build, and is never replaced.

    @property
    def identity(self) -> str:
        return digest_of([self.source.identity, self.variables]) if self.variables else self.source.identity


class _Record(NamedTuple):
    """How an extension was built, recorded so that a later minor release can build it in the same way."""

    variables: Sequence[str] = ()
    is_in_spec: bool = False
    libraries: Sequence[str] = ()


@holding()
def install_extension(
    directory: str | Path, builds: Iterable[Build] = (), variables: Sequence[str] = ()
) -> list[Build]:
    """Build and install for `builds`, or for all that pagelab compiled. If one fails, none is changed."""
    checked = tuple(map(check_variable, variables))
    extension = Extension(Path(directory).resolve().name, extension_source(directory), checked)
    builds = list(builds)  # This may compile them, so it comes after the checks of the input.
    targets = _with_successors(builds) if builds else [build for build in list_builds() if not build.is_stock]
    if not targets:
        raise Refused("there is no build to install into", hint="Make one first: pagelab builds add 4k")
    with work_directory() as work:
        staged = []
        for number, build in enumerate(targets):
            hold(Path(build.directory))
            report_progress(Step(f"Building {extension.name} for {build.name}", number, len(targets)))
            files = _stage(build, extension, work / str(number))
            if not _replaces_part_of_spec(build, files):
                staged.append((build, files))
            elif builds:
                raise Refused(
                    f"build {build.name} has its own copy of this extension, which its SPEC names",
                    hint="Give the new source in a SPEC, as extension=DIR. Nothing was changed.",
                )
            else:
                report_progress(Notice(f"Build {build.name} keeps the copy that its SPEC names."))
        for build, files in staged:
            _install(build, files)
    return [build for build, _ in staged]


def extension_source(directory: str | Path) -> Source:
    if not any((Path(directory) / name).is_file() for name in ("Makefile", "GNUmakefile", "makefile")):
        raise Refused(f'"{directory}" has no Makefile', hint="Give the source directory of a PGXS extension.")
    return directory_source(Path(directory))


def extensions_of(spec: Spec) -> list[Extension]:
    if spec.make and not spec.extensions:
        raise Refused(
            f'SPEC "{spec}" has make= but no extension=',
            hint="make= is for extensions. For PostgreSQL itself, use cflags=, ldflags= or configure=.",
        )
    variables = tuple(map(check_variable, flag_words(spec.make)))
    return [
        Extension(Path(directory).name, extension_source(directory), variables, is_in_spec=True)
        for directory in spec.extensions
    ]


def extended_lineage(lineage: str, identities: list[str]) -> str:
    return digest_of([lineage, identities]) if identities else lineage


def add_extension(build: Build, extension: Extension) -> None:
    report_progress(Step(f"Building {extension.name}"))
    with work_directory() as work:
        _install(build, _stage(build, extension, work / "extension"))


def inherit_extensions(new: Build) -> None:
    """Give a new build the extensions of its predecessors, whose clusters will move to it at restart."""
    kept = [
        Path(older.directory, KEPT_EXTENSIONS, name)
        for older in list_builds()
        if (older.format, older.lineage) == (new.format, new.lineage)
        for name in set(older.extensions) - set(new.extensions)
    ]
    # Keep the order of installation, since two directories may hold versions of one extension.
    kept.sort(key=lambda directory: directory.stat().st_mtime_ns)
    latest = {directory.name: directory for directory in kept}
    for directory in sorted(latest.values(), key=kept.index):
        predecessor = directory.parents[1].name
        report_progress(Notice(f"Building the extension {directory.name}, which build {predecessor} has."))
        record = _read_record(directory)
        extension = Extension(directory.name, directory_source(directory), tuple(record.variables))
        add_extension(new, extension)


def compile_extension(extension: Extension, bindir: Path, work: Path) -> Path:
    """Return a directory that holds the files to install, each under its absolute path."""
    require_tools("make", default_compiler(), purpose="build an extension")
    name, source = extension.name, work / "source"
    extension.source.copy_to(source)
    environment = build_environment()
    environment["PATH"] = f"{bindir}:{environment.get('PATH', '')}"
    log = BuildLog(f"extension-{digest_of([name, str(bindir)])}", f'extension "{name}"', environment)
    variables = ["USE_PGXS=1", f"PG_CONFIG={bindir / 'pg_config'}", *extension.variables]
    server_flags = run_program([bindir / "pg_config", "--cflags"], current_account())
    compilers, left_out = limit_instruction_set(log, source, variables, server_flags, work / "compilers")
    if left_out:
        report_progress(Notice(f"Compiling {name} for the build's CPU level, without {' '.join(left_out)}."))
    try:
        log.run(make_command(*variables, *compilers), source)
    except BuildFailed as error:
        if left_out:
            error.hint += (
                f" If it needs {' '.join(left_out)}, use a build with a higher cpu= level, or give the flags"
                " yourself in a make variable."
            )
        raise
    log.run(["make", "install", *variables, *compilers, f"DESTDIR={work / 'stage'}"], source)
    return work / "stage"


def overlay(files: Path, target: Path) -> None:
    """Copy files over `target` by renaming, so that a running server keeps the library it has mapped."""
    for path in files.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            destination = target / path.relative_to(files)
            partial = make_public_directory(destination.parent) / f".{destination.name}.{os.getpid()}"
            shutil.copy2(path, partial, follow_symlinks=False)
            partial.replace(destination)


def _with_successors(builds: Sequence[Build]) -> list[Build]:
    """Add the builds that the same clusters would prefer: newer minor releases and higher CPU levels."""
    preferred_first = list_builds()
    targets = {build.directory: build for build in builds}
    for build in builds:
        for other in preferred_first:
            if other.directory == build.directory:
                break
            if (other.format, other.lineage) == (build.format, build.lineage) and other.runs_here:
                targets.setdefault(other.directory, other)
    return list(targets.values())


def _stage(build: Build, extension: Extension, work: Path) -> Path:
    """Compile for one build. Return the files to install, which include a copy of the source."""
    work.mkdir()
    install = Path(build.directory).resolve()
    if not suits_make(install):
        install = Path(shutil.copytree(install, work / "pgsql", symlinks=True))
    relocatable = extension._replace(variables=(RELATIVE_RPATH, *extension.variables))
    files = Path(f"{compile_extension(relocatable, install / 'bin', work)}{install}")
    if not files.is_dir():
        raise Refused(f'extension "{extension.name}" installed nothing', hint="Its Makefile must use PGXS.")
    record = _Record(extension.variables, extension.is_in_spec, _libraries(files))
    source = work / "kept"
    extension.source.copy_to(source)
    write_json(source / _RECORD, {"format_version": _RECORD_VERSION, **record._asdict()})
    (files / KEPT_EXTENSIONS).mkdir()
    source.rename(files / KEPT_EXTENSIONS / _name_to_keep(build, extension.name, record))
    return files


def _libraries(files: Path) -> list[str]:
    """Return the names of the libraries and control files, which tell one extension from another."""
    return sorted(path.name for path in files.rglob("*") if path.suffix in (".so", ".control"))


def _name_to_keep(build: Build, name: str, record: _Record) -> str:
    """Return a name for the kept source that does not replace another extension's, as "src" could."""
    taken_by = _read_record(Path(build.directory, KEPT_EXTENSIONS, name)).libraries
    if taken_by and record.libraries and set(taken_by).isdisjoint(record.libraries):
        return f"{name}-{Path(record.libraries[0]).stem}"
    return name


def _replaces_part_of_spec(build: Build, files: Path) -> bool:
    [staged] = (files / KEPT_EXTENSIONS).iterdir()
    libraries = set(_read_record(staged).libraries)
    records = (_read_record(Path(build.directory, KEPT_EXTENSIONS, name)) for name in build.extensions)
    return any(record.is_in_spec and libraries.intersection(record.libraries) for record in records)


def _read_record(kept_source: Path) -> _Record:
    remedy = "Delete it, and install the extension again."
    fields = read_record(str(kept_source / _RECORD), _RECORD_VERSION, remedy)
    return _Record(**{name: value for name, value in (fields or {}).items() if name in _Record._fields})


def _install(build: Build, files: Path) -> None:
    [staged] = (files / KEPT_EXTENSIONS).iterdir()
    remove_tree(Path(build.directory, KEPT_EXTENSIONS, staged.name))
    overlay(files, Path(build.directory))
