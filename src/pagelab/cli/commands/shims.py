"""`pagelab shims`, and the help of `pagelab exec`, which the entry point runs without this package."""

import shlex
from pathlib import Path

from pagelab.build import write_shims
from pagelab.cli.show import progress_display, show_text
from pagelab.errors import Refused


def shims(directory: Path, /) -> None:
    """Write drop-in initdb, postgres, pg_ctl, psql and the rest. Each runs the build that its cluster needs.

    Args:
        directory: Where to write them. Put it first on PATH.
    """
    with progress_display():
        paths = write_shims(directory)
    place = shlex.quote(str(paths[0].parent))
    show_text(f'Wrote {len(paths)} programs. To use them:\n\n  export PATH={place}:"$PATH"')


def exec_help(program: str, /, *arguments: str, build: str | None = None) -> None:
    """Run one of PostgreSQL's programs from the build that its data directory needs.

    Args:
        program: The program, such as pg_ctl, postgres or psql.
        arguments: The program's arguments, which are passed on unchanged.
        build: Use the build of this SPEC or name, as PAGELAB_BUILD does. It must come before PROGRAM.
    """
    raise Refused("the program must come first", hint="For example: pagelab exec pg_ctl -D DIR status")
