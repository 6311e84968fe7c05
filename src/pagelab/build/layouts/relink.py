"""Link a build's server again with its objects in another order: the same code in another layout."""

import json
import random
import shutil
import subprocess
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree
from pagelab.base.processes import last_lines, start_process
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.layouts.objects import LINK_COMMAND, objects_directory
from pagelab.errors import BuildFailed


class Relinking:
    """Make `target` a copy of `install` whose server has another code layout. Several can run at once."""

    def __init__(self, key: str, install: Path, target: Path, seed: int, *, own_linker: bool = False) -> None:
        directory = objects_directory(key)
        command: list[str] = json.loads((directory / LINK_COMMAND).read_text())
        objects = [word for word in command if word.endswith(".o")]
        random.Random(seed).shuffle(objects)
        shuffled = [objects.pop() if word.endswith(".o") else word for word in command]
        # gold takes a third of the time, which leaves time for more rounds.
        linker = ["-fuse-ld=gold"] if not own_linker and shutil.which("ld.gold") else []

        remove_tree(target)
        self._bindir = make_public_directory(target / "bin")
        for name in ("lib", "share"):
            (target / name).symlink_to(install / name)
        self._process = start_process(
            [*shuffled, *linker, "-o", str(self._bindir / "postgres")],
            cwd=directory,
            env=build_environment(),
            stderr=subprocess.PIPE,
            text=True,
            umask=0o022,
            start_new_session=True,
        )

    def wait(self) -> Path:
        """Wait for the linker, and return the bin directory, which holds only the server."""
        errors = self._process.communicate()[1]
        if self._process.returncode != 0:
            raise BuildFailed(
                "cannot relink the server",
                detail=last_lines(errors),
                hint="Run `pagelab builds prune`; the objects will be made again.",
            )
        return self._bindir
