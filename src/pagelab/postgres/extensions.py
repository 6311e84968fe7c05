"""Build PGXS extensions. Each build gets its own, compiled against its own headers."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pagelab.dispatch.builds import KEPT_EXTENSIONS, Build, list_builds
from pagelab.errors import Refused
from pagelab.files import digest_of, make_public_directory, remove_tree
from pagelab.postgres.make import RELATIVE_RPATH, BuildLog, make_command, suits_make, work_directory
from pagelab.postgres.sources.trees import Source, directory_source
from pagelab.postgres.toolchain import build_environment, default_compiler, require_tools
from pagelab.progress import Notice, Progress, Step, silent


def install_extension(
    directory: str | Path, builds: Sequence[Build] | None = None, progress: Progress = silent
) -> list[Build]:
    """Build and install for `builds`, or for all that pagelab compiled. If one fails, none is changed."""
    source = extension_source(directory)
    name = Path(directory).resolve().name
    targets = list(builds or (build for build in list_builds() if not build.is_stock))
    if not targets:
        raise Refused("there is no build to install into", hint="Make one first: pagelab builds add 4k")
    with work_directory() as work:
        staged = []
        for number, build in enumerate(targets):
            progress(Step(f"Building {name} for {build.name}", number, len(targets)))
            staged.append(_stage(build, name, source, work / str(number)))
        for build, files in zip(targets, staged, strict=True):
            _install(build, name, files)
    return targets


def extension_source(directory: str | Path) -> Source:
    if not any((Path(directory) / name).is_file() for name in ("Makefile", "GNUmakefile", "makefile")):
        raise Refused(f'"{directory}" has no Makefile', hint="Give the source directory of a PGXS extension.")
    return directory_source(Path(directory))


def extended_lineage(lineage: str, identities: list[str]) -> str:
    return digest_of([lineage, identities]) if identities else lineage


def add_extension(build: Build, name: str, source: Source, progress: Progress) -> None:
    progress(Step(f"Building {name}"))
    with work_directory() as work:
        _install(build, name, _stage(build, name, source, work / "extension"))


def inherit_extensions(new: Build, progress: Progress) -> None:
    """Clusters will move to a new minor by themselves, so it must first have what they load."""
    for older in list_builds():
        if (older.format, older.lineage) == (new.format, new.lineage):
            for name in sorted(set(older.extensions) - set(new.extensions)):
                progress(Notice(f"Building the extension {name}, which build {older.name} has."))
                add_extension(
                    new, name, directory_source(Path(older.directory, KEPT_EXTENSIONS, name)), progress
                )


def compile_extension(name: str, source: Source, bindir: Path, work: Path, *variables: str) -> Path:
    """Returns a directory that holds the files to install, each under its absolute path."""
    require_tools("make", default_compiler(), purpose="build an extension")
    source.copy_to(work / "source")
    environment = build_environment()
    environment["PATH"] = f"{bindir}:{environment.get('PATH', '')}"
    log = BuildLog(f"extension-{digest_of([name, str(bindir)])}", f'extension "{name}"', environment)
    pgxs = ("USE_PGXS=1", f"PG_CONFIG={bindir / 'pg_config'}", *variables)
    log.run(make_command(*pgxs), work / "source")
    log.run(["make", "install", *pgxs, f"DESTDIR={work / 'stage'}"], work / "source")
    return work / "stage"


def overlay(files: Path, target: Path) -> None:
    """Each file is replaced whole, so a running server keeps the library that it has mapped."""
    for path in files.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            destination = target / path.relative_to(files)
            partial = make_public_directory(destination.parent) / f".{destination.name}.{os.getpid()}"
            shutil.copy2(path, partial, follow_symlinks=False)
            partial.replace(destination)


def _stage(build: Build, name: str, source: Source, work: Path) -> Path:
    work.mkdir()
    install = Path(build.directory).resolve()
    if not suits_make(install):
        install = Path(shutil.copytree(install, work / "pgsql", symlinks=True))
    files = Path(f"{compile_extension(name, source, install / 'bin', work, RELATIVE_RPATH)}{install}")
    if not files.is_dir():
        raise Refused(f'extension "{name}" installed nothing', hint="Its Makefile must include PGXS.")
    (files / KEPT_EXTENSIONS).mkdir()
    source.copy_to(files / KEPT_EXTENSIONS / name)
    return files


def _install(build: Build, name: str, files: Path) -> None:
    remove_tree(Path(build.directory, KEPT_EXTENSIONS, name))
    overlay(files, Path(build.directory))
