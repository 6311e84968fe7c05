"""The two ways to build PostgreSQL. Each is a module with the names of `BuildSystem`."""

from pathlib import Path
from typing import Protocol

from pagelab.build.compile.make import BuildLog
from pagelab.build.compile.systems import autoconf, meson
from pagelab.build.compile.toolchain import Toolchain
from pagelab.build.spec import Spec


class BuildSystem(Protocol):
    TOOLS: tuple[str, ...]
    CONFIG_HEADER: str  # The path of pg_config.h in a configured tree.

    def configure_command(self, spec: Spec, toolchain: Toolchain) -> list[str]: ...

    def configure(self, tree: Path, spec: Spec, toolchain: Toolchain, log: BuildLog) -> None: ...

    def compile_all(self, tree: Path, toolchain: Toolchain, log: BuildLog) -> None: ...

    def install(self, tree: Path, toolchain: Toolchain, log: BuildLog, stage: Path) -> None: ...


def build_system(spec: Spec) -> BuildSystem:
    return meson if spec.uses_meson else autoconf
