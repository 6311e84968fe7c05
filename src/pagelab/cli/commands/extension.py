"""`pagelab extension`."""

import re
from pathlib import Path

from cyclopts import App

from pagelab.build import install_extension, named_or_built
from pagelab.cli.show import progress_display, show_text

app = App(name="extension", help="Compile and install an extension for each build.")


@app.command
def install(source_directory: Path, /, *specs: str, make: list[str] | None = None) -> None:
    """Build a PGXS extension and install it. Later minor releases of the same builds get it too.

    Args:
        source_directory: The extension's source. It is copied, never changed.
        specs: The builds to install into; by default all that pagelab compiled. A word with a name in
            capitals, such as OPTFLAGS=-O3, is a variable for make.
        make: A variable for make, with any name, such as with_llvm=no. Repeatable.
    """
    capitalised = [word for word in specs if re.match(r"[A-Z][A-Za-z\d_]*\+?=", word)]
    with progress_display():
        named = (named_or_built(spec) for spec in specs if spec not in capitalised)
        builds = install_extension(source_directory, named, [*capitalised, *(make or ())])
    show_text("\n".join(f"Installed into {build.name}." for build in builds))
