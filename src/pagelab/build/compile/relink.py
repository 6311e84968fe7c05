"""Link a build's server again with its objects in another order: the same code in another layout."""

import json
import random
import shutil
import subprocess
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree, write_json
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import last_lines, run_process, start_process
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.toolchain import build_environment
from pagelab.errors import BuildFailed

_LINK_COMMAND = "link.json"


def objects_directory(key: str) -> Path:
    return Path(cache_directory()) / "objects" / key


def has_objects(key: str) -> bool:
    """Tell whether a build's object files are in the cache, and protect them from pruning."""
    if key:
        hold(objects_directory(key))
    return bool(key) and (objects_directory(key) / _LINK_COMMAND).exists()


def keep_objects(key: str, command: list[str], backend: Path) -> None:
    """Cache the object files of `command`, which links the server in `backend` and lacks its -o.

    They are stripped of debug data, which makes relinking far faster.
    """
    if any(word.startswith("-flto") for word in command):
        return  # With link-time optimization, every relink would compile the server again.
    hold(objects_directory(key))
    with scratch_directory(objects_directory(key).parent) as scratch:
        kept = scratch / "objects"
        kept.mkdir()
        inputs = [word for word in command if word.endswith((".o", ".a")) and (backend / word).is_file()]
        names = {word: f"{number}-{Path(word).name}" for number, word in enumerate(inputs)}
        for word, name in names.items():
            shutil.copyfile(backend / word, kept / name)
        if shutil.which("strip"):
            run_process(["strip", "--strip-debug", *names.values()], cwd=kept, capture_output=True)
        write_json(kept / _LINK_COMMAND, [names.get(word, word) for word in command])
        remove_tree(objects_directory(key))
        kept.rename(objects_directory(key))


class Relinking:
    """Make `target` a copy of `install` whose server has another code layout. Several can run at once."""

    def __init__(self, key: str, install: Path, target: Path, seed: int, *, own_linker: bool = False) -> None:
        directory = objects_directory(key)
        command: list[str] = json.loads((directory / _LINK_COMMAND).read_text())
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
