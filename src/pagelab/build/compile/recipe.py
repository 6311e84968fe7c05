"""Everything that decides what a build's binaries will be, settled before anything is compiled."""

import os
import platform
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pagelab.base.cpu import LEVELS, instruction_flags
from pagelab.base.files import digest_of
from pagelab.base.units import GB, KB
from pagelab.build.compile.systems import BuildSystem, build_system
from pagelab.build.compile.toolchain import SEARCH_VARIABLES, Toolchain, find_toolchain
from pagelab.build.sources.patches import Patch, apply_patch, read_patches
from pagelab.build.sources.releases import choose_release
from pagelab.build.sources.trees import Source, release_source, source_version, user_source
from pagelab.build.spec import Spec, flag_words, split_revision
from pagelab.errors import Refused
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES
from pagelab.pgdata.majors import READABLE_MAJORS, major_version

ABI_HEADER = "src/include/pg_config_manual.h"


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    source: Source
    patches: list[Patch]
    toolchain: Toolchain

    @property
    def key(self) -> str:
        patches = [patch.digest for patch in self.patches]
        return digest_of([self.source.identity, patches, self.configure_command(), self._machine()])

    @property
    def tree_key(self) -> str:
        """Return a digest that stays the same through edits, patches and the commits of one repository."""
        place = split_revision(self.spec.source)[0] or self.source.identity
        return digest_of([place, self.configure_command(), self._machine()])

    @property
    def key_for_all_sizes(self) -> str:
        block, segment = DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES
        standard = replace(self.spec, block_size=block, wal_block_size=block, segment_bytes=segment)
        return replace(self, spec=standard).tree_key

    @property
    def is_edited(self) -> bool:
        """Tell whether the source is one that people change and build again, unlike a bare release."""
        return bool(self.patches or (self.spec.source and not os.path.isfile(self.spec.source)))

    @property
    def system(self) -> BuildSystem:
        return build_system(self.spec)

    @property
    def cpu_flags(self) -> list[str]:
        is_native = any(word.endswith("=native") for word in self.spec.compiler_flags)
        return list(instruction_flags() if is_native else LEVELS.get(self.spec.cpu, ()))

    def configure_command(self) -> list[str]:
        return self.system.configure_command(self.spec, self.toolchain)

    def checked_version(self) -> str:
        """Return the source's version, after checking that it can be built as the SPEC asks."""
        version = source_version(self.source)
        major = version_numbers(version)[0]
        if self.spec.pg and self.spec.pg not in (version, str(major)):
            raise Refused(f"the source is PostgreSQL {version}, not {self.spec.pg}", hint="Leave pg= out.")
        if major < (oldest := READABLE_MAJORS[0]):
            raise Refused(f"pagelab does not build PostgreSQL {version}", hint=f"Use {oldest} or later.")
        if self.spec.segment_bytes % GB and not major_version(major).has_segments_under_a_gigabyte:
            raise Refused(f"PostgreSQL {major} counts segments in whole gigabytes", hint="Try segment=1GB.")
        if self.spec.uses_meson and not major_version(major).builds_with_meson:
            raise Refused(f"PostgreSQL {major} cannot be built with meson", hint="Use build=autoconf.")
        return version

    def copy_patched(self, tree: Path) -> None:
        self.checked_version()
        self.source.copy_to(tree)
        for patch in self.patches:
            apply_patch(patch, tree, self.source.description)

    def prepare_tree(self, tree: Path) -> None:
        """Copy the source as it is compiled: with its patches and its ABI tag."""
        self.copy_patched(tree)
        tag_abi(tree, self.spec.block_size)

    def _machine(self) -> list[object]:
        search_paths = [os.environ.get(name) for name in SEARCH_VARIABLES if name != "LD_LIBRARY_PATH"]
        return [platform.machine(), asdict(self.toolchain), search_paths, self.cpu_flags]


def make_recipe(spec: Spec, *, update: bool = False) -> Recipe:
    toolchain = find_toolchain(spec.cc, build_system(spec).TOOLS)
    patches = [patch for location in spec.patches for patch in read_patches(location)]
    if spec.source:
        return Recipe(spec, user_source(spec.source), patches, toolchain)
    version = choose_release(spec.pg, update=update)
    named = replace(spec, pg=spec.pg or version.partition(".")[0])
    return Recipe(named, release_source(version), patches, toolchain)


def lineage_of(spec: Spec, source: Source | None, patches: list[Patch]) -> str:
    """Return a digest of what makes a build special, or "" for a plain one.

    Builds that differ only in their sizes, minor release, CPU level or default toolchain share a lineage.
    """
    special = [
        source.identity if source and spec.source else "",
        [patch.digest for patch in patches],
        "" if spec.cpu in LEVELS else spec.cpu,
        spec.cc,
        *map(flag_words, (spec.cflags, spec.ldflags, spec.configure)),
        spec.assertions,
        *(["meson", flag_words(spec.meson)] if spec.uses_meson else []),
    ]
    return digest_of(special) if any(special) else ""


def version_numbers(version: str) -> tuple[int, int]:
    """Return the major and the minor number. A development or beta version has minor -1."""
    match = re.match(r"(\d+)(?:\.(\d+))?", version)
    assert match, version
    return int(match[1]), int(match[2] or -1)


def tag_abi(tree: Path, block_size: int) -> None:
    """Put the block size into the ABI tag, so that the server refuses a library built for another size."""
    if block_size == DEFAULT_BLOCK_SIZE:
        return
    header = tree / ABI_HEADER
    tag = f'#define FMGR_ABI_EXTRA "PostgreSQL, {block_size // KB} kB blocks"'.encode()
    text, count = re.subn(rb"(?m)^#define\s+FMGR_ABI_EXTRA\b.*", tag, header.read_bytes())
    if count != 1:
        raise Refused(
            "this source has no FMGR_ABI_EXTRA in pg_config_manual.h",
            detail="Without it the server would load libraries that were built for another block size.",
            hint="Use a newer revision, or 8 kB blocks.",
        )
    header.write_bytes(text)
