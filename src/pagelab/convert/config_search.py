"""Finds the old cluster's configuration, with the help of the command line that its last server recorded."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pagelab.conf import read_settings
from pagelab.home import home_directory
from pagelab.storage.reading import read_file

MAIN = "postgresql.conf"

_DEBIAN_CONFIGURATIONS = Path("/etc/postgresql")
_CONFIG_FILE = re.compile(r'(?:"-c" )?"(?:--|-c)?config[-_]file=([^"]*)"')
_DIRECTORY = re.compile(r'"-D" "([^"]*)"|"-D([^"]+)"')


class LastStart(NamedTuple):
    """A copy of a cluster still has the record of its original."""

    directory: Path | None
    config_file: Path | None
    other_options: list[str]
    program: Path


def last_start(old: Path) -> LastStart:
    line = os.fsdecode(read_file(old / "postmaster.opts") or b"")
    directories, files = ["".join(found) for found in _DIRECTORY.findall(line)], _CONFIG_FILE.findall(line)
    directory = Path(directories[-1]) if directories else None
    config_file = Path(files[-1]) if files else directory and directory / MAIN
    is_there = config_file and config_file.is_absolute() and os.access(config_file, os.R_OK)
    others = re.findall(r'"([^"]*)"', _DIRECTORY.sub("", _CONFIG_FILE.sub("", line)))
    program = Path(line.partition(' "')[0].strip())
    return LastStart(directory, config_file if is_there else None, others, program)


def installed_bindir(old: Path) -> Path | None:
    """Of the server that last ran it, unless that is gone or is one of pagelab's builds."""
    program = last_start(old).program
    if not program.is_absolute() or program.is_relative_to(Path(home_directory()).resolve()):
        return None
    return program.parent if os.access(program, os.X_OK) else None


def find_config_file(old: Path) -> Path | None:
    started = last_start(old)
    if started.config_file and _leads_to(old, started.config_file, started.directory or old):
        return started.config_file
    for path in sorted(_DEBIAN_CONFIGURATIONS.glob(f"*/*/{MAIN}")):
        if os.access(path, os.R_OK) and _leads_to(old, path, path.parent):
            return path
    return old / MAIN if (old / MAIN).exists() else started.config_file


def default_rule_file(old: Path, config_file: Path, name: str) -> Path:
    """pg_hba.conf or pg_ident.conf. The server looks in the directory of its -D."""
    places = [old / name, config_file.parent / name]
    if last_start(old).directory == config_file.parent:
        places.reverse()
    return next((place for place in places if place.exists()), places[0])


def _leads_to(old: Path, config_file: Path, directory: Path) -> bool:
    data = Path(read_settings(config_file).get("data_directory", directory))
    return not data.is_absolute() or data.resolve() == old.resolve()
