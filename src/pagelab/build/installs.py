"""A PostgreSQL installation that can be run, whether pagelab built it or the user named it with bindir=."""

import functools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.accounts import current_account, server_account
from pagelab.base.files import digest_of, file_sha256
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import run_process, run_program
from pagelab.base.scratch import locked, scratch_directory
from pagelab.build.builder import ensure_build, ensure_draft
from pagelab.build.compile.make import work_directory
from pagelab.build.compile.toolchain import default_compiler
from pagelab.build.extensions.installing import (
    COMPILATION_VERSION,
    Extension,
    compile_extension,
    extensions_of,
    overlay,
)
from pagelab.build.spec import Spec
from pagelab.dispatch.launch import HOME_HINT
from pagelab.errors import Refused
from pagelab.registry.builds import Build


@dataclass(frozen=True)
class Install:
    bindir: Path
    version: str
    build: Build | None  # None for the user's own install.

    @functools.cached_property
    def identity(self) -> str:
        """Return a digest that changes when the server or one of its libraries does."""
        return _identity(self.bindir)

    @property
    def major(self) -> int:
        return int(re.split(r"\D", self.version)[0])

    @functools.cached_property
    def has_assertions(self) -> bool:
        """Ask the server, since pg_config knows nothing of the options that meson was given."""
        options = ["-C", "debug_assertions", "-D", "/", "-c", f"config_file={os.devnull}"]
        done = run_process([self.bindir / "postgres", *options], capture_output=True, text=True)
        return bool(done.stdout.strip() == "on")

    def configured(self, option: str) -> str:
        """Return what pg_config prints for an option, or "" if the installation has no pg_config."""
        return _pg_config(self.bindir, option) if (self.bindir / "pg_config").exists() else ""


def ensure_install(spec: Spec, *, as_draft: bool = False) -> Install:
    """Return the installation of a SPEC, after checking that the servers' user can run it on this machine."""
    build = None
    if spec.bindir:
        bindir = find_bindir(spec.bindir)
        hold(bindir)  # It may lie inside one of pagelab's builds.
    else:
        build = (ensure_draft if as_draft else ensure_build)(
            spec.without_extensions() if spec.stock else spec
        )
        hold(Path(build.directory))
        build.require_runnable()
        bindir = Path(build.bindir)
    hint = HOME_HINT if build else "Copy the installation to /opt."
    server_account().require_reach(bindir, "the programs in", hint)
    if (spec.bindir or spec.stock) and (extensions := extensions_of(spec)):
        bindir = _mirror_with_extensions(bindir, extensions)
    printed = run_program([bindir / "postgres", "--version"], current_account())
    if not (version := re.search(r"\(PostgreSQL\) (\d\S*)", printed)):
        raise Refused(
            f'"{bindir}/postgres" is not PostgreSQL',
            hint="Set bindir= to the bin directory of an installation.",
        )
    return Install(bindir, version[1], build)


def find_bindir(location: str) -> Path:
    for bindir in (Path(location), Path(location, "bin")):
        if all(os.access(bindir / program, os.X_OK) for program in ("postgres", "initdb")):
            return (bindir / "postgres").resolve().parent
    raise Refused(
        f'"{location}" has no postgres and initdb',
        hint="Set bindir= to what `pg_config --bindir` prints, such as /usr/lib/postgresql/15/bin.",
    )


def find_pgxs(bindir: Path) -> Path:
    if (bindir / "pg_config").exists() and (pgxs := Path(_pg_config(bindir, "--pgxs"))).is_file():
        return pgxs
    raise Refused(f'the install in "{bindir}" has no PGXS', hint="Install its server development package.")


def _pg_config(bindir: Path, option: str) -> str:
    return run_program([bindir / "pg_config", option], current_account()).strip()


def _identity(bindir: Path) -> str:
    libraries = sorted((bindir.parent / "lib").glob("*.so")) if bindir != Path("/usr/bin") else []
    stamps = [(path.name, path.lstat().st_size, path.lstat().st_mtime_ns) for path in libraries]
    return digest_of([file_sha256(bindir / "postgres"), stamps])


def _mirror_with_extensions(bindir: Path, extensions: list[Extension]) -> Path:
    """Add the extensions to a copy of the user's installation, which is never written to."""
    find_pgxs(bindir)
    identities = [extension.identity for extension in extensions]
    key = digest_of([_identity(bindir), identities, COMPILATION_VERSION])
    mirror = Path(cache_directory(), "mirrors", key)
    with locked(mirror.with_suffix(".lock")):
        if not mirror.exists():
            with scratch_directory(mirror.parent) as scratch:
                for option in ("--bindir", "--pkglibdir", "--sharedir"):
                    part = _pg_config(bindir, option)
                    copy = f"{scratch}/root{part}"
                    shutil.copytree(part, copy, ignore_dangling_symlinks=True, dirs_exist_ok=True)
                for extension in extensions:
                    with work_directory() as work:
                        variables = (f"CC={default_compiler()}", "with_llvm=no", *extension.variables)
                        files = compile_extension(extension._replace(variables=variables), bindir, work)
                        overlay(files, scratch / "root")
                (scratch / "root").rename(mirror)
    return Path(f"{mirror}{bindir}")
