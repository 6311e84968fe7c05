"""Asks the new server whether it can load each library that a function or a setting names."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psycopg
from psycopg import sql

from pagelab.convert.old_cluster.relations import ALL, OldCluster
from pagelab.convert.preflight import requirements
from pagelab.pgdata.majors import major_version
from pagelab.server import Server

_PATH = "dynamic_library_path"
_MISSING, _UNLOADABLE = "could not access", re.compile("could not (access|load)|incompatible library")
_FOR_VERIFY = [("--verify needs", f"$libdir/{name}") for name in ("amcheck", "pgstattuple")]


class Unloadable(NamedTuple):
    file: str
    user: str  # What names it, with a verb, as in "shared_preload_libraries names".
    database: str | None
    error: str

    @property
    def is_missing(self) -> bool:
        return self.error.startswith(_MISSING)


def unloadable_libraries(
    server: Server, old: OldCluster, settings: Mapping[str, str], *, verifies: bool
) -> Iterator[Unloadable]:
    stored, configured = old.schemas[0].stored_settings, settings.get(_PATH, "$libdir")
    load = functools.cache(functools.partial(_load, server))

    def check(user: str, database: str | None, file: str, paths: list[str]) -> Iterator[Unloadable]:
        """Yield the library unless some role's path leads to it, and none leads to an unusable one."""
        errors = [load(path, file) for path in paths]
        wrong = [error for error in errors if error and (all(errors) or not error.startswith(_MISSING))]
        if wrong:
            yield Unloadable(file, user, database, wrong[0])

    for setting in requirements.PRELOADS:
        for file in requirements.preloaded_files(setting, settings.get(setting, "")):
            yield from check(f"{setting} names", None, file, [configured])
    for schema in old.schemas:
        name, oid = schema.database.name, schema.database.oid
        own = {key: one for key, one in stored.items() if key[0] in (ALL, oid)}
        usual = schema.settings_of(ALL).get(_PATH, configured)
        paths = [usual, *(one[_PATH] for (_, role), one in own.items() if role != ALL and _PATH in one)]
        functions = [
            (f'functions in database "{name}" need', one.file) for one in requirements.libraries(schema)
        ]
        for user, file in [*functions, *_FOR_VERIFY] if verifies else functions:
            is_searched = (
                major_version(old.directory.control.major).searches_path_for_libdir and file.count("/") == 1
            )
            searched = file.removeprefix("$libdir/") if is_searched else file
            yield from check(user, None if user.startswith("--") else name, searched, paths)
        for (database, role), one in own.items():
            place = f' in database "{name}"' if database else ""
            source = f"ALTER {'DATABASE' if database and not role else 'ROLE'} ... SET"
            for setting in requirements.SESSION_PRELOADS:
                for file in requirements.preloaded_files(setting, one.get(setting, "")):
                    yield from check(
                        f"{source} {setting}{place} names", name if database else None, file, paths
                    )


def _load(server: Server, search_path: str, file: str) -> str:
    """Return the error of LOAD, or "". Errors that may only mean it was not preloaded are ignored."""
    try:
        with server.connect() as connection:
            connection.execute("SELECT set_config('dynamic_library_path', %s, false)", [search_path])
            connection.execute(sql.SQL("LOAD {}").format(file))
    except psycopg.Error as error:
        said = " ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
        return said if _UNLOADABLE.match(said) else ""
    return ""
