"""Build PostgreSQL with meson and ninja, with the same features and layout as configure gives."""

import os
import re
import shlex
import shutil
from pathlib import Path

from pagelab.base.units import GB, KB
from pagelab.build.compile.make import PREFIX, BuildLog
from pagelab.build.compile.toolchain import Toolchain, require_tools
from pagelab.build.spec import Spec, flag_words
from pagelab.geometry import DEFAULT_SEGMENT_BYTES
from pagelab.progress import Step, report_progress

_BUILD_DIRECTORY = "meson-build"

TOOLS: tuple[str, ...] = ("meson", "ninja")
CONFIG_HEADER = f"{_BUILD_DIRECTORY}/src/include/pg_config.h"

_LEVEL_OF_BUILD_TYPE = {"plain": "0", "debug": "0", "debugoptimized": "2", "release": "3", "minsize": "s"}
# Without this, meson would hide the long command that links the server in a response file.
_ENVIRONMENT = ("env", "MESON_RSP_THRESHOLD=120000")
_GENERATED_PARSER = "src/backend/parser/gram.c"


def configure_command(spec: Spec, toolchain: Toolchain) -> list[str]:
    # meson cannot give a relative rpath, so the compiler's wrapper adds one.
    options = [f"--prefix={PREFIX}", "--libdir=lib", "--auto-features=disabled", "-Drpath=false"]
    options += [f"-Dblocksize={spec.block_size // KB}", f"-Dwal_blocksize={spec.wal_block_size // KB}"]
    if spec.segment_bytes % GB:
        options.append(f"-Dsegsize_blocks={spec.segment_bytes // spec.block_size}")
    elif spec.segment_bytes != DEFAULT_SEGMENT_BYTES:
        options.append(f"-Dsegsize={spec.segment_bytes // GB}")
    if spec.assertions:
        options.append("-Dcassert=true")
    # pg_config and PGXS know only of c_args. Without the level there, extensions would not be optimized.
    options.append(f"-Dc_args={shlex.join([_optimization_flag(spec), '-g', *spec.compiler_flags])}")
    if spec.ldflags:
        options.append(f"-Dc_link_args={' '.join(spec.ldflags)}")
    chosen = [*toolchain.meson_options(), *flag_words(spec.meson)]
    return ["meson", "setup", _BUILD_DIRECTORY, *options, *chosen]


def configure(tree: Path, spec: Spec, toolchain: Toolchain, log: BuildLog) -> None:
    report_progress(Step("Configuring"))
    if (tree / _GENERATED_PARSER).exists() or (tree / "config.status").exists():
        # meson refuses a tree with generated files in it, and the tarballs of 16 come with some.
        require_tools("make", purpose="remove the generated files from the source")
        log.run(["./configure", "--without-icu", "--without-readline", "--without-zlib"], tree)
        log.run(["make", "maintainer-clean"], tree)
    # ninja must call the compiler by its bare name, so that it finds the wrapper on PATH.
    compiler = Path(shutil.which(toolchain.compiler) or toolchain.compiler)
    variables = [f"CC={compiler.name}", f"PATH={compiler.parent}:{log.environment.get('PATH', os.defpath)}"]
    log.run([*_ENVIRONMENT, *variables, *configure_command(spec, toolchain)], tree, name="meson")


def compile_all(tree: Path, toolchain: Toolchain, log: BuildLog) -> None:
    def show_progress(line: str) -> None:
        if counts := re.match(r"\[(\d+)/(\d+)\]", line):
            report_progress(Step("Compiling", int(counts[1]), int(counts[2])))

    command = [*_ENVIRONMENT, "ninja", f"-j{len(os.sched_getaffinity(0))}"]
    log.run(command, tree / _BUILD_DIRECTORY, show_progress, name="ninja")


def install(tree: Path, toolchain: Toolchain, log: BuildLog, stage: Path) -> None:
    options = ["--no-rebuild", "--only-changed", "--quiet", f"--destdir={stage}"]
    log.run(["meson", "install", *options], tree / _BUILD_DIRECTORY)
    makefile = Path(f"{stage}{PREFIX}", "lib/pgxs/src/Makefile.global")
    if makefile.exists():
        # Extensions need the compiler's full path, and an rpath to find libpq.
        text = re.sub(r"(?m)^(enable_rpath\s*=).*", r"\1 yes", makefile.read_text())
        makefile.write_text(re.sub(r"(?m)^CC = .*", lambda _: f"CC = {toolchain.compiler}", text))


def _optimization_flag(spec: Spec) -> str:
    chosen = spec.meson_options
    level = chosen.get("optimization") or _LEVEL_OF_BUILD_TYPE.get(chosen.get("buildtype", ""), "2")
    return f"-O{_LEVEL_OF_BUILD_TYPE.get(level, level)}"
