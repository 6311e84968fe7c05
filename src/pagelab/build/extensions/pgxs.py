"""Install extensions. Each build gets its own, compiled for its headers and its processor level."""

import os
import re
import shutil
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import digest_of, make_public_directory, remove_tree
from pagelab.base.in_use import hold, holding
from pagelab.build.compile.make import RELATIVE_RPATH, suits_make, work_directory
from pagelab.build.extensions.compiling import Extension as Extension
from pagelab.build.extensions.compiling import check_option
from pagelab.build.extensions.compiling import compile_extension as compile_extension
from pagelab.build.extensions.cpu_flags import check_variable
from pagelab.build.extensions.kept import REPLACED, Kept, Record, changing_extensions, kept_in
from pagelab.build.extensions.origins import Origins
from pagelab.build.extensions.origins import extension_source as extension_source
from pagelab.build.spec import Spec, flag_words
from pagelab.errors import Refused
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import KEPT_EXTENSIONS, Build, list_builds

# Part of the key of whatever is cached with extensions in it. Raise it when they are compiled differently.
COMPILATION_VERSION = 2


class Staged(NamedTuple):
    """An extension that has been compiled for a build, and is ready to be copied into it."""

    build: Build
    extension: Extension
    files: Path
    record: Record


@holding()
def install_extension(
    sources: str | Path | Sequence[str | Path],
    builds: Iterable[Build] = (),
    variables: Sequence[str] = (),
    *,
    options: Sequence[str] = (),
    donor: Build | None = None,
    progress: Progress | None = None,
) -> list[Build]:
    """Build and install for `builds`, or for all that pagelab compiled. If one fails, none is changed."""
    texts = [os.fspath(one) for one in ([sources] if isinstance(sources, str | Path) else sources)]
    variables, options = tuple(map(check_variable, variables)), tuple(map(check_option, options))
    if options and len(texts) > 1:
        raise Refused("--option is for one extension", hint="Install that one with a command of its own.")
    with reporting_to(progress), work_directory() as work:
        origins = Origins(work, donor)
        for text in texts:
            origins.check(text)
        builds = list(builds)  # This may compile them, so it comes after the checks of the input.
        targets = _with_successors(builds) if builds else [one for one in list_builds() if not one.is_stock]
        if not targets:
            raise Refused("there is no build to install into", hint="Make one first: pagelab builds add 4k")
        for build in [*targets, *([donor] if donor else [])]:
            hold(Path(build.directory))
        found = [(build, origins.find(text, build.major)) for build in targets for text in texts]
        # Two names, such as postgis and postgis_topology, may lead to one source.
        jobs = {(build.directory, one.source.identity): (build, one) for build, one in found}
        ready = []
        for number, (build, extension) in enumerate(jobs.values()):
            report_progress(Step(f"Building {extension.name} for {build.name}", number, len(jobs)))
            choices = (*extension.variables, *variables), (*extension.options, *options)
            staged = stage(
                build, extension._replace(variables=choices[0], options=choices[1]), work / str(number)
            )
            if not _replaces_part_of_spec(staged):
                ready.append(staged)
            elif builds:
                raise Refused(
                    f"build {build.name} has its own copy of this extension, which its SPEC names",
                    hint="Give the new source in a SPEC, as extension=DIR. Nothing was changed.",
                )
            else:
                report_progress(Notice(f"Build {build.name} keeps the copy that its SPEC names."))
        with changing_extensions():
            for staged in ready:
                _install(staged)
    return [build for build in targets if any(staged.build == build for staged in ready)]


def extensions_of(spec: Spec) -> list[Extension]:
    if spec.make and not spec.extensions:
        raise Refused(
            f'SPEC "{spec}" has make= but no extension=',
            hint="make= is for extensions. For PostgreSQL itself, use cflags=, ldflags= or configure=.",
        )
    variables = tuple(map(check_variable, flag_words(spec.make)))
    return [
        Extension(Path(directory).name, extension_source(directory), variables, is_in_spec=True)
        for directory in spec.extensions
    ]


def extended_lineage(lineage: str, identities: list[str]) -> str:
    return digest_of([lineage, identities]) if identities else lineage


def add_extension(build: Build, extension: Extension) -> None:
    report_progress(Step(f"Building {extension.name}"))
    with work_directory() as work:
        staged = stage(build, extension, work / "extension")
        if extension.is_in_spec or not _replaces_part_of_spec(staged):
            _install(staged)


def inherit_extensions(new: Build) -> None:
    """Give a new build the extensions of its predecessors, whose clusters will move to it at restart."""
    predecessors = [one for one in list_builds() if (one.format, one.lineage) == (new.format, new.lineage)]
    present = new.extensions
    lacking = [kept for older in predecessors for kept in kept_in(older) if kept.name not in present]
    # Keep the order of installation, since two directories may hold versions of one extension.
    lacking.sort(key=lambda kept: kept.directory.stat().st_mtime_ns)
    latest = {kept.name: kept for kept in lacking}
    for kept in sorted(latest.values(), key=lacking.index):
        report_progress(Notice(f"Building the extension {kept.name}, which build {kept.build.name} has."))
        add_extension(new, kept.as_extension())


def overlay(files: Path, target: Path) -> None:
    """Copy files over `target` by renaming, so that a running server keeps the library it has mapped."""
    # The control files come last, so that a server never offers an extension whose files are missing.
    for path in sorted(files.rglob("*"), key=lambda path: path.suffix == ".control"):
        if path.is_symlink() or not path.is_dir():
            destination = target / path.relative_to(files)
            partial = make_public_directory(destination.parent) / f".{destination.name}.{os.getpid()}"
            shutil.copy2(path, partial, follow_symlinks=False)
            partial.replace(destination)


def stage(build: Build, extension: Extension, work: Path) -> Staged:
    """Compile for one build, and check the result."""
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


def _with_successors(builds: Sequence[Build]) -> list[Build]:
    """Add the builds that the same clusters would prefer: newer minor releases and higher CPU levels."""
    preferred_first = list_builds()
    targets = {build.directory: build for build in builds}
    for build in builds:
        for other in preferred_first:
            if other.directory == build.directory:
                break
            if (other.format, other.lineage) == (build.format, build.lineage) and other.runs_here:
                targets.setdefault(other.directory, other)
    return list(targets.values())


def _replaces_part_of_spec(staged: Staged) -> bool:
    return any(kept.record.is_in_spec and kept.overlaps(staged.record) for kept in kept_in(staged.build))


def _install(staged: Staged) -> None:
    """Keep the source first, so that an install that is killed can be listed, removed or repeated."""
    build, extension, files, record = staged
    others = kept_in(build)
    name = extension.name
    # A name such as "src" must not replace the source of another extension.
    namesakes = [kept for kept in others if kept.name == name and kept.record.libraries and record.libraries]
    if namesakes and not namesakes[0].overlaps(record):
        name = f"{name}-{Path(record.libraries[0]).stem}"
    earlier = [kept for kept in others if kept.name == name or _is_superseded(kept, record)]
    # The files of an earlier version stay, since databases that are not updated yet may need them.
    owned = {*record.files, *(file for kept in earlier for file in kept.record.files)}
    source = files.parent / f"{files.name}-kept"
    extension.source.copy_to(source)
    record._replace(files=sorted(owned)).write(source)
    _save_replaced(staged, others, earlier, source / REPLACED)
    incoming = Path(build.directory, ".incoming-extension")
    remove_tree(incoming)
    overlay(source, incoming)
    place = make_public_directory(Path(build.directory, KEPT_EXTENSIONS)) / name
    remove_tree(place)
    incoming.rename(place)
    overlay(files, Path(build.directory))
    for kept in earlier:
        if kept.name != name:
            remove_tree(kept.directory)


def _is_superseded(kept: Kept, record: Record) -> bool:
    """Tell whether a new extension has all the control files, or else all the libraries, of a kept one."""
    controls = [name for name in kept.record.libraries if name.endswith(".control")]
    return kept.overlaps(record) and set(controls or kept.record.libraries) <= set(record.libraries)


def _save_replaced(staged: Staged, others: list[Kept], earlier: list[Kept], archive: Path) -> None:
    """Save the files that are about to be overwritten and belong to no extension, such as contrib's."""
    root = Path(staged.build.directory)
    owned = {file for kept in others for file in kept.record.files}
    replaced = [file for file in staged.record.files if file not in owned and os.path.lexists(root / file)]
    if any(not kept.record.files for kept in earlier):  # They are probably that version's, which has no list.
        replaced = []
    saved = [kept.directory / REPLACED for kept in earlier if (kept.directory / REPLACED).exists()]
    if replaced or saved:
        with tarfile.open(archive, "w") as new:
            for file in replaced:
                new.add(root / file, file)
            for path in saved:
                with tarfile.open(path) as old:
                    for member in old:
                        new.addfile(member, old.extractfile(member) if member.isfile() else None)
