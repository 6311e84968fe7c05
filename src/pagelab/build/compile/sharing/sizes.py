"""Borrow, from a build of other sizes, the objects that the sizes cannot change.

Every file includes pg_config.h, so to ccache every file differs between two sizes. Most do not use what
differs. So a new tree is first built with the other build's values in its headers, which ccache has seen.
Then each file is preprocessed with a marker for those values, and the objects that the marker reaches are
marked as out of date. With the right values back in the headers, make compiles just these.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pagelab.base.files import make_public_directory, write_json
from pagelab.base.processes import run_process
from pagelab.build.compile.make import outdate
from pagelab.build.compile.recipe import ABI_HEADER, Recipe
from pagelab.build.compile.sharing.declarations import MARKER, Reach, reach_of_marker
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.compile.wrapper import CompilerCommand, ccache_directory
from pagelab.progress import Step, report_progress

_DEFINITION = re.compile(
    rb"(?m)^#define[ \t]+(BLCKSZ|XLOG_BLCKSZ|RELSEG_SIZE|CONFIGURE_ARGS|FMGR_ABI_EXTRA)\b(.*)"
)
# With these, an object also depends on code that is unused, or other files are made beside it.
_UNSUITABLE_OPTIONS = re.compile(
    r"llvm|dtrace|coverage|lto|pch|pgo|unity|-O0|buildtype|optimization|-g[\w-]|-f(no-)?(keep|prof|toplevel|elim)"
)
_DEPENDENCY_FLAGS = ("-c", "-MD", "-MMD", "-MP")


def offer_objects(recipe: Recipe, tree: Path) -> None:
    """Note the values with which this source was compiled into ccache, unless an earlier build has."""
    if (note := _note_path(recipe)) and not note.exists():
        make_public_directory(note.parent)
        write_json(note, _values(recipe, tree))


def borrow_objects(recipe: Recipe, tree: Path, compile_all: Callable[[], list[CompilerCommand]]) -> None:
    """Fill a configured tree with the objects that another build can lend, if there is one."""
    if not ((note := _note_path(recipe)) and note.exists()):
        return
    own, lent = _values(recipe, tree), json.loads(note.read_text())
    if own == lent or own.keys() != lent.keys():
        return
    _set_values(recipe, tree, lent)
    commands = [each for each in compile_all() if each.is_compile]
    marked = {name: value if value == lent[name] else f" {MARKER}" for name, value in own.items()}
    _set_values(recipe, tree, marked)
    for command in _using_the_marker(recipe.toolchain.compiler, commands):
        outdate(command.output)
    _set_values(recipe, tree, own)


def _using_the_marker(compiler: str, commands: list[CompilerCommand]) -> Iterator[CompilerCommand]:
    """Yield the commands whose code the marker reaches, and one for each assertion that it reaches."""
    checked: set[bytes] = set()
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        reaches = pool.map(partial(_reach_in, compiler), commands)
        for done, (command, reach) in enumerate(zip(commands, reaches, strict=True)):
            report_progress(Step("Finding the files that use the sizes", done, len(commands)))
            if reach.is_code or not reach.assertions <= checked:
                checked |= reach.assertions
                yield command
    finally:
        pool.shutdown(cancel_futures=True)


def _note_path(recipe: Recipe) -> Path | None:
    """Return where the values of the first build are noted. That is inside ccache, to be pruned with it."""
    spec, directory = recipe.spec, ccache_directory()
    if directory is None or _UNSUITABLE_OPTIONS.search(
        " ".join([*spec.configure, *spec.meson, *spec.cflags])
    ):
        return None
    return directory / "pagelab-sizes" / f"{recipe.key_for_all_sizes}.json"


def _headers(recipe: Recipe, tree: Path) -> list[Path]:
    return list(filter(Path.exists, (tree / recipe.system.CONFIG_HEADER, tree / ABI_HEADER)))


def _values(recipe: Recipe, tree: Path) -> dict[str, str]:
    text = b"\n".join(header.read_bytes() for header in _headers(recipe, tree))
    return {name.decode(): os.fsdecode(value) for name, value in _DEFINITION.findall(text)}


def _set_values(recipe: Recipe, tree: Path, values: Mapping[str, str]) -> None:
    """Change the headers but not their times, so that make does not see the change."""

    def definition(match: re.Match[bytes]) -> bytes:
        return match[0][: match.start(2) - match.start()] + os.fsencode(values[match[1].decode()])

    for header in _headers(recipe, tree):
        before = header.stat()
        header.write_bytes(_DEFINITION.sub(definition, header.read_bytes()))
        os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))


def _reach_in(compiler: str, command: CompilerCommand) -> Reach:
    arguments = [word for word in command.without("-o", "-MF", "-MQ", "-MT") if word not in _DEPENDENCY_FLAGS]
    preprocess = [shutil.which(compiler) or compiler, *arguments, "-E", "-P", "-w"]
    done = run_process(preprocess, cwd=command.directory, env=build_environment(), capture_output=True)
    # The marker is not a valid token, so the preprocessor fails where an #if or a ## depends on it.
    return Reach(is_code=True) if done.returncode else reach_of_marker(done.stdout)
