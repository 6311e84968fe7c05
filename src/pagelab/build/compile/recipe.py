"""Everything that decides what a build's binaries will be, settled before anything is compiled."""

import os
import platform
import re
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pagelab.base.cpu import LEVELS, instruction_flags
from pagelab.base.files import digest_of
from pagelab.base.units import GB, KB
from pagelab.build.compile.toolchain import SEARCH_VARIABLES, Toolchain, find_toolchain
from pagelab.build.sources.patches import Patch, apply_patch, read_patches
from pagelab.build.sources.releases import choose_release
from pagelab.build.sources.trees import Source, release_source, tree_version, user_source
from pagelab.build.spec import Spec, flag_words
from pagelab.errors import Refused
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES
from pagelab.pgdata.majors import READABLE_MAJORS, major_version

# Builds are relocatable, so one prefix serves all, and ccache sees the same headers in each.
PREFIX = "/usr/local/pgsql"


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    source: Source
    patches: list[Patch]
    toolchain: Toolchain

    @property
    def key(self) -> str:
        search_paths = [os.environ.get(name) for name in SEARCH_VARIABLES if name != "LD_LIBRARY_PATH"]
        patches = [patch.digest for patch in self.patches]
        machine = [platform.machine(), asdict(self.toolchain), search_paths, self.cpu_flags]
        return digest_of([self.source.identity, patches, self.configure_command(), machine])

    @property
    def cpu_flags(self) -> list[str]:
        is_native = any(word.endswith("=native") for word in self._cflags())
        return list(instruction_flags() if is_native else LEVELS.get(self.spec.cpu, ()))

    def configure_command(self) -> list[str]:
        spec = self.spec
        options = [f"--prefix={PREFIX}", "--enable-debug", f"--with-blocksize={spec.block_size // KB}"]
        if spec.wal_block_size != DEFAULT_BLOCK_SIZE:
            options.append(f"--with-wal-blocksize={spec.wal_block_size // KB}")
        if spec.segment_bytes % GB:
            options.append(f"--with-segsize-blocks={spec.segment_bytes // spec.block_size}")
        elif spec.segment_bytes != DEFAULT_SEGMENT_BYTES:
            options.append(f"--with-segsize={spec.segment_bytes // GB}")
        if spec.assertions:
            options.append("--enable-cassert")
        # An unknown option is a typo, and would otherwise be passed over with a warning.
        extra = ["--enable-option-checking=fatal", *flag_words(spec.configure)] if spec.configure else []
        variables = [f"CC={self.toolchain.compiler}", f"CFLAGS={shlex.join(self._cflags())}"]
        if spec.ldflags:
            variables.append(f"LDFLAGS={' '.join(spec.ldflags)}")
        libraries = self.toolchain.configure_options()
        # These two are on by default. Naming them would only change pg_config.h, and so defeat ccache.
        libraries = [option for option in libraries if option not in ("--with-readline", "--with-zlib")]
        return ["./configure", *options, *libraries, *extra, *variables]

    def prepare_tree(self, tree: Path) -> str:
        """Copy and patch the source, and return its version."""
        self.source.copy_to(tree)
        version = tree_version(tree, self.source.description)
        self._check_version(version)
        for patch in self.patches:
            apply_patch(patch, tree, self.source.description)
        if self.spec.block_size != DEFAULT_BLOCK_SIZE:
            _tag_abi(tree / "src/include/pg_config_manual.h", self.spec.block_size)
        return version

    def _cflags(self) -> list[str]:
        return ["-O2", *([f"-march={self.spec.cpu}"] if self.spec.cpu else []), *flag_words(self.spec.cflags)]

    def _check_version(self, version: str) -> None:
        major = version_numbers(version)[0]
        if self.spec.pg and self.spec.pg not in (version, str(major)):
            raise Refused(f"the source is PostgreSQL {version}, not {self.spec.pg}", hint="Leave pg= out.")
        if major < (oldest := READABLE_MAJORS[0]):
            raise Refused(f"pagelab does not build PostgreSQL {version}", hint=f"Use {oldest} or later.")
        if self.spec.segment_bytes % GB and not major_version(major).has_segments_under_a_gigabyte:
            raise Refused(f"PostgreSQL {major} counts segments in whole gigabytes", hint="Try segment=1GB.")


def make_recipe(spec: Spec, *, update: bool = False) -> Recipe:
    toolchain = find_toolchain(spec.cc)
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
    ]
    return digest_of(special) if any(special) else ""


def version_numbers(version: str) -> tuple[int, int]:
    """Return the major and the minor number. A development or beta version has minor -1."""
    match = re.match(r"(\d+)(?:\.(\d+))?", version)
    assert match, version
    return int(match[1]), int(match[2] or -1)


def _tag_abi(header: Path, block_size: int) -> None:
    """Put the block size into the ABI tag, so that the server refuses a library built for another size."""
    tag = f'#define FMGR_ABI_EXTRA "PostgreSQL, {block_size // KB} kB blocks"'.encode()
    text, count = re.subn(rb"(?m)^#define\s+FMGR_ABI_EXTRA\b.*", tag, header.read_bytes())
    if count != 1:
        raise Refused(
            "this source has no FMGR_ABI_EXTRA in pg_config_manual.h",
            detail="Without it the server would load libraries that were built for another block size.",
            hint="Use a newer revision, or 8 kB blocks.",
        )
    header.write_bytes(text)
