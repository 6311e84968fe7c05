"""Link a build's server and its extensions' libraries again, in a random order."""

import json
import random
import shutil
import subprocess
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree
from pagelab.base.processes import last_lines, start_process
from pagelab.build.compile.toolchain import build_environment
from pagelab.build.layouts.objects import FUNCTIONS, LINK_COMMAND, libraries_directory, objects_directory
from pagelab.errors import BuildFailed
from pagelab.registry.builds import Build

# Gaps between the functions give even a library with a single function many layouts.
_GAPS = 16
_GAP_BYTES = range(16, 1025, 16)


class Relinking:
    """Make `target` a copy of a build whose code has another layout. Several can run at once."""

    def __init__(self, build: Build, target: Path, seed: int, *, own_linker: bool = False) -> None:
        # gold takes a third of the time, which leaves time for more rounds. It can also order functions.
        self._uses_gold = not own_linker and shutil.which("ld.gold") is not None
        self._seed, self._target = seed, target
        install = Path(build.directory)
        remove_tree(target)
        self._bindir = make_public_directory(target / "bin")
        (target / "share").symlink_to(install / "share")
        self._links = [self._start(objects_directory(build.objects), self._bindir / "postgres")]
        libraries = {kept.name: kept for kept in libraries_directory(build.key).glob("*.so")}
        if not libraries:
            (target / "lib").symlink_to(install / "lib")
            return
        make_public_directory(target / "lib")
        for installed in (install / "lib").iterdir():
            if kept := libraries.get(installed.name):
                self._links.append(self._start(kept, target / "lib" / installed.name))
            else:
                (target / "lib" / installed.name).symlink_to(installed)

    def wait(self) -> Path:
        """Wait for the linkers, and return the bin directory, which holds only the server."""
        errors = [process.communicate()[1] for process in self._links]
        for process, printed in zip(self._links, errors, strict=True):
            if process.returncode != 0:
                raise BuildFailed(
                    "cannot relink the server",
                    detail=last_lines(printed),
                    hint="Run `pagelab builds prune`; the objects will be made again.",
                )
        return self._bindir

    def _start(self, kept: Path, output: Path) -> subprocess.Popen[str]:
        rng = random.Random(self._seed)
        command: list[str] = json.loads((kept / LINK_COMMAND).read_text())
        objects = [word for word in command if word.endswith(".o")]
        rng.shuffle(objects)
        compiler, *arguments = [objects.pop() if word.endswith(".o") else word for word in command]
        if (kept / FUNCTIONS).exists():
            arguments[:0] = self._order_functions(
                json.loads((kept / FUNCTIONS).read_text()), output.name, rng
            )
        linker = ["-fuse-ld=gold"] if self._uses_gold else []
        return start_process(
            [compiler, *arguments, *linker, "-o", str(output)],
            cwd=kept,
            env=build_environment(),
            stderr=subprocess.PIPE,
            text=True,
            umask=0o022,
            start_new_session=True,
        )

    def _order_functions(self, sections: list[str], name: str, rng: random.Random) -> list[str]:
        """Return the arguments that add the gaps and shuffle them with the functions.

        Without gold the gaps all come first, and so only shift the code.
        """
        gaps = {f".text.pagelab_gap_{number}": rng.choice(_GAP_BYTES) for number in range(_GAPS)}
        assembly = [f'.section {gap},"ax",%progbits\n.skip {size}\n' for gap, size in gaps.items()]
        gaps_file, order_file = self._target / f"{name}-gaps.s", self._target / f"{name}-order"
        gaps_file.write_text("".join(assembly) + '.section .note.GNU-stack,"",%progbits\n')
        if not self._uses_gold:
            return [str(gaps_file)]
        order = [*sections, *gaps]
        rng.shuffle(order)
        order_file.write_text("\n".join(order) + "\n")
        return [str(gaps_file), "-Xlinker", f"--section-ordering-file={order_file}"]
