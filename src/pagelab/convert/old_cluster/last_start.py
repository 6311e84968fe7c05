"""Reads postmaster.opts, where the last server that ran the old cluster recorded its command line."""

import getopt
import os
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import Refused
from pagelab.server import is_private_start
from pagelab.storage import read_file

_OPTION_LETTERS = "B:bC:c:D:d:EeFf:h:ijk:lN:OPp:r:S:sTt:W:"
_PG_UPGRADE_MODE = "-b"
_SHORT_FORMS = {
    "-B": "shared_buffers",
    "-h": "listen_addresses",
    "-k": "unix_socket_directories",
    "-N": "max_connections",
    "-p": "port",
    "-S": "work_mem",
}
_SWITCHES = {
    "-e": ("datestyle", "euro"),
    "-F": ("fsync", "off"),
    "-i": ("listen_addresses", "*"),
    "-l": ("ssl", "on"),
}


class LastStart(NamedTuple):
    """A server's recorded command line. A copied cluster has its original's, and a base backup has none."""

    program: Path
    directory: Path | None  # The argument of -D.
    settings: dict[str, str]


def last_start(old: Path) -> LastStart:
    path = old / "postmaster.opts"
    # The server puts each argument in double quotes, and escapes nothing.
    program, _, arguments = os.fsdecode(read_file(path) or b"").strip().partition(' "')
    words = arguments.removesuffix('"').split('" "') if arguments else []
    words = ["-c" + word[2:] if word.startswith("--") else word for word in words]
    try:
        options, _ = getopt.gnu_getopt(words, _OPTION_LETTERS)
    except getopt.GetoptError as error:
        raise Refused(
            f'cannot read the command line in "{path}"',
            detail=f"It has an unknown or incomplete option, -{error.opt}.",
            hint="Start the old server in the usual way and stop it, which writes the file again.",
        ) from None
    given = dict(options)
    settings = dict(filter(None, (_setting(*option) for option in options)))
    # Ignore the temporary settings, such as fsync = off, with which pg_upgrade or pagelab started it.
    if _PG_UPGRADE_MODE in given or is_private_start(settings):
        settings = {name: value for name, value in settings.items() if name == "config_file"}
    return LastStart(Path(program), Path(given["-D"]) if "-D" in given else None, settings)


def _setting(option: str, value: str) -> tuple[str, str] | None:
    if option == "-c":
        name, _, value = value.partition("=")
        return name.replace("-", "_").lower(), value
    return (_SHORT_FORMS[option], value) if option in _SHORT_FORMS else _SWITCHES.get(option)
