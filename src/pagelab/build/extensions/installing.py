"""Install extensions. Each build gets its own, compiled for its headers and its processor level."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pagelab.base.files import digest_of
from pagelab.base.in_use import hold, holding
from pagelab.build.compile.make import work_directory
from pagelab.build.extensions.compiling import Extension as Extension
from pagelab.build.extensions.compiling import check_option
from pagelab.build.extensions.compiling import compile_extension as compile_extension
from pagelab.build.extensions.cpu_flags import check_variable
from pagelab.build.extensions.kept import changing_extensions, kept_in
from pagelab.build.extensions.origins import Origins
from pagelab.build.extensions.origins import extension_source as extension_source
from pagelab.build.extensions.placing import overlay as overlay
from pagelab.build.extensions.placing import place
from pagelab.build.extensions.staging import Staged, stage
from pagelab.build.spec import Spec, flag_words
from pagelab.errors import Refused
from pagelab.progress import Notice, Progress, Step, report_progress, reporting_to
from pagelab.registry.builds import Build, list_builds

# Part of the key of whatever is cached with extensions in it. Raise it when they are compiled differently.
COMPILATION_VERSION = 2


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
                place(staged)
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
            place(staged)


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
