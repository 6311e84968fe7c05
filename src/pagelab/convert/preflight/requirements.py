"""Lists what the old cluster's databases need of a server: libraries, locales and types."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pagelab.convert.old_cluster.relations import DatabaseSchema, OldCluster
from pagelab.pgdata.dictionaries import files_named_in
from pagelab.pgdata.majors import major_version
from pagelab.storage import FIRST_UNPINNED_OID, FIRST_USER_OID, Relation, decode_name

LIBC, ICU = "c", "i"
SESSION_PRELOADS = ("session_preload_libraries", "local_preload_libraries")
PRELOADS = ("shared_preload_libraries", *SESSION_PRELOADS, "archive_library")

_C_LANGUAGE, _PG_PROC, _PG_COLLATION = 13, 1255, 3456
_PLUGINS = "$libdir/plugins/"
_XML_TYPES = (142, 143)


class Library(NamedTuple):
    database: str
    file: str


class Locale(NamedTuple):
    database: str
    user: str  # The collation or database that uses it, as a message names it.
    provider: str
    name: str
    version: str | None  # The collation version that indexes were built with, if this use sorts anything.


def libraries(schema: DatabaseSchema) -> set[Library]:
    functions = schema.rows.select("pg_proc", "prolang", "probin", least_oid=FIRST_USER_OID)
    return {
        Library(schema.database.name, os.fsdecode(file))
        for language, file in functions
        if language == _C_LANGUAGE and file
    }


def preloaded_files(setting: str, value: str) -> list[str]:
    """List the libraries that a preload setting names, as LOAD takes them."""
    files = [file for listed in re.findall(r'\s*"[^"]*"|[^,]+', value) if (file := listed.strip('" '))]
    if setting != "local_preload_libraries":
        return files
    # Any user may set this one, so the server takes only what an administrator has put among the plugins.
    names = (file.removeprefix(_PLUGINS) for file in files)
    return [_PLUGINS + name for name in names if "/" not in name]


def extensions(schema: DatabaseSchema) -> dict[str, str]:
    """Return the version of each extension, by its name."""
    rows = schema.rows.select("pg_extension", "extname", "extversion")
    return {decode_name(name): decode_name(version) for name, version in rows}


def library_owners(schema: DatabaseSchema) -> dict[str, str]:
    """Return the extension that each library belongs to, as far as its functions tell."""
    rows = schema.rows
    names = dict(rows.select("pg_extension", "oid", "extname"))
    members = {
        member: extension
        for catalog, member, extension, kind in rows.select(
            "pg_depend", "classid", "objid", "refobjid", "deptype"
        )
        if (catalog, kind) == (_PG_PROC, ord("e"))
    }
    functions = rows.select("pg_proc", "oid", "probin", oids=members)
    return {os.fsdecode(file): decode_name(names[members[oid]]) for oid, file in functions if file}


def dictionary_files(schema: DatabaseSchema) -> Iterator[tuple[str, list[str]]]:
    """Yield a dictionary's name for each file that it reads, with the names that the file may have."""
    for name, options in schema.rows.select("pg_ts_dict", "dictname", "dictinitoption"):
        for files in files_named_in(decode_name(options or b"")):
            yield decode_name(name, schema.database.encoding), files


def tables_with_xml(old: OldCluster) -> Iterator[Relation]:
    for group in old.groups:
        if any(column.type_oid in _XML_TYPES and not column.is_dropped for column in group.columns):
            yield group.table


def locales(old: OldCluster) -> Iterator[Locale]:
    rows, major = old.schemas[0].rows, major_version(old.directory.control.major)
    own = major.database_locale_column
    for name, provider, *locale in rows.select(
        "pg_database", "datname", "datlocprovider", "datcollate", "datctype", own, "datcollversion"
    ):
        yield from _uses(decode_name(name), f'database "{decode_name(name)}"', chr(provider), *locale)
    for schema in old.schemas:
        yield from _collations(schema, major.collation_locale_column)


def _collations(schema: DatabaseSchema, own: str) -> Iterator[Locale]:
    """Yield the locales of the collations that are in use, and not of the hundreds that initdb imports."""
    rows, database = schema.rows, schema.database
    used = {
        oid for catalog, oid in rows.select("pg_depend", "refclassid", "refobjid") if catalog == _PG_COLLATION
    }
    used |= {oid for [oid] in rows.select("pg_attribute", "attcollation", least_oid=FIRST_UNPINNED_OID)}
    for name, provider, *locale in rows.select(
        "pg_collation", "collname", "collprovider", "collcollate", "collctype", own, "collversion", oids=used
    ):
        user = f'collation "{decode_name(name, database.encoding)}" in database "{database.name}"'
        yield from _uses(database.name, user, chr(provider), *locale)


def _uses(database: str, user: str, provider: str, *stored: bytes | None) -> Iterator[Locale]:
    collate, ctype, own, version = (None if text is None else decode_name(text) for text in stored)
    if own and provider == ICU:
        yield Locale(database, user, ICU, own, version)
    if collate:
        yield Locale(database, user, LIBC, collate, version if provider == LIBC else None)
    if ctype and ctype != collate:
        yield Locale(database, user, LIBC, ctype, None)
