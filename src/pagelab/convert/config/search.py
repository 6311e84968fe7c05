"""Finds the old cluster's configuration files and programs, with the help of its recorded command line."""

import os
from pathlib import Path

from pagelab.base.home import home_directory
from pagelab.convert.old_cluster.last_start import last_start
from pagelab.debian import configuration_root
from pagelab.pgdata.config_files import read_settings

MAIN = "postgresql.conf"


def recorded_bindir(old: Path) -> Path | None:
    """Return the directory of the server that last ran the cluster, if that is still there."""
    program = last_start(old).program
    return program.parent if program.is_absolute() and os.access(program, os.X_OK) else None


def installed_bindir(old: Path) -> Path | None:
    """Return the directory of the server that last ran the cluster, unless pagelab built that server."""
    bindir = recorded_bindir(old)
    return None if bindir is None or bindir.is_relative_to(Path(home_directory()).resolve()) else bindir


def find_config_file(old: Path) -> Path | None:
    started = last_start(old)
    if named := started.settings.get("config_file"):
        recorded: Path | None = locate(old, named, old)
    else:
        recorded = started.directory and started.directory / MAIN
    if not (recorded and recorded.is_absolute() and os.access(recorded, os.R_OK)):
        recorded = None
    if recorded and _leads_to(old, recorded, started.directory or old):
        return recorded
    for path in sorted(configuration_root().glob(f"*/*/{MAIN}")):
        if os.access(path, os.R_OK) and _leads_to(old, path, path.parent):
            return path
    return old / MAIN if (old / MAIN).exists() else recorded


def default_rule_file(old: Path, config_file: Path, name: str) -> Path:
    """Find pg_hba.conf or pg_ident.conf, which the server looks for in the directory of its -D."""
    places = [old / name, config_file.parent / name]
    if last_start(old).directory == config_file.parent:
        places.reverse()
    return next((place for place in places if place.exists()), places[0])


def locate(old: Path, named: str, usual_directory: Path) -> Path:
    """Find a configuration file by a name that may be relative to the directory that the server started in.

    That directory is not recorded, but a relative -D gives it away.
    """
    places = [usual_directory / named, old / named]
    directory = last_start(old).directory
    if directory and not directory.is_absolute():
        places[:0] = [start / named for start in (old, *old.parents) if start / directory == old]
    return next((place for place in places if place.exists()), places[0])


def _leads_to(old: Path, config_file: Path, directory: Path) -> bool:
    data = Path(read_settings(config_file).get("data_directory", directory))
    return not data.is_absolute() or data.resolve() == old.resolve()
