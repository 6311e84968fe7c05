"""Build PostgreSQL with configure and make."""

import shlex
from pathlib import Path

from pagelab.base.units import GB, KB
from pagelab.build.compile.make import PREFIX, RELATIVE_RPATH, BuildLog, LineCounter, make_command
from pagelab.build.compile.toolchain import Toolchain
from pagelab.build.spec import Spec, flag_words
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES

TOOLS: tuple[str, ...] = ("make",)
CONFIG_HEADER = "src/include/pg_config.h"

# These only scale the progress bar.
_CONFIGURE_CHECKS = 360
_COMMANDS_PER_C_FILE = 1.16

# The compiler's wrapper lists the headers of X.o in X.d, and every make reads these lists first.
# --enable-depend would do the same, but it changes pg_config.h and hides the system's headers from ccache.
_HEADER_DEPENDENCIES = """\
-include $(filter-out probes.d,$(patsubst %.o,%.d,$(wildcard *.o)))
/%.h: ;
"""


def configure_command(spec: Spec, toolchain: Toolchain) -> list[str]:
    options = [f"--prefix={PREFIX}", "--enable-debug", f"--with-blocksize={spec.block_size // KB}"]
    if spec.wal_block_size != DEFAULT_BLOCK_SIZE:
        options.append(f"--with-wal-blocksize={spec.wal_block_size // KB}")
    if spec.segment_bytes % GB:
        options.append(f"--with-segsize-blocks={spec.segment_bytes // spec.block_size}")
    elif spec.segment_bytes != DEFAULT_SEGMENT_BYTES:
        options.append(f"--with-segsize={spec.segment_bytes // GB}")
    if spec.assertions:
        options.append("--enable-cassert")
    # An unknown option is a typo, and would otherwise be passed over with a warning.
    extra = ["--enable-option-checking=fatal", *flag_words(spec.configure)] if spec.configure else []
    variables = [f"CC={toolchain.compiler}", f"CFLAGS={shlex.join(['-O2', *spec.compiler_flags])}"]
    if spec.ldflags:
        variables.append(f"LDFLAGS={' '.join(spec.ldflags)}")
    # These two are on by default. Naming them would only change pg_config.h, and so defeat ccache.
    defaults = ("--with-readline", "--with-zlib")
    libraries = [option for option in toolchain.configure_options() if option not in defaults]
    return ["./configure", *options, *libraries, *extra, *variables]


def configure(tree: Path, spec: Spec, toolchain: Toolchain, log: BuildLog) -> None:
    if (tree / "config.status").exists():
        log.run(["make", "distclean"], tree)
    checks = LineCounter("Configuring", "checking ", _CONFIGURE_CHECKS)
    log.run(configure_command(spec, toolchain), tree, checks.count)
    _dependencies_file(tree).write_text(_HEADER_DEPENDENCIES)


def compile_all(tree: Path, toolchain: Toolchain, log: BuildLog) -> None:
    sources = [path for part in ("src", "contrib") for path in (tree / part).rglob("*.c")]
    expected = sum("/test/" not in str(path) for path in sources) * _COMMANDS_PER_C_FILE
    commands = LineCounter("Compiling", f"{toolchain.compiler_name} ", expected)
    make = ["env", f"MAKEFILES={_dependencies_file(tree)}", *_make("world-bin", toolchain)]
    log.run(make, tree, commands.count, name="make")


def install(tree: Path, toolchain: Toolchain, log: BuildLog, stage: Path) -> None:
    log.run([*_make("install-world-bin", toolchain), f"DESTDIR={stage}"], tree)


def _make(target: str, toolchain: Toolchain) -> list[str]:
    return make_command(target, f"CC={toolchain.compiler_name}", RELATIVE_RPATH)


def _dependencies_file(tree: Path) -> Path:
    return tree.with_name("header-dependencies.mk")
