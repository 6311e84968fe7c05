"""Find out which extensions, libraries and dictionary files a cluster uses.

A stopped cluster's catalogs are read from its files. Those of a running one may lag, so its server is asked.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pagelab import storage
from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from pagelab.errors import PagelabError
from pagelab.pgdata.config_files import read_settings
from pagelab.pgdata.dictionaries import files_named_in
from pagelab.pgdata.pid_file import read_pid_file, server_pid
from pagelab.registry.builds import Build

_C_LANGUAGE, _BOOTSTRAP_SUPERUSER = 13, 10
_PRELOAD = re.compile(r"(shared|session|local)_preload_libraries|archive_library|oauth_validator_libraries")
_CONNECT_SECONDS = 10
_AFTER_SLOT_NAME = 80  # The header of a slot's state file has 16 bytes, and the name 64.


class Use(NamedTuple):
    file: str  # The name of a control file, a library or a dictionary's file.
    user: str  # What needs it, as a message names it.


def uses_of(directory: Path, build: Build) -> set[Use]:
    """Raise a PagelabError if it cannot be known, as for a cluster that crashed."""
    stored = _from_files(directory) if server_pid(directory) is None else _from_server(directory, build)
    with storage.announce_compilation():
        return {*stored, *_from_configuration(directory)}


def library_name(path: str) -> str:
    return os.path.basename(path).removesuffix(".so")


def _from_configuration(directory: Path) -> Iterator[Use]:
    """Yield the libraries that the files, the last command line and the replication slots name."""
    started = os.fsdecode(storage.read_file(directory / "postmaster.opts") or b"")
    given = [
        f"{name.replace('-', '_')}={value}"
        for name, value in re.findall(r'"(?:--|-c ?)?([\w-]+)=(.*?)"(?= "|$)', started)
    ]
    yield from _preloaded(given)
    files = [setting.partition("=")[2] for setting in given if setting.startswith("config_file=")]
    files += [f"{place}/postgresql.conf" for place in (".", *re.findall(r'"-D" "(.*?)"', started))]
    for file in files:
        settings = read_settings(directory / file) | read_settings(directory / "postgresql.auto.conf")
        yield from _preloaded(f"{name}={value}" for name, value in settings.items())
    for state in directory.glob("pg_replslot/*/state"):
        # The position of the output plugin's name differs between majors, but it is the only text here.
        for word in re.findall(rb"[\w$/.-]{2,}(?=\0)", state.read_bytes()[_AFTER_SLOT_NAME:]):
            yield Use(f"{library_name(word.decode())}.so", f'replication slot "{state.parent.name}"')


def _from_files(directory: Path) -> Iterator[Use]:
    files = storage.DataDirectory(directory, approximate=True)
    if files.unrest and (files.control.state != "shut down in recovery"):
        raise files.unrest
    cluster = storage.Cluster(files)
    for database in filter(lambda one: one.is_valid, cluster.databases):
        rows = storage.CatalogRows(cluster, database)
        extensions = [storage.decode_name(name) for [name] in rows.select("pg_extension", "extname")]
        functions = rows.select("pg_proc", "prolang", "probin", least_oid=storage.FIRST_USER_OID)
        libraries = [os.fsdecode(file) for language, file in functions if language == _C_LANGUAGE and file]
        options = [os.fsdecode(text or b"") for [text] in rows.select("pg_ts_dict", "dictinitoption")]
        yield from _in_database(database.name, extensions, libraries, options)
        for [stored] in rows.select("pg_db_role_setting", "setconfig"):
            yield from _preloaded(map(os.fsdecode, storage.varlena.text_array(stored) if stored else ()))
    files.require_unchanged()


def _from_server(directory: Path, build: Build) -> Iterator[Use]:
    server = read_pid_file(directory)
    if not server.socket_directory:
        raise PagelabError("its server has no Unix socket on which to ask it")
    # The first superuser's name and the databases are older than the last checkpoint, as a rule.
    cluster = storage.Cluster(storage.DataDirectory(directory, approximate=True))
    first = min(cluster.databases, key=lambda database: database.oid)
    [[_, name]] = storage.CatalogRows(cluster, first).select(
        "pg_authid", "oid", "rolname", oids={_BOOTSTRAP_SUPERUSER}
    )
    address = {
        "host": str(directory / server.socket_directory),
        "port": server.port,
        "user": storage.decode_name(name),
    }

    def ask(database: str, query: str) -> list[str]:
        fields = address | {
            "dbname": database,
            "connect_timeout": str(_CONNECT_SECONDS),
            "client_encoding": "UTF8",
        }
        fields["options"] = "-c search_path=pg_catalog"
        conninfo = " ".join(f"{key}='{_escaped(value)}'" for key, value in fields.items())
        statement = f"SELECT coalesce(json_agg(value), '[]') FROM ({query}) AS answer (value)"
        command = [os.path.join(build.bindir, "psql"), "-XAtw", "-d", conninfo, "-c", statement]
        return list(json.loads(run_program(command, server_account(directory))))

    # template0 takes no connections, and so cannot have been given an extension.
    for database in ask(
        first.name, "SELECT datname FROM pg_database WHERE datname <> 'template0' AND datconnlimit <> -2"
    ):
        extensions = ask(database, "SELECT extname FROM pg_extension")
        libraries = ask(database, f"SELECT DISTINCT probin FROM pg_proc WHERE prolang = {_C_LANGUAGE}")
        options = ask(database, "SELECT dictinitoption FROM pg_ts_dict WHERE dictinitoption IS NOT NULL")
        yield from _in_database(database, extensions, libraries, options)
    yield from _preloaded(ask(first.name, "SELECT unnest(setconfig) FROM pg_db_role_setting"))
    yield from _preloaded(ask(first.name, "SELECT name || '=' || setting FROM pg_settings"))


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace("'", "\\'")


def _in_database(
    database: str, extensions: Iterable[str], libraries: Iterable[str], dictionary_options: Iterable[str]
) -> Iterator[Use]:
    for file in (
        *(f"{name}.control" for name in extensions),
        *(f"{library_name(path)}.so" for path in libraries),
        *(name for options in dictionary_options for names in files_named_in(options) for name in names),
    ):
        yield Use(file, f'database "{database}"')


def _preloaded(assignments: Iterable[str]) -> Iterator[Use]:
    for name, _, value in (assignment.partition("=") for assignment in assignments):
        if _PRELOAD.fullmatch(name.lower()):
            for path in value.split(","):
                yield Use(f"""{library_name(path.strip('" '))}.so""", name.lower())
