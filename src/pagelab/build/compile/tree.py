"""The tree in which PostgreSQL is compiled. For source that people edit, it is kept from build to build.

A kept tree must give what a clean one would. So it is only brought up to date after changes that make and
ninja are known to follow. After any other change, and after a build that was killed, it starts anew, and
ccache saves most of the work.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path

from pagelab.base.files import remove_tree, write_json
from pagelab.base.home import cache_directory
from pagelab.base.in_use import claimed, hold
from pagelab.base.scratch import locked
from pagelab.build.compile.make import suits_make, work_directory
from pagelab.build.compile.recipe import ABI_HEADER, Recipe, tag_abi
from pagelab.build.sources.trees import copy_files, file_digests
from pagelab.progress import Notice, report_progress

_MOST_KEPT_TREES = 6
_STATE = "state.json"  # It exists only while the tree can be trusted.
_STATE_VERSION = 1
_NOT_BUILT = re.compile(
    r"doc/.*\.(sgml|svg)|.*/(expected/.*\.out|specs/.*\.spec|sql/.*\.sql|t/.*\.pl)"
    r"|.*(\.md|_schedule|README[^/]*|typedefs\.list)"
)
_FOLLOWED = re.compile(r".*\.(c|cpp|h|y|l|dat|txt|sql|control|sample)")


class BuildTree:
    def __init__(self, directory: Path, *, is_kept: bool) -> None:
        self.directory, self.is_kept = directory, is_kept
        self.source = directory / "postgresql"
        self.is_new = True
        # The files that matter and have changed since the last whole build. None if there has been none.
        self.unbuilt: list[str] | None = None
        self._files: Mapping[str, str] = {}

    def update(self, recipe: Recipe) -> None:
        """Make the tree's source that of the recipe. It is not trusted again until `settle`."""
        if not self.is_kept:
            self.directory.mkdir()
            recipe.prepare_tree(self.source)
            return
        path = self.directory / _STATE
        state = json.loads(path.read_text()) if path.exists() else {}
        before = state["files"] if state.get("format_version") == _STATE_VERSION else {}
        with _files_of(recipe) as (root, self._files):
            path.unlink(missing_ok=True)
            changed = [name for name in {*before, *self._files} if before.get(name) != self._files.get(name)]
            # A directory that was built in place may change anything that is generated.
            can_follow = before and "config.status" not in self._files
            self.is_new = not (can_follow and all(self._follows(name, before) for name in changed))
            if self.is_new:
                remove_tree(self.directory)
                copy_files(root, self.source, self._files)
            else:
                self._copy_changes(root, changed)
                if state["unbuilt"] is not None:
                    self.unbuilt = sorted({*state["unbuilt"], *filterfalse(_NOT_BUILT.fullmatch, changed)})
        if self.is_new or ABI_HEADER in changed:
            tag_abi(self.source, recipe.spec.block_size)

    def settle(self, *, is_built: bool) -> None:
        """Record that the tree is configured, and that whatever was compiled in it is whole."""
        if self.is_kept:
            state = {"files": self._files, "unbuilt": [] if is_built else self.unbuilt}
            write_json(self.directory / _STATE, {"format_version": _STATE_VERSION, **state})

    def _follows(self, name: str, before: Mapping[str, str]) -> bool:
        if name not in before and os.path.lexists(self.source / name):
            return False  # It replaces a file that the build generates.
        return bool(_NOT_BUILT.fullmatch(name) or (name in self._files and _FOLLOWED.fullmatch(name)))

    def _copy_changes(self, root: Path, changed: list[str]) -> None:
        for name in changed:
            (self.source / name).unlink(missing_ok=True)
            if name in self._files:
                copy_files(root, self.source, {name: self._files[name]})
                (self.source / name).touch()  # An edit that is undone may bring back an old time.


@contextmanager
def open_tree(recipe: Recipe, work: Path) -> Iterator[BuildTree]:
    """Yield the recipe's kept tree, or a tree inside `work` for a release that is built only once."""
    trees = Path(cache_directory(), "trees")
    if not (recipe.is_edited and suits_make(trees)):
        yield BuildTree(work / "tree", is_kept=False)
        return
    directory = trees / recipe.tree_key
    hold(directory)
    waiting = Notice("Another pagelab is building from the same source; waiting for it.")
    with locked(directory.with_suffix(".lock"), lambda: report_progress(waiting)):
        if not directory.exists():
            _remove_oldest(trees)
        yield BuildTree(directory.resolve(), is_kept=True)


def _remove_oldest(trees: Path) -> None:
    newest_first = sorted(trees.glob("*/"), key=os.path.getmtime, reverse=True)
    for directory in newest_first[_MOST_KEPT_TREES - 1 :]:
        with claimed(directory) as is_unused:
            if is_unused:
                (directory / _STATE).unlink(missing_ok=True)
                shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _files_of(recipe: Recipe) -> Iterator[tuple[Path, Mapping[str, str]]]:
    """Yield a directory that holds the patched source, and the digest of each of its files."""
    if recipe.source.directory and not recipe.patches:
        yield recipe.source.directory, recipe.source.digests
        return
    with work_directory() as work:
        recipe.copy_patched(root := work / "postgresql")
        names = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
        yield root, file_digests(root, names)
