"""Turn a recipe into an installed tree, and keep the server's objects for relinking."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.base.units import exact_size
from pagelab.build.compile.commands import KnownCommands
from pagelab.build.compile.make import PREFIX, BuildLog, ToolKilled, outdate
from pagelab.build.compile.recipe import Recipe
from pagelab.build.compile.sharing.sizes import borrow_objects, offer_objects
from pagelab.build.compile.shortcut import Shortcut, find_shortcut
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.compile.tree import BuildTree, open_tree
from pagelab.build.compile.wrapper import CompilerCommand, wrap_compiler
from pagelab.build.layouts.objects import keep_server_objects
from pagelab.errors import BuildFailed
from pagelab.progress import Notice, Step, report_progress

# Code in these places goes into no static library.
_SERVER_CODE = re.compile(r"(src/backend|src/pl|contrib)/.*\.c")


def compile_recipe(recipe: Recipe, work: Path) -> Path:
    """Compile a recipe, and return the installed tree, which is inside `work`."""
    subject = f"PostgreSQL {recipe.checked_version()} with {exact_size(recipe.spec.block_size)} blocks"
    with open_tree(recipe, work) as tree:
        tree.update(recipe)
        compilation = _Compilation(recipe, tree, BuildLog(recipe.key, subject, build_environment()))
        if tree.is_new:
            notice = f"Building {subject}. This happens once and can take minutes."
            report_progress(Notice(f"{notice} Log: {compilation.log.path}"))
            compilation.configure()
        try:
            compilation.build()
        except BuildFailed as error:
            if not isinstance(error, ToolKilled):  # After a compiler's error, no file is half written.
                tree.settle(is_built=False)
            raise
        if link := compilation.known.server_link:
            keep_server_objects(recipe, link, tree.directory / "stripped")
        tree.settle(is_built=True)
        offer_objects(recipe, tree.source)
        if not tree.is_kept:
            return compilation.install
        return Path(shutil.copytree(compilation.install, work / "pgsql", True, copy_function=_share_or_copy))


class _Compilation:
    def __init__(self, recipe: Recipe, tree: BuildTree, log: BuildLog) -> None:
        self._recipe, self._tree, self.log = recipe, tree, log
        self._stage = tree.directory / "stage"
        self.install = Path(f"{self._stage}{PREFIX}")
        self.known = KnownCommands(tree.directory / "commands.json")
        self._wrapper, self._environment = wrap_compiler(
            recipe.toolchain.compiler, tree.source, log.environment, uses_meson=recipe.spec.uses_meson
        )

    def configure(self) -> None:
        recipe, source = self._recipe, self._tree.source
        recipe.system.configure(source, recipe.spec, recipe.toolchain, self.log)
        borrow_objects(recipe, source, self._compile)

    def build(self) -> None:
        recipe = self._recipe
        if not recipe.spec.uses_meson:
            if shortcut := self._shortcut():
                report_progress(Step("Compiling"))
                self.log.environment = self._environment
                shortcut.take(recipe.toolchain.compiler_name, self.log)
                return
            # The makefiles do not link a program again when only a static library has changed.
            for link in self.known.links:
                outdate(link.output)
            remove_tree(self._stage)
        self._compile()
        report_progress(Step("Installing"))
        recipe.system.install(self._tree.source, recipe.toolchain, self.log, self._stage)

    def _shortcut(self) -> Shortcut | None:
        edited = self._tree.unbuilt
        if edited is None or not all(map(_SERVER_CODE.fullmatch, edited)) or not self.install.exists():
            return None
        return find_shortcut([self._tree.source / name for name in edited], self.known, self.install)

    def _compile(self) -> list[CompilerCommand]:
        self.log.environment = self._environment
        try:
            self._recipe.system.compile_all(self._tree.source, self._recipe.toolchain, self.log)
        finally:
            commands = self._wrapper.take_commands()
            self.known.add(commands)
        return commands


def _share_or_copy(source: str, target: str) -> None:
    """Let a tree's builds share the programs and libraries that did not change. Nobody edits those."""
    if os.access(source, os.X_OK) or source.endswith(".a"):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
