"""Keep the object files of a link in the cache, with its command, so that it can be done again."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from pagelab.base.files import remove_tree, write_json
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import run_process
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.recipe import Recipe
from pagelab.build.compile.wrapper import CompilerCommand

LINK_COMMAND = "link.json"
FUNCTIONS = "functions.json"  # The names of the sections, if each function has its own.
FUNCTION_SECTIONS = "-ffunction-sections"

_THIN_ARCHIVE = b"!<thin>\n"  # meson makes these. They hold only the paths of their members.


def objects_directory(key: str) -> Path:
    return Path(cache_directory()) / "objects" / key


def libraries_directory(key: str) -> Path:
    """Return the directory that has the objects of each library that a build's extensions have added."""
    return objects_directory(f"{key}-libraries")


def has_objects(key: str) -> bool:
    """Tell whether a build's object files are in the cache, and protect them from pruning."""
    if key:
        hold(objects_directory(key))
    return bool(key) and (objects_directory(key) / LINK_COMMAND).exists()


def can_be_repeated(link: CompilerCommand) -> bool:
    """With link-time optimization, every relink would compile the code again."""
    return not any(word.startswith(("-flto", "@")) for word in link.arguments)


def keep_server_objects(recipe: Recipe, link: CompilerCommand, stripped: Path) -> None:
    """Cache the server's objects. `stripped` has those of the tree's last build, most of which still hold."""
    if not can_be_repeated(link):
        return
    key = recipe.key
    hold(objects_directory(key))
    command = copy_inputs(recipe.toolchain.compiler, link, stripped)
    with scratch_directory(objects_directory(key).parent) as scratch:
        (kept := scratch / "objects").mkdir()
        can_link = stripped.stat().st_dev == kept.stat().st_dev
        for name in set(command).intersection(os.listdir(stripped)):
            (os.link if can_link else shutil.copyfile)(stripped / name, kept / name)
        write_link(kept, command, lists_functions=FUNCTION_SECTIONS in recipe.spec.compiler_flags)
        remove_tree(objects_directory(key))
        kept.rename(objects_directory(key))


def write_link(kept: Path, command: list[str], *, lists_functions: bool) -> None:
    if lists_functions and shutil.which("readelf"):
        objects = [word for word in command if word.endswith(".o")]
        sections = run_process(["readelf", "-SW", *objects], cwd=kept, capture_output=True, text=True).stdout
        # The linker keeps cold code and start-up code apart from the rest, and so should a shuffle.
        names = re.findall(r"\] (\.text\.(?!unlikely\b|startup\b|exit\b)\S+)", sections)
        write_json(kept / FUNCTIONS, sorted(set(names)))
    write_json(kept / LINK_COMMAND, command)


def copy_inputs(compiler: str, link: CompilerCommand, target: Path) -> list[str]:
    """Bring the copies of a link's inputs up to date. Return the command that links them, without its -o.

    They are stripped of debug data, which makes relinking far faster.
    """
    target.mkdir(parents=True, exist_ok=True)
    arguments = link.without("-o")
    inputs = {word: Path(link.directory, word) for word in arguments if word.endswith((".o", ".a"))}
    inputs = {word: path for word, path in inputs.items() if path.is_file()}
    names = {word: f"{number}-{path.name}" for number, (word, path) in enumerate(inputs.items())}
    stale = {
        names[word]: path for word, path in inputs.items() if not _is_current(target / names[word], path)
    }
    for name, path in stale.items():
        (target / name).unlink(missing_ok=True)  # An earlier build shares this file.
        _copy_input(path, target / name)
    _strip(stale, target)
    for name, path in stale.items():
        os.utime(target / name, ns=(0, path.stat().st_mtime_ns))
    return [compiler, *(names.get(word, word) for word in arguments)]


def _is_current(copy: Path, original: Path) -> bool:
    return copy.exists() and copy.stat().st_mtime_ns == original.stat().st_mtime_ns


def _copy_input(original: Path, copy: Path) -> None:
    with original.open("rb") as file:
        is_thin = file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE
    if is_thin:
        members = run_process(["ar", "t", original], capture_output=True, text=True, check=True).stdout
        run_process(["ar", "qcsD", copy, *members.splitlines()], capture_output=True, check=True)
    else:
        shutil.copyfile(original, copy)


def _strip(names: Iterable[str], directory: Path) -> None:
    if (names := list(names)) and shutil.which("strip"):
        run_process(["strip", "--strip-debug", *names], cwd=directory, capture_output=True)
