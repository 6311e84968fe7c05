"""Find, copy and remove the builds that exist. Nothing here compiles."""

import os
import re
import shlex
import shutil
from pathlib import Path

from pagelab.base.files import make_public_directory, remove_tree, sync_filesystem
from pagelab.base.home import home_directory
from pagelab.base.in_use import claimed, hold, holding
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.recipe import lineage_of
from pagelab.build.dependents import clusters_that_need, programs_running
from pagelab.build.extensions.installing import extended_lineage, extensions_of
from pagelab.build.layouts.objects import libraries_directory, objects_directory
from pagelab.build.links import advance_links
from pagelab.build.sources.patches import read_patches
from pagelab.build.sources.releases import choose_release
from pagelab.build.sources.trees import user_source
from pagelab.build.spec import Spec, parse_spec
from pagelab.errors import PagelabError, Refused
from pagelab.pgdata.control import control_path
from pagelab.pgdata.majors import READABLE_MAJORS
from pagelab.progress import reporting_to, silent
from pagelab.registry.builds import KEPT_EXTENSIONS, MANIFEST, Build, list_builds
from pagelab.registry.clusters import known_clusters, read_needs


def find_build(spec: str) -> Build:
    """Return the build with this name, or else the most preferred existing build of this SPEC."""
    return _named_or_matching(spec)[0]


def matching_builds(spec: Spec) -> list[Build]:
    """Return the builds of a SPEC, of any minor release and toolchain it allows, the most preferred first."""
    if spec.stock or spec.bindir:
        return [build for build in list_builds() if build.spec == str(spec.build_only())]
    with reporting_to(silent):
        source = user_source(spec.source) if spec.source else None
    patches = [patch for location in spec.patches for patch in read_patches(location)]
    extensions = [extension.identity for extension in extensions_of(spec)]
    lineage = extended_lineage(lineage_of(spec, source, patches), extensions)
    sizes = (spec.block_size, spec.wal_block_size, spec.segment_bytes)
    return [
        build
        for build in list_builds()
        if (build.lineage, build.cpu) == (lineage, spec.cpu)
        and build.format.sizes == sizes
        and spec.pg in ("", str(build.major), build.version)
        and (spec.pg or spec.source or build.major in READABLE_MAJORS)
    ]


def expected_major(spec: Spec) -> int | None:
    """Return the major version of a SPEC's build, if it is known without compiling."""
    if named := re.match(r"\d+", spec.pg or spec.stock):
        return int(named[0])
    return None if spec.source or spec.bindir else int(choose_release("").partition(".")[0])


def remove_build(spec: str) -> Build:
    """Delete a build, unless a known cluster needs it or a running program uses it."""
    build, *others = _named_or_matching(spec)
    if others:
        names = ", ".join(match.name for match in (build, *others))
        raise Refused(f'"{spec}" names several builds', detail=f"{names}.", hint="Give the name of one.")
    for directory in known_clusters():
        if os.path.exists(control_path(directory)):
            try:
                read_needs(directory)
            except PagelabError as error:
                detail = f"So it is not known whether that cluster needs build {build.name}."
                raise Refused(error.message, detail=detail, hint="Repair or delete that cluster.") from None
    if clusters := clusters_that_need(build):
        raise Refused(
            f"build {build.name} is needed",
            detail="No other build can run: " + ", ".join(f'"{cluster}"' for cluster in clusters) + ".",
            hint="Delete those clusters first, or add a newer build for them. Nothing was removed.",
        )
    if processes := [str(pid) for pid in programs_running(build)]:
        raise Refused(
            f"build {build.name} is in use",
            detail=f"Its programs are running as process {', '.join(processes[:5])}.",
            hint="Stop them first. Nothing was removed.",
        )
    with claimed(Path(build.directory)) as is_unused:
        if not is_unused:
            raise Refused(
                f"build {build.name} is in use",
                detail="Another pagelab is working with it.",
                hint="Wait for that to end. Nothing was removed.",
            )
        advance_links(leaving=build)
        Path(build.directory, MANIFEST).unlink()
    remove_tree(Path(build.directory))
    remove_tree(libraries_directory(build.key))
    if build.objects and all(other.objects != build.objects for other in list_builds()):
        remove_tree(objects_directory(build.objects))
    return build


@holding()
def export_build(build: Build, prefix: str | Path) -> Path:
    """Copy a build to a place where it runs without pagelab, and return its bin directory."""
    hold(Path(build.directory))
    target = Path(prefix).resolve()
    if build.is_stock:
        raise Refused("a stock release cannot be moved", hint="Install it there with a conda client instead.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refused(f'"{prefix}" is not empty', hint="Choose a new directory. Nothing was changed.")
    with scratch_directory(target if target.exists() else make_public_directory(target.parent)) as scratch:
        copy = scratch / "pgsql"
        copy_install(build, copy)
        sync_filesystem(copy)
        if not target.exists():
            copy.rename(target)
        else:  # It may be a mount point. The programs come last, so they never run without their files.
            for part in sorted(copy.iterdir(), key=lambda path: path.name == "bin"):
                part.rename(target / part.name)
    return target / "bin"


def copy_install(build: Build, target: Path) -> None:
    """Copy what a build installed, without pagelab's own files."""
    pagelab_files = shutil.ignore_patterns(MANIFEST, KEPT_EXTENSIONS)
    shutil.copytree(build.directory, target, symlinks=True, ignore=pagelab_files)


def _named_or_matching(text: str) -> list[Build]:
    if named := [build for build in list_builds() if text in (build.name, build.key)]:
        return named
    if matches := matching_builds(parse_spec(text)):
        return matches
    raise Refused(
        f'there is no build of "{text}" in "{home_directory()}"',
        hint=f"See `pagelab builds list`, or make it: pagelab builds add {shlex.quote(text)}",
    )
