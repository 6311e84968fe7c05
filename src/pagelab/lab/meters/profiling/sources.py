"""Find the text of a source line. A build keeps no source tree, so the file is fetched and patched again."""

import os
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pagelab.build import Recipe, apply_patch, make_recipe
from pagelab.errors import PagelabError
from pagelab.lab.study.variants import Variant

_BUILD_TREE = "postgresql/"  # How the debug data of our builds names the top of the source.
_LONGEST_LINE = 160


class Sources:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._files: dict[str, list[bytes]] = {}

    @staticmethod
    def short_name(path: str) -> str:
        return path and _normal(path).removeprefix(_BUILD_TREE)

    def line(self, path: str, number: int, binary: Path) -> str:
        """Return the line, or "" if its file is gone, was generated, or may be newer than `binary`."""
        if path not in self._files:
            self._files[path] = []
            with suppress(OSError, PagelabError):
                self._files[path] = self._read(_normal(path), binary).split(b"\n")
        text = b"".join(self._files[path][number - 1 : number]).decode(errors="replace")
        return " ".join(text.split())[:_LONGEST_LINE]

    def _read(self, path: str, binary: Path) -> bytes:
        if path.startswith(_BUILD_TREE):
            return patched_file(self._recipe, path.removeprefix(_BUILD_TREE)) if self._recipe else b""
        if os.path.isabs(path) and os.path.isfile(path):
            return Path(path).read_bytes() if os.path.getmtime(path) <= os.path.getmtime(binary) else b""
        # An extension is compiled in a copy of its directory.
        for directory in map(Path, self._variant.spec.extensions):
            for file in sorted(directory.rglob("*"), key=lambda file: -len(file.parts)):
                if path.endswith(f"/{file.relative_to(directory)}"):
                    return file.read_bytes()
        return b""

    @cached_property
    def _recipe(self) -> Recipe | None:
        """Return the variant's recipe, or None if its source has changed since the build."""
        build = self._variant.install.build
        if build is None or self._variant.spec.stock:
            return None
        recipe = make_recipe(self._variant.spec)
        return recipe if recipe.key in (build.key, build.objects) else None


def patched_file(recipe: Recipe, name: str) -> bytes:
    """Patch this one file alone, since copying the whole source tree takes longer than a profile."""
    with tempfile.TemporaryDirectory() as tree:
        file = Path(tree, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError, PagelabError):  # A patch may create it.
            file.write_bytes(recipe.source.read(name))
        for patch in recipe.patches:
            if os.fsencode(name) in patch.text:
                with suppress(PagelabError):  # The patch fails on its other files, which are absent.
                    apply_patch(patch, Path(tree), recipe.source.description)
        return file.read_bytes()


def _normal(path: str) -> str:
    """Normalize a path from addr2line, which may repeat a relative compilation directory."""
    if path.startswith(_BUILD_TREE):
        path = _BUILD_TREE + f"/{path}".rpartition(f"/{_BUILD_TREE}")[2]
    return os.path.normpath(path)
