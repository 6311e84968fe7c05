"""The compiler's commands in a tree, by the file that each one makes."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from pagelab.base.files import write_json
from pagelab.build.compile.wrapper import CompilerCommand


class KnownCommands:
    def __init__(self, path: Path) -> None:
        self._path = path
        stored = json.loads(path.read_text()) if path.exists() else {}
        self._by_output = {output: CompilerCommand(*command) for output, command in stored.items()}

    def add(self, commands: Iterable[CompilerCommand]) -> None:
        self._by_output |= {str(each.output): each for each in commands if each.is_compile or each.is_link}
        write_json(self._path, self._by_output)

    @property
    def compiles(self) -> list[CompilerCommand]:
        return [command for command in self._by_output.values() if command.is_compile]

    @property
    def links(self) -> list[CompilerCommand]:
        return [command for command in self._by_output.values() if command.is_link]

    @property
    def server_link(self) -> CompilerCommand | None:
        server = os.path.join("src", "backend", "postgres")
        return next((link for link in self.links if link.output.match(server)), None)
