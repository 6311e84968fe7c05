"""A script that stands in for the compiler on PATH, so that what it adds is not recorded in the build.

It calls ccache, hides the tree's own path from the programs, and notes down each command.
"""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import remove_tree
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold

_MESON_RPATH = "-Wl,-rpath,$ORIGIN/../lib"
_END_OF_COMMAND = "pagelab-end-of-command"
_SCRIPT = """#!/bin/sh
printf '%s\\0' "$PWD" "$@" {end} >>{notes}/$$
case " $* " in
*" -c "* | *" -E "*) exec {compile} "$@" ;;
*) exec {link} "$@" ;;
esac
"""


class CompilerCommand(NamedTuple):
    directory: str
    arguments: list[str]

    @property
    def output(self) -> Path:
        if "-o" in self.arguments:
            name = self.arguments[self.arguments.index("-o") + 1]
        else:
            name = next((f"{Path(word).stem}.o" for word in self.arguments if word.endswith(".c")), "a.out")
        return self._path(name)

    @property
    def objects(self) -> set[Path]:
        return {self._path(word) for word in self.without("-o") if word.endswith(".o")}

    @property
    def is_compile(self) -> bool:
        return "-c" in self.arguments

    @property
    def is_link(self) -> bool:
        return not self.is_compile and any(word.endswith(".o") for word in self.arguments)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(os.path.join(self.directory, name)))

    def without(self, *options: str) -> list[str]:
        """Return the arguments but for these options and their values."""
        pairs = zip(["", *self.arguments], self.arguments, strict=False)
        return [word for previous, word in pairs if previous not in options and word not in options]


class CompilerWrapper:
    def __init__(self, script: Path, *, compile_command: Sequence[str], link_command: Sequence[str]) -> None:
        self.script = script
        self._notes = script.parent / "commands"
        remove_tree(script.parent)
        self._notes.mkdir(parents=True)
        commands = {"compile": shlex.join(compile_command), "link": shlex.join(link_command)}
        text = _SCRIPT.format(end=_END_OF_COMMAND, notes=shlex.quote(str(self._notes)), **commands)
        script.write_bytes(os.fsencode(text))
        script.chmod(0o755)

    def take_commands(self) -> list[CompilerCommand]:
        """Return the commands that were run since the last call, the oldest first."""
        commands = []
        for path in sorted(self._notes.iterdir(), key=lambda path: path.stat().st_mtime_ns):
            for note in os.fsdecode(path.read_bytes()).split(f"\0{_END_OF_COMMAND}\0")[:-1]:
                directory, *arguments = note.split("\0")
                commands.append(CompilerCommand(directory, arguments))
            path.unlink()
        return commands


def ccache_directory() -> Path | None:
    """Return the directory of pagelab's ccache, or None if ccache is not installed."""
    directory = Path(cache_directory(), "ccache")
    hold(directory)
    return directory if shutil.which("ccache") else None


def wrap_compiler(
    compiler: str, tree: Path, environment: dict[str, str], *, uses_meson: bool
) -> tuple[CompilerWrapper, dict[str, str]]:
    """Write the wrapper for a PostgreSQL tree. Return it, and the environment in which it is used."""
    # meson gives flex absolute paths, which also reach the scanners' code through __FILE__.
    mapping = "-ffile-prefix-map" if uses_meson else "-fdebug-prefix-map"
    command = [shutil.which(compiler) or compiler, f"{mapping}={tree}=postgresql"]
    caching = {}
    if directory := ccache_directory():
        # In depend mode a miss costs no extra run of the preprocessor. Nothing else writes to the tree,
        # so its recently modified files are safe to cache.
        caching = {
            "CCACHE_DIR": str(directory),
            "CCACHE_DEPEND": "1",
            "CCACHE_SLOPPINESS": "include_file_mtime,include_file_ctime,locale",
        }
    wrapper = CompilerWrapper(
        tree.with_name("wrapper") / Path(compiler).name,
        compile_command=[*(["ccache"] if caching else []), *command, "-MD"],
        link_command=[*command, _MESON_RPATH] if uses_meson else command,
    )
    path = f"{wrapper.script.parent}:{environment.get('PATH', os.defpath)}"
    return wrapper, caching | environment | {"PATH": path}
