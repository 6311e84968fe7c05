"""Compile an extension for one build, and check the result before anything in the build changes."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import remove_tree
from pagelab.build.compile.make import RELATIVE_RPATH, suits_make
from pagelab.build.extensions.compiling import Extension, compile_extension
from pagelab.build.extensions.kept import Record
from pagelab.errors import Refused
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build


class Staged(NamedTuple):
    """An extension that has been compiled for a build, and is ready to be copied into it."""

    build: Build
    extension: Extension
    files: Path
    record: Record


def stage(build: Build, extension: Extension, work: Path) -> Staged:
    work.mkdir()
    install = Path(build.directory).resolve()
    if not suits_make(install):
        install = Path(shutil.copytree(install, work / "pgsql", symlinks=True))
    relocatable = extension._replace(variables=(RELATIVE_RPATH, *extension.variables))
    everything = compile_extension(relocatable, install / "bin", work)
    remove_tree(work / "source")
    files = Path(f"{everything}{install}")
    paths = sorted(path for path in everything.rglob("*") if path.is_symlink() or not path.is_dir())
    inside = [path for path in paths if path.is_relative_to(files)]
    stray = next(
        (f'"/{path.relative_to(everything)}"' for path in paths if not path.is_relative_to(files)), ""
    )
    if not inside:
        raise Refused(
            f'extension "{extension.name}" installed nothing into build {build.name}',
            detail=stray and f"It wants to install {stray}.",
            hint="It must use PGXS, or take its directories from pg_config.",
        )
    if stray:
        report_progress(Notice(f"Leaving out what {extension.name} puts outside the build, such as {stray}."))
    _require_abi_tag(build, [path for path in inside if path.suffix == ".so" and path.is_file()])
    record = Record(
        extension.variables,
        extension.is_in_spec,
        sorted(path.name for path in inside if path.suffix in (".so", ".control")),
        extension.options,
        extension.version,
        extension.source.description,
        [str(path.relative_to(files)) for path in inside],
    )
    return Staged(build, extension, files, record)


def _require_abi_tag(build: Build, libraries: list[Path]) -> None:
    """Refuse a module that was shipped compiled, or whose build system found another server's headers."""
    for header in Path(build.directory).glob("include/**/server/pg_config_manual.h"):
        tag = re.search(rb'#define\s+FMGR_ABI_EXTRA\s+"(.*)"', header.read_bytes())
        for library in libraries:
            content = library.read_bytes()
            if tag and b"Pg_magic_func\0" in content and tag[1] + b"\0" not in content:
                raise Refused(
                    f"{library.name} was not compiled against the headers of build {build.name}",
                    detail="It lacks the build's ABI tag, so the server would refuse to load it.",
                    hint="Give its source, and have it take its include directory from pg_config.",
                )
