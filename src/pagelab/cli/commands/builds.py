"""`pagelab builds`."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cyclopts import App

from pagelab.base.home import cache_directory, home_directory
from pagelab.base.units import format_size
from pagelab.build import (
    FEATURES,
    ensure_build,
    export_build,
    find_build,
    named_or_built,
    parse_spec,
    prune_cache,
    remove_build,
    usage_of,
)
from pagelab.cli.show import JsonFlag, progress_display, show_json, show_table, show_text
from pagelab.errors import PagelabError
from pagelab.registry.builds import Build, list_builds
from pagelab.report import Table

app = App(
    name="builds",
    help="List, add, check, package and remove builds of PostgreSQL. A SPEC names one: 4k, or 32k,pg=15.",
)


@app.command(name="list")
def list_(*, json: JsonFlag = False) -> None:
    """Show the builds, the clusters that need them, and the servers that run on them."""
    builds = list_builds()
    if json:
        show_json({"home": home_directory(), "builds": [_as_json(build) for build in builds]})
    elif not builds:
        show_text(f"There is no build in {home_directory()}. Make one: pagelab builds add 4k")
    else:
        rows, notes = [], []
        for build in builds:
            needed_by, running, _ = usage_of(build)
            rows.append([build.name, _kind(build), str(len(needed_by)), str(len(running)), build.spec])
            notes += [f"{build.name} {note}." for note in _notes(build, builds)]
        columns = ["build", "kind", "needed by", "running", "spec"]
        show_table(Table(columns, rows, ["needed by", "running"], f"Builds in {home_directory()}", notes))


@app.command
def add(spec: str, /, *, update: bool = False, json: JsonFlag = False) -> None:
    """Make the build of a SPEC, unless it exists already.

    Args:
        update: Look for a newer minor release first. Clusters use it from their next start or restart.
    """
    with progress_display():
        build = ensure_build(spec, update=update)
    if json:
        show_json(_as_json(build))
    else:
        show_text(f"PostgreSQL {build.version} is ready in {build.bindir}")


@app.command
def path(spec: str, /, *, json: JsonFlag = False) -> None:
    """Print the bin directory of an existing build."""
    build = find_build(spec)
    if json:
        show_json(_as_json(build))
    else:
        show_text(build.bindir)


@app.command
def install(spec: str, /, *, prefix: Path) -> None:
    """Copy a build to a directory where it runs without pagelab, for production.

    Args:
        prefix: A new or empty directory.
    """
    with progress_display():
        build = named_or_built(spec)
        bindir = export_build(build, prefix)
    show_text(f"PostgreSQL {build.version} is installed in {bindir}")


@app.command
def package(
    spec: str,
    /,
    *,
    out: Path,
    name: str | None = None,
    revision: str = "1",
    maintainer: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Write Debian packages of a build with its extensions, for machines that have no pagelab.

    Args:
        spec: A SPEC, or a name from `builds list`.
        out: The directory to write them into.
        name: A word for the packages' names, in place of the CPU level and the digest of a special build.
        revision: The part of the version after PostgreSQL's. Raise it to ship a change to the same release.
        maintainer: "Name <address>", for the packages' Maintainer field.
    """
    from pagelab.debian import package_build

    with progress_display():
        made = package_build(spec, out, name=name, revision=revision, maintainer=maintainer)
    if json:
        show_json(made)
    else:
        lines = [
            f"Wrote {made.package} {made.version}:",
            *(f"  {file} ({format_size(file.stat().st_size)})" for file in made.files),
            "On each machine, as root:",
            f"  apt-get install ./{made.files[0].name}",
            f"  {made.create_command} NAME --start",
        ]
        show_text("\n".join(lines))


@app.command
def check(
    spec: str,
    /,
    *,
    isolation: bool = False,
    contrib: bool = False,
    only: list[str] | None = None,
    baseline: Path | None = None,
    accept: bool = False,
    timeout: str | None = None,
    explained: bool = False,
    json: JsonFlag = False,
) -> int:
    """Run PostgreSQL's regression tests on a build, and classify the differences by their cause.

    Args:
        spec: A SPEC, or a name from `builds list`.
        isolation: Run the isolation tests too.
        contrib: Run the tests of each contrib module too.
        only: Run just this test or module. Repeatable.
        baseline: A file of unexplained differences that you have accepted.
        accept: Write this run's unexplained differences to the --baseline file.
        timeout: The time limit for one group of tests; 10min by default.
        explained: Show the diffs that a rule explains, too.
    """
    from pagelab.regress import check_build
    from pagelab.report import check_details, check_table

    with progress_display():
        checked = check_build(
            spec,
            isolation=isolation,
            contrib=contrib,
            only=only or (),
            baseline=baseline,
            accept=accept,
            timeout=timeout,
        )
    if json:
        show_json(checked)
    else:
        for detail in check_details(checked, explained=explained):
            show_text(detail + "\n")
        show_table(check_table(checked))
    return 0 if checked.is_sound else PagelabError.exit_status


@app.command
def remove(spec: str, /) -> None:
    """Delete a build that no known cluster needs. Takes a SPEC, or a name from `builds list`."""
    show_text(f"Removed {remove_build(spec).name}.")


@app.command
def prune() -> None:
    """Delete the cached sources, object files, compiled code and loaded data that are not in use."""
    pruned = prune_cache()
    show_text(f"Freed {format_size(pruned.freed_bytes)} in {cache_directory()}.")
    if pruned.in_use:
        names = ", ".join(str(path.relative_to(cache_directory())) for path in pruned.in_use)
        show_text(f"Left what a running pagelab is using: {names}.")


def _kind(build: Build) -> str:
    return "plain" if build.is_plain else "stock" if build.is_stock else "special"


def _notes(build: Build, builds: list[Build]) -> Iterator[str]:
    usage = usage_of(build)
    if lacking := [feature.name for feature in FEATURES if feature.name not in build.features]:
        yield f"was built without {', '.join(lacking)}"
    if build.extensions:
        yield f"has the extensions {', '.join(build.extensions)}"
    if not build.runs_here:
        yield "needs instructions that this processor lacks"
    if usage.is_held:
        yield "is in use by a running pagelab"
    # An update makes one build, which leaves the clusters of other sizes on the older minor release.
    same_major = [other for other in builds if other.major == build.major]
    releases = [other for other in same_major if other.source.startswith("release ")]
    if usage.needed_by and build in releases and releases[0].minor != build.minor:
        spec = replace(parse_spec(build.spec), pg=releases[0].version)
        yield f"is older than {releases[0].version}; to update its clusters, add {shlex.quote(str(spec))}"
    for server in usage.running:
        cluster = f'"{server.directory}"' if server.directory else "a server"
        is_current = server.restarts_on in (None, build.name)
        restart = "" if is_current else f"; a restart moves it to {server.restarts_on}"
        yield f"is running {cluster} as process {server.pid}{restart}"


def _as_json(build: Build) -> dict[str, object]:
    usage = usage_of(build)
    return {
        **{name: getattr(build, name) for name in ("name", "spec", "version", "bindir", "cpu", "features")},
        **{name: getattr(build, name) for name in ("extensions", "source", "patches", "compiler")},
        **build.format._asdict(),
        "plain": build.is_plain,
        "needed_by": usage.needed_by,
        "running": [server._asdict() for server in usage.running],
    }
