"""Turn a recipe into an installed tree, and keep the server's objects for relinking."""

import shlex
import shutil
import time
from pathlib import Path

from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.units import exact_size
from pagelab.build.compile.make import RELATIVE_RPATH, BuildLog, make_command
from pagelab.build.compile.recipe import PREFIX, Recipe
from pagelab.build.compile.relink import keep_objects
from pagelab.build.compile.toolchain import build_environment
from pagelab.progress import Notice, Step, report_progress

# These only scale the progress bar.
_CONFIGURE_CHECKS = 360
_COMMANDS_PER_C_FILE = 1.16


def compile_recipe(recipe: Recipe, work: Path) -> Path:
    """Compile a recipe, and return the installed tree, which is inside `work`."""
    tree = work / "postgresql"
    version = recipe.prepare_tree(tree)
    subject = f"PostgreSQL {version} with {exact_size(recipe.spec.block_size)} blocks"
    log = BuildLog(recipe.key, subject, build_environment())
    report_progress(Notice(f"Building {subject}. This happens once and can take minutes. Log: {log.path}"))

    if (tree / "config.status").exists():
        log.run(["make", "distclean"], tree)
    checks = _LineCounter("Configuring", "checking ", _CONFIGURE_CHECKS)
    log.run(recipe.configure_command(), tree, checks.count)

    compiler = Path(recipe.toolchain.compiler).name
    log.environment = _with_compiler_wrapper(log.environment, recipe.toolchain.compiler, tree)
    sources = [path for path in tree.rglob("*.c") if "test" not in path.relative_to(tree).parts]
    commands = _LineCounter("Compiling", f"{compiler} ", len(sources) * _COMMANDS_PER_C_FILE)
    link_commands = []

    def on_line(line: str) -> None:
        commands.count(line)
        if line.rstrip().endswith(" -o postgres"):
            link_commands.append(shlex.split(line))

    variables = (f"CC={compiler}", RELATIVE_RPATH)
    log.run(make_command("world-bin", *variables), tree, on_line)
    report_progress(Step("Installing"))
    log.run(make_command("install-world-bin", *variables, f"DESTDIR={work / 'stage'}"), tree)
    if link_commands:
        keep_objects(recipe.key, [recipe.toolchain.compiler, *link_commands[-1][1:-2]], tree / "src/backend")
    return Path(f"{work / 'stage'}{PREFIX}")


def _with_compiler_wrapper(environment: dict[str, str], compiler: str, tree: Path) -> dict[str, str]:
    """Put ccache and the tree's path in a script on PATH, so that neither is recorded in the build."""
    command = [shutil.which(compiler) or compiler, f"-fdebug-prefix-map={tree}=postgresql"]
    caching = {}
    if ccache := shutil.which("ccache"):
        # In depend mode a miss costs no extra run of the preprocessor. Nothing else writes to the tree,
        # so its recently modified files are safe to cache.
        command = [ccache, *command, "-MD"]
        hold(Path(cache_directory(), "ccache"))
        caching = {
            "CCACHE_DIR": f"{cache_directory()}/ccache",
            "CCACHE_DEPEND": "1",
            "CCACHE_SLOPPINESS": "include_file_mtime,include_file_ctime,locale",
        }
    wrapper = tree.with_name("wrapper") / Path(compiler).name
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
    return caching | environment | {"PATH": f"{wrapper.parent}:{environment.get('PATH', '/usr/bin:/bin')}"}


class _LineCounter:
    """Report progress by counting the lines of output that start with a prefix."""

    def __init__(self, label: str, prefix: str, expected: float) -> None:
        self._label, self._prefix, self._expected = label, prefix, expected
        self._seen = 0
        self._started = time.monotonic()

    def count(self, line: str) -> None:
        if line.startswith(self._prefix):
            self._seen += 1
            total = max(self._expected, self._seen + 1)
            pace = (time.monotonic() - self._started) / self._seen
            seconds_left = pace * (total - self._seen) if self._seen > total / 20 else None
            report_progress(Step(self._label, self._seen, total, seconds_left))
