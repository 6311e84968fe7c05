"""Compile an extension with its own build system: PGXS, perhaps after configure; meson; or CMake."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pagelab.base.accounts import current_account
from pagelab.base.files import digest_of
from pagelab.base.processes import run_program
from pagelab.build.compile.make import RELATIVE_RPATH, BuildLog, make_command
from pagelab.build.compile.toolchain import build_environment, default_compiler, require_tools
from pagelab.build.extensions.cpu_flags import Compilers
from pagelab.build.sources.trees import Source
from pagelab.errors import BuildFailed, Refused
from pagelab.progress import Notice, report_progress

_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_FROM_ENVIRONMENT = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")
_OWN_OPTION = re.compile(
    r"(--prefix|--with-pgconfig|-Dprefix|-DCMAKE_INSTALL_PREFIX|-DPG_CONFIG|-Dpg_config)\b"
)
_PGRX_HINT = (
    "Run `cargo pgrx install --release --features pgrx/unsafe-postgres --pg-config BINDIR/pg_config`, "
    "where BINDIR is what `pagelab builds path SPEC` prints."
)


class Extension(NamedTuple):
    name: str
    source: Source
    variables: tuple[str, ...] = ()  # These are passed to make, each as NAME=VALUE.
    is_in_spec: bool = False  # An extension that the SPEC names is part of the build, and is never replaced.
    options: tuple[str, ...] = ()  # These are passed to configure, meson setup or cmake.
    version: str = ""  # The release, if the provider of the source named one.
    caution: str = ""  # A likely reason for it to fail to compile.

    @property
    def identity(self) -> str:
        choices = (*self.variables, *self.options)
        return digest_of([self.source.identity, choices]) if choices else self.source.identity


@dataclass(frozen=True)
class _Job:
    extension: Extension
    source: Path
    bindir: Path
    work: Path
    log: BuildLog
    compilers: Compilers

    def run(self, *command: str | Path) -> None:
        self.log.run([os.fspath(word) for word in command], self.source)


def check_option(text: str) -> str:
    if own := _OWN_OPTION.match(text):
        raise Refused(f"the option {own[1]} cannot be given", hint="pagelab sets it for each build.")
    return text


def find_build_system(tree: Path, name: str) -> Callable[[_Job], None]:
    """Return the function that builds a tree. A Makefile that only calls meson or CMake is passed over."""
    makefile = next((tree / file for file in _MAKEFILES if (tree / file).is_file()), None)
    if "pgxs" in _text(makefile).lower() or (tree / "configure.ac").is_file():
        return _with_make
    if (tree / "meson.build").is_file():
        return _with_meson
    if (tree / "CMakeLists.txt").is_file():
        return _with_cmake
    if makefile or (tree / "configure").is_file():
        return _with_make
    if "pgrx" in _text(tree / "Cargo.toml"):
        raise Refused(f'"{name}" is a pgrx extension, which pagelab does not build', hint=_PGRX_HINT)
    raise Refused(
        f'"{name}" has no Makefile, configure, meson.build or CMakeLists.txt',
        hint="Give the source of an extension. For a name that is also a directory here, write apt:NAME.",
    )


def compile_extension(extension: Extension, bindir: Path, work: Path) -> Path:
    """Return a directory that holds the files to install, each under its absolute path."""
    require_tools(default_compiler(), purpose="build an extension")
    name, source = extension.name, work / "source"
    extension.source.copy_to(source)
    build_system = find_build_system(source, name)
    environment = build_environment() | {"PG_CONFIG": str(bindir / "pg_config")}
    environment["PATH"] = f"{bindir}:{environment.get('PATH', '')}"
    log = BuildLog(f"extension-{digest_of([name, str(bindir)])}", f'extension "{name}"', environment)
    server_flags = run_program([bindir / "pg_config", "--cflags"], current_account())
    compilers = Compilers(log, work / "compilers", server_flags, [*extension.variables, *extension.options])
    try:
        build_system(_Job(extension, source, bindir, work, log, compilers))
    except BuildFailed as error:
        if compilers.left_out:
            error.hint += (
                f" If it needs {' '.join(compilers.left_out)}, use a build with a higher cpu= level, or give"
                " the flags yourself in a make variable or an option."
            )
        if "unsafe-postgres" in error.detail:
            error.hint += f" {_PGRX_HINT}"
        error.hint = f"{extension.caution} {error.hint}".strip()
        raise
    return work / "stage"


def _with_make(job: _Job) -> None:
    require_tools("make", purpose="build an extension")
    _configure(job)
    variables = ["USE_PGXS=1", f"PG_CONFIG={job.bindir / 'pg_config'}", *job.extension.variables]
    variables += job.compilers.limit_makefile(job.source, variables)
    # The recursive makefiles that come with a configure script may race: PostGIS's write one file twice.
    job.run(*(["make", *variables] if (job.source / "configure").exists() else make_command(*variables)))
    job.run("make", "install", *variables, f"DESTDIR={job.work / 'stage'}")


def _configure(job: _Job) -> None:
    """Run configure even if the user has, since the result names the server that it was run for."""
    script = job.source / "configure"
    if not script.is_file() and (job.source / "configure.ac").is_file():
        require_tools("autoconf", purpose="make an extension's configure script")
        job.run(*(["sh", "./autogen.sh"] if (job.source / "autogen.sh").is_file() else ["autoreconf", "-fi"]))
    if not script.is_file():
        if job.extension.options:
            raise Refused(
                f'extension "{job.extension.name}" has no configure script to take options',
                hint="Give its Makefile a variable instead, as in --make NAME=VALUE.",
            )
        return
    text = _text(script)
    known = {"--prefix": job.bindir.parent, "--with-pgconfig": job.bindir / "pg_config"}
    script.chmod(0o755)
    own = [f"{option}={value}" for option, value in known.items() if option in text]
    job.run("./configure", *own, *job.extension.options)


def _with_meson(job: _Job) -> None:
    require_tools("meson", purpose="build this extension")
    build = _prepare_without_make(job)
    own = [f"--prefix={job.bindir.parent}", "--libdir=lib", "--wrap-mode=nodownload"]
    if not any("buildtype=" in option for option in job.extension.options):
        own.append("--buildtype=debugoptimized")
    declared = _text(job.source / "meson_options.txt") + _text(job.source / "meson.options")
    if re.search(r"option\(\s*'pg_config'", declared):
        own.append(f"-Dpg_config={job.bindir / 'pg_config'}")
    job.run("meson", "setup", build, *own, *job.extension.options)
    job.compilers.limit_commands(build / "compile_commands.json")
    job.run("meson", "compile", "-C", build, f"--jobs={len(os.sched_getaffinity(0))}")
    job.run("meson", "install", "-C", build, "--no-rebuild", f"--destdir={job.work / 'stage'}")


def _with_cmake(job: _Job) -> None:
    require_tools("cmake", "make", purpose="build this extension")
    build = _prepare_without_make(job)
    settings = {
        "CMAKE_BUILD_TYPE": "RelWithDebInfo",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_INSTALL_PREFIX": job.bindir.parent,
        "CMAKE_PREFIX_PATH": job.bindir.parent,
        "PG_CONFIG": job.bindir / "pg_config",
    }
    own = [f"-D{name}={value}" for name, value in settings.items()]
    job.run("cmake", "-S", ".", "-B", build, "--no-warn-unused-cli", *own, *job.extension.options)
    job.compilers.limit_commands(build / "compile_commands.json")
    job.run("cmake", "--build", build, f"--parallel={len(os.sched_getaffinity(0))}")
    job.log.environment["DESTDIR"] = str(job.work / "stage")
    job.run("cmake", "--install", build)


def _prepare_without_make(job: _Job) -> Path:
    """Pass on the variables that meson and CMake read from the environment. Return the build directory."""
    given = {"CC": default_compiler()}
    for variable in job.extension.variables:
        name, value = re.split(r"\+?=", variable, maxsplit=1)
        if name in _FROM_ENVIRONMENT:
            given[name] = job.compilers.wrapped(name, value) if name in ("CC", "CXX") else value
        elif variable not in (RELATIVE_RPATH, "with_llvm=no"):
            report_progress(Notice(f"{job.extension.name} is not built by make, and ignores {name}."))
    if RELATIVE_RPATH in job.extension.variables:
        given["LDFLAGS"] = f"{given.get('LDFLAGS', '')} {shlex.quote('-Wl,-rpath,$ORIGIN/../lib')}".strip()
    job.log.environment |= given
    return job.work / "build"


def _text(path: Path | None) -> str:
    return path.read_text(errors="replace") if path and path.is_file() else ""
