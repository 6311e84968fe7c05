"""`pagelab extension`."""

import re
from collections.abc import Iterator
from typing import Annotated

from cyclopts import App, Parameter

from pagelab.build import (
    InstalledExtension,
    find_build,
    install_extension,
    list_extensions,
    named_or_built,
    remove_extension,
)
from pagelab.cli.show import JsonFlag, progress_display, show_json, show_table, show_text
from pagelab.registry.builds import list_builds
from pagelab.report import Table

app = App(name="extension", help="Install, list and remove extensions, compiled for each build.")

_VARIABLE = re.compile(r"[A-Z][A-Za-z\d_]*\+?=")
# A SPEC or a build's name starts with a digit or with key=, and a source that does can be written ./SOURCE.
_SPEC = re.compile(r"\s*((\d[^/,]*|assert\s*)(,|$)|[a-z][\w.-]*\s*=)")


@app.command
def install(
    source: str,
    /,
    *specs: str,
    make: list[str] | None = None,
    option: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    donor: Annotated[str | None, Parameter(name="--from")] = None,
    json: JsonFlag = False,
) -> None:
    """Get an extension, build it and install it. Later minor releases of the same builds get it too.

    Args:
        source: A name such as pgvector, vector or pgvector@0.8.1; a directory or an archive, which is only
            read; URL#sha256=CHECKSUM; or a git REPOSITORY@REVISION.
        specs: More sources, and the builds to install into; by default all that pagelab compiled. A word
            with a name in capitals, such as OPTFLAGS=-O3, is a variable for make.
        make: A variable for make, with any name, such as with_llvm=no. Repeatable.
        option: An option for the extension's configure, meson setup or cmake, as in
            --option=--without-raster. Repeatable.
        donor: A build. The names that it has are built from the source that it keeps, in the same way.
    """
    names = {build.name for build in list_builds()}
    variables = [word for word in specs if _VARIABLE.match(word)]
    targets = [word for word in specs if word in names or _SPEC.match(word)]
    sources = [source, *(word for word in specs if word not in (*variables, *targets))]
    with progress_display():
        builds = install_extension(
            sources,
            map(named_or_built, targets),
            [*variables, *(make or ())],
            options=option or (),
            donor=find_build(donor) if donor else None,
        )
    if json:
        names_of_builds = [build.name for build in builds]
        show_json({"builds": names_of_builds, "extensions": list_extensions(builds) if builds else []})
    else:
        show_text("\n".join(f"Installed into {build.name}." for build in builds))


@app.command(name="list")
def list_(*specs: str, json: JsonFlag = False) -> None:
    """Show the extensions that have been added to each build, with their versions.

    Args:
        specs: The builds to look at; by default all.
    """
    extensions = list_extensions(map(find_build, specs))
    if json:
        show_json({"extensions": extensions})
    elif not extensions:
        show_text("No extension has been added. Add one: pagelab extension install pgvector")
    else:
        rows = [
            [one.build, one.name, one.version, ", ".join(map(" ".join, one.provides.items()))]
            for one in extensions
        ]
        notes = list(dict.fromkeys(note for one in extensions for note in _notes(one)))
        show_table(Table(["build", "extension", "version", "SQL extensions"], rows, footnotes=notes))


@app.command
def remove(name: str, /, *specs: str, force: bool = False, json: JsonFlag = False) -> None:
    """Remove an extension, unless a cluster still uses it.

    Args:
        name: Its name in `extension list`, or that of one of its SQL extensions.
        specs: The builds to remove it from, with their other minor releases; by default all.
        force: Remove it even if a cluster uses it, or cannot be asked.
    """
    with progress_display():
        removed = remove_extension(name, map(find_build, specs), force=force)
    if json:
        show_json({"removed": removed})
    else:
        show_text("\n".join(f"Removed {one.name} from {one.build}." for one in removed))


def _notes(extension: InstalledExtension) -> Iterator[str]:
    subject = f"{extension.name} {extension.version}".strip()
    if extension.origin:
        yield f"{subject} is from {extension.origin}."
    if choices := [*extension.options, *extension.variables]:
        yield f"{subject} is built for {extension.build} with {' '.join(choices)}."
    if extension.is_in_spec:
        yield f"{subject} is named by the SPEC of {extension.build}."
