"""The text of a source line. A build keeps no tree, so its source is put together again on demand."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pagelab.errors import PagelabError
from pagelab.lab.variants import Variant
from pagelab.postgres.recipe import make_recipe
from pagelab.progress import silent

_BUILD_TREE = "postgresql/"  # How the debug data of our builds names the top of the source.
_LONGEST_LINE = 160


class Sources:
    def __init__(self, variant: Variant, scratch: Path) -> None:
        self._variant, self._scratch = variant, scratch

    @staticmethod
    def short_name(path: str) -> str:
        return path and _normal(path).removeprefix(_BUILD_TREE)

    def line(self, path: str, number: int, binary: Path) -> str:
        """Empty if the file is gone, was generated, or may have changed since `binary` was made."""
        with suppress(OSError, IndexError):
            if path and (file := self._find(_normal(path), binary)):
                text = file.read_bytes().split(b"\n")[number - 1].decode(errors="replace")
                return " ".join(text.split())[:_LONGEST_LINE]
        return ""

    def _find(self, path: str, binary: Path) -> Path | None:
        if path.startswith(_BUILD_TREE):
            return self._tree and self._tree / path.removeprefix(_BUILD_TREE)
        if os.path.isabs(path) and os.path.isfile(path):
            return Path(path) if os.path.getmtime(path) <= os.path.getmtime(binary) else None
        # An extension is compiled in a copy of its directory.
        for directory in map(Path, self._variant.spec.extensions):
            for file in sorted(directory.rglob("*"), key=lambda file: -len(file.parts)):
                if path.endswith(f"/{file.relative_to(directory)}"):
                    return file
        return None

    @cached_property
    def _tree(self) -> Path | None:
        build, tree = self._variant.install.build, self._scratch / _BUILD_TREE
        if build is None or self._variant.spec.stock:
            return None
        with suppress(PagelabError):
            recipe = make_recipe(self._variant.spec, silent)
            if recipe.key in (build.key, build.objects):
                self._scratch.mkdir()
                recipe.prepare_tree(tree, silent)
                return tree
        return None


def _normal(path: str) -> str:
    """Where the directory of compilation is relative, as ours are, addr2line may put it in front twice."""
    if path.startswith(_BUILD_TREE):
        path = _BUILD_TREE + f"/{path}".rpartition(f"/{_BUILD_TREE}")[2]
    return os.path.normpath(path)
