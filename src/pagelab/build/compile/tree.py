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
_STATE = "files.json"  # The digest of each source file. It exists only while the tree can be trusted.
_NOT_BUILT = re.compile(
    r"doc/.*\.(sgml|svg)|.*/(expected|specs|sql|t)/.*|.*(\.md|_schedule|README[^/]*|typedefs\.list)"
)
_FOLLOWED = re.compile(r".*\.(c|cpp|h|y|l|dat|txt|sql|control|sample)")


class BuildTree:
    def __init__(self, directory: Path, *, is_kept: bool) -> None:
        self.directory, self.is_kept = directory, is_kept
        self.source = directory / "postgresql"
        self.changed: list[str] | None = None  # The files that `update` changed, or None if the tree is new.
        self._files: Mapping[str, str] = {}

    def update(self, recipe: Recipe) -> None:
        """Make the tree's source that of the recipe. It is not trusted again until `settle`."""
        if not self.is_kept:
            recipe.prepare_tree(self.source)
            return
        state = self.directory / _STATE
        before = json.loads(state.read_text()) if state.exists() else {}
        with _files_of(recipe) as (root, self._files):
            state.unlink(missing_ok=True)
            changed = [name for name in {*before, *self._files} if before.get(name) != self._files.get(name)]
            if before and "config.status" not in self._files and all(self._follows(before, changed)):
                self.changed = changed
            else:
                remove_tree(self.directory)
                changed = list(self._files)
            for name in self.changed or ():
                (self.source / name).unlink(missing_ok=True)
            present = {name: self._files[name] for name in changed if name in self._files}
            copy_files(root, self.source, present)
        for name in present if self.changed else ():
            (self.source / name).touch()  # An edit that is undone may bring back an old time.
        if ABI_HEADER in changed:
            tag_abi(self.source, recipe.spec.block_size)

    def settle(self) -> None:
        """Record that the tree is configured, and that whatever was compiled in it is whole."""
        if self.is_kept:
            write_json(self.directory / _STATE, self._files)

    def _follows(self, before: Mapping[str, str], changed: list[str]) -> Iterator[bool]:
        for name in changed:
            is_removed = name not in self._files
            replaces_a_product = name not in before and os.path.lexists(self.source / name)
            is_followed = bool(_FOLLOWED.fullmatch(name)) and not is_removed
            yield (is_followed or bool(_NOT_BUILT.fullmatch(name))) and not replaces_a_product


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
