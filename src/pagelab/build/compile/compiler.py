"""Turn a recipe into an installed tree, and keep the server's objects for relinking."""

import json
import os
import re
from pathlib import Path

from pagelab.base.files import write_json
from pagelab.base.units import exact_size
from pagelab.build.compile.make import PREFIX, BuildLog, ToolKilled
from pagelab.build.compile.recipe import Recipe
from pagelab.build.compile.sharing.sizes import borrow_objects, offer_objects
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.compile.tree import BuildTree, open_tree
from pagelab.build.compile.wrapper import CompilerCommand, wrap_compiler
from pagelab.build.layouts.objects import keep_server_objects
from pagelab.errors import BuildFailed
from pagelab.progress import Notice, Step, report_progress

_MESON_RPATH = "-Wl,-rpath,$ORIGIN/../lib"
_LINKS = "links.json"  # The last command that linked each program and library of a tree.
# Code in these places is in no static library but the server's own.
_SERVER_CODE = re.compile(r"(src/backend|src/pl|contrib)/.*\.[cyl]")
_CODE = re.compile(r".*\.(c|cpp|h|y|l|dat|txt)")


def compile_recipe(recipe: Recipe, work: Path) -> Path:
    """Compile a recipe, and return the installed tree, which is inside `work`."""
    subject = f"PostgreSQL {recipe.checked_version()} with {exact_size(recipe.spec.block_size)} blocks"
    with open_tree(recipe, work) as tree:
        tree.update(recipe)
        compilation = _Compilation(recipe, tree, BuildLog(recipe.key, subject, build_environment()))
        if tree.changed is None:
            path = compilation.log.path
            report_progress(
                Notice(f"Building {subject}. This happens once and can take minutes. Log: {path}")
            )
            compilation.build_from_nothing()
        else:
            compilation.build_changes(tree.changed)
        report_progress(Step("Installing"))
        recipe.system.install(tree.source, recipe.toolchain, compilation.log, work / "stage")
        if link := compilation.server_link():
            keep_server_objects(recipe.key, recipe.toolchain.compiler, link, tree.directory / "stripped")
    return Path(f"{work / 'stage'}{PREFIX}")


class _Compilation:
    def __init__(self, recipe: Recipe, tree: BuildTree, log: BuildLog) -> None:
        self._recipe, self._tree, self.log = recipe, tree, log
        link_flags = [_MESON_RPATH] if recipe.spec.uses_meson else []
        self._wrapper, self._environment = wrap_compiler(
            recipe.toolchain.compiler, tree.source, log.environment, link_flags
        )
        links = tree.directory / _LINKS
        stored = json.loads(links.read_text()) if links.exists() else {}
        self._links = {output: CompilerCommand(*command) for output, command in stored.items()}

    def build_from_nothing(self) -> None:
        recipe, source = self._recipe, self._tree.source
        recipe.system.configure(source, recipe.spec, recipe.toolchain, self.log)
        if borrow_objects(recipe, source, self._compile):
            self._remove_linked_files()
        else:
            offer_objects(recipe, source)
        self._compile_and_settle()

    def build_changes(self, changed: list[str]) -> None:
        if any(_CODE.fullmatch(name) and not _SERVER_CODE.fullmatch(name) for name in changed):
            self._remove_linked_files()
        self._compile_and_settle()

    def server_link(self) -> CompilerCommand | None:
        servers = (link for output, link in self._links.items() if output.endswith("/src/backend/postgres"))
        return next(servers, None)

    def _remove_linked_files(self) -> None:
        """Have everything linked again. The makefiles do not do that when a static library has changed."""
        for output in () if self._recipe.spec.uses_meson else self._links:
            Path(output).unlink(missing_ok=True)

    def _compile_and_settle(self) -> None:
        try:
            self._compile()
        except BuildFailed as error:
            if not isinstance(
                error, ToolKilled
            ):  # After a compiler's error, make leaves no half-written file.
                self._tree.settle()
            raise
        self._tree.settle()

    def _compile(self) -> list[CompilerCommand]:
        self.log.environment = self._environment
        try:
            self._recipe.system.compile_all(self._tree.source, self._recipe.toolchain, self.log)
        finally:
            commands = self._wrapper.take_commands()
            self._links |= {
                os.path.normpath(each.output): each for each in commands if each.is_link and each.output
            }
            write_json(self._tree.directory / _LINKS, self._links)
        return commands
