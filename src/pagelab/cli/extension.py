"""`pagelab extension`."""

from pathlib import Path

from cyclopts import App

from pagelab.cli.show import progress_display, show_text
from pagelab.postgres.builder import named_or_built
from pagelab.postgres.extensions import extension_source, install_extension

app = App(name="extension", help="Build an extension for each build.")


@app.command
def install(source_directory: Path, /, *specs: str) -> None:
    """Build a PGXS extension and install it. Later minor releases of the same builds get it too.

    Parameters
    ----------
    source_directory
        The extension's source. It is copied, never changed.
    specs
        The builds to install into; by default all that pagelab compiled.
    """
    extension_source(source_directory)  # Refused now, and not after a build.
    with progress_display() as progress:
        builds = install_extension(
            source_directory, [named_or_built(spec, progress) for spec in specs], progress
        )
    show_text("\n".join(f"Installed into {build.name}." for build in builds))
