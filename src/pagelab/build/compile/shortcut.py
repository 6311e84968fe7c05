"""After an edit to .c files of the server or its libraries, repeat just the commands that they went into.

A recursive make takes several seconds to find that nothing else has changed, and as long again to install.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pagelab.build.compile.commands import KnownCommands
from pagelab.build.compile.make import BuildLog
from pagelab.build.compile.wrapper import CompilerCommand

_MOST_FILES = 6  # For more, a parallel make is as fast.


class Shortcut:
    """The commands to repeat, and where the files that they link are installed."""

    def __init__(self, compiles: list[CompilerCommand], links: dict[Path, CompilerCommand]) -> None:
        self._compiles, self._links = compiles, links

    def take(self, compiler: str, log: BuildLog) -> None:
        for command in (*self._compiles, *self._links.values()):
            log.run([compiler, *command.arguments], Path(command.directory))
        for installed, link in self._links.items():
            mode = installed.stat().st_mode
            installed.unlink()  # An earlier build shares this file.
            shutil.copyfile(link.output, installed).chmod(mode)


def find_shortcut(edited: Sequence[Path], known: KnownCommands, install: Path) -> Shortcut | None:
    """Return None unless each file goes only into objects that are linked straight into installed files."""
    if len(edited) > _MOST_FILES or (install / "lib/bitcode").exists():
        return None
    # A file may also be compiled through a link in another directory, or be included by another file.
    names = [os.fsencode(path.name) for path in edited]
    used, reached = {}, set()
    for command in known.compiles:
        if inputs := _inputs_named(command, names).intersection(edited):
            used[command.output] = command
            reached |= inputs
    if reached != set(edited):
        return None
    links, linked = {}, set()
    for link in known.links:
        if objects := used.keys() & link.objects:
            installed = [install / part / link.output.name for part in ("bin", "lib")]
            if len(installed := list(filter(os.path.isfile, installed))) != 1:
                return None
            links[installed[0]] = link
            linked |= objects
    return Shortcut(list(used.values()), links) if linked == used.keys() else None


def _inputs_named(command: CompilerCommand, names: list[bytes]) -> set[Path]:
    """Return the real paths of the files with these names that went into an object."""
    path = command.output.with_suffix(".d")
    listing = path.read_bytes() if path.exists() else b""  # A file of assembly code has no such list.
    if not any(name in listing for name in names):
        return set()
    words = (word for word in listing.split() if os.path.basename(word) in names)
    return {Path(command.directory, os.fsdecode(word)).resolve() for word in words}
