"""Find the data directories that a program is about to open, the way that program does."""

import os
from collections.abc import Callable, Sequence

from pagelab.dispatch.arguments import Arguments, parse, split_words
from pagelab.errors import Refused
from pagelab.pgdata.control import control_path, is_tar_backup

_INFORMATION_OPTIONS = ("--help", "-?", "--version", "-V", "--describe-config")


def data_directories(program: str, words: Sequence[str]) -> list[str]:
    """Return the directories that the program opens. The first, if there is any, decides the build."""
    if program not in _FINDERS or (words and words[0] in _INFORMATION_OPTIONS):
        return []
    return [directory for directory in _FINDERS[program](parse(program, words)) if directory]


def may_open_a_cluster(program: str) -> bool:
    return program in _FINDERS


def data_directory_behind(directory: str) -> str:
    """Follow a configuration directory, such as Debian's /etc/postgresql/N/main, to its data directory."""
    if os.path.exists(control_path(directory)) or not os.path.exists(f"{directory}/postgresql.conf"):
        return directory
    return data_directories("postgres", ["-D", directory])[0]


def _server(arguments: Arguments) -> list[str | None]:
    """Find the server's data directory. -D names its configuration, which may put the data elsewhere."""
    from pagelab.pgdata.config_files import read_settings  # Clients start faster without it.

    overrides = {}
    for name, value in arguments.options:
        if name == "c":
            name, _, value = value.partition("=")
        overrides[name.lower().replace("-", "_")] = value
    directory = arguments.last("D") or os.environ.get("PGDATA")
    config_file = overrides.get("config_file") or (directory and os.path.join(directory, "postgresql.conf"))
    configured = read_settings(config_file).get("data_directory") if config_file else None
    return [overrides.get("data_directory") or configured or directory]


def _behind_configuration(directory: str | None, options: list[str]) -> list[str | None]:
    return _server(parse("postgres", [*(["-D", directory] if directory else []), *split_words(options)]))


def _pg_ctl(arguments: Arguments) -> list[str | None]:
    if arguments.positionals[:1] in ([], ["kill"]):
        return []
    return _behind_configuration(arguments.last("D", "pgdata"), arguments.values("o", "options"))


def _named(arguments: Arguments) -> str | None:
    return arguments.last("D", "pgdata") or next(iter(arguments.positionals), None)


def named_or_pgdata(arguments: Arguments) -> str | None:
    return _named(arguments) or os.environ.get("PGDATA")


def _pg_upgrade(arguments: Arguments) -> list[str | None]:
    old = arguments.last("d", "old-datadir") or os.environ.get("PGDATAOLD")
    new = arguments.last("D", "new-datadir") or os.environ.get("PGDATANEW")
    if not (old and new):
        return []
    return [
        *_behind_configuration(new, arguments.values("O", "new-options")),
        *_behind_configuration(old, arguments.values("o", "old-options")),
    ]


def _pg_verifybackup(arguments: Arguments) -> list[str | None]:
    """Ignore a backup in tar format. Its WAL is never parsed, so any build can check it."""
    backup = _named(arguments)
    return [] if backup and is_tar_backup(backup) else [backup]


def _pg_waldump(arguments: Arguments) -> list[str | None]:
    """Look for a pg_control near the WAL, which does not record the data block size itself."""
    if arguments.values("rmgr", "r") == ["list"]:
        return []
    named = arguments.last("p", "path") or os.path.dirname(next(iter(arguments.positionals), ""))
    places = [named] if named else [".", os.environ.get("PGDATA", ".")]
    for place in map(os.path.abspath, places):
        for candidate in (place, os.path.dirname(place)):
            if os.path.exists(control_path(candidate)):
                return [candidate]
    raise Refused(
        f'cannot tell the block size of the WAL in "{places[0]}"',
        detail="WAL does not record it, and there is no global/pg_control in or above that directory.",
        hint="Give the block size: pg_waldump --block-size 4k ...",
    )


def _pg_config(_: Arguments) -> list[str | None]:
    directory = _behind_configuration(None, [])[0]
    return [directory] if directory and os.path.exists(control_path(directory)) else []


_FINDERS: dict[str, Callable[[Arguments], Sequence[str | None]]] = {
    "initdb": lambda arguments: [named_or_pgdata(arguments)] if arguments.values("S", "sync-only") else [],
    "postgres": _server,
    "pg_checksums": lambda arguments: [named_or_pgdata(arguments)],
    "pg_combinebackup": lambda arguments: arguments.positionals[::-1],
    "pg_config": _pg_config,
    "pg_controldata": lambda arguments: [named_or_pgdata(arguments)],
    "pg_createsubscriber": lambda arguments: [arguments.last("D", "pgdata")],
    "pg_ctl": _pg_ctl,
    "pg_resetwal": lambda arguments: [_named(arguments)],
    "pg_rewind": lambda arguments: [arguments.last("D", "target-pgdata"), arguments.last("source-pgdata")],
    "pg_upgrade": _pg_upgrade,
    "pg_verifybackup": _pg_verifybackup,
    "pg_waldump": _pg_waldump,
}
