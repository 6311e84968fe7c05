"""Reports the extensions and libraries that the new build lacks, with one command that builds them all."""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pagelab.build import Install, kept_in, package_for
from pagelab.convert.old_cluster.relations import OldCluster
from pagelab.convert.preflight import requirements
from pagelab.convert.preflight.libraries import Unloadable
from pagelab.convert.results import Finding, sentence
from pagelab.errors import PagelabError
from pagelab.registry.clusters import build_for
from pagelab.server import Connection

# These are parts of PostgreSQL, which are built only with an option of configure.
_OPTIONAL_PARTS = {
    r"(\w+_)?plperlu?": "--with-perl",
    r"(\w+_)?plpython3u?": "--with-python",
    r"pltclu?": "--with-tcl",
    r"sepgsql": "--with-selinux",
    r"pgcrypto|sslinfo": "--with-ssl=openssl",
    r"uuid-ossp": "--with-uuid=e2fs",
    r"xml2|pgxml": "--with-libxml",
}
# The install command would take any other name for an option, a SPEC, a path or a URL.
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.+-]*", re.ASCII)


class LackingExtensions:
    def __init__(
        self, old: OldCluster, install: Install, connection: Connection, libraries: Sequence[Unloadable]
    ) -> None:
        self._old, self._connection, self._libraries = old, connection, libraries
        self._build = install.build if install.build and not install.build.is_stock else None
        self._available: dict[str, str] = dict(
            connection.execute("SELECT name, default_version FROM pg_available_extensions")
        )
        self._used = [
            (schema.database.name, name, version)
            for schema in old.schemas
            for name, version in requirements.extensions(schema).items()
        ]

    def blockers(self) -> Iterator[Finding]:
        for library in self._libraries:
            reason = f'{library.user} the library "{library.file}", which the new build cannot load'
            hint = f"{self._remedy(self._name_of(library))}, or remove what needs it."
            yield Finding("library", reason, sentence(library.error), hint, library.database)

    def warnings(self) -> Iterator[Finding]:
        for database, name, version in self._used:
            subject = f'extension "{name}" of database "{database}"'
            if name not in self._available:
                yield Finding(
                    "extension",
                    f"{subject} is not installed in the new build",
                    "Its objects are carried over, but it cannot be updated, nor a dump of it restored.",
                    f"{self._remedy(name)}.",
                    database,
                )
            elif not self._knows(name, version):
                yield Finding(
                    "extension",
                    f"{subject} has version {version}, which the new build does not know",
                    f"The new build has {self._available[name]}, whose library may lack some functions.",
                    "Give `pagelab extension install` that version or a later one, as NAME@VERSION.",
                    database,
                )

    def _knows(self, name: str, version: str) -> bool:
        """Tell whether any script of the new build installs this version, or updates from it or to it."""
        query = (
            "SELECT FROM pg_available_extension_versions WHERE name = %(name)s AND version = %(version)s"
            " UNION ALL SELECT FROM pg_extension_update_paths(%(name)s) WHERE source = %(version)s"
        )
        values = {"name": name, "version": version}
        return version == self._available[name] or bool(self._connection.execute(query, values).fetchall())

    def _name_of(self, library: Unloadable) -> str:
        """Return the name to install for a library, or "" if installing into the build would not help."""
        file = library.file.removeprefix("$libdir/")
        if "/" in file or not library.is_missing:
            return ""
        owner = self._owners.get(file, "")
        # An extension that is there already only calls this library, which comes from another.
        return owner if owner and owner not in self._available else file.removesuffix(".so")

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        owners = (requirements.library_owners(schema) for schema in self._old.schemas)
        return {file.removeprefix("$libdir/"): name for one in owners for file, name in one.items()}

    def _remedy(self, name: str) -> str:
        if option := _configure_option(name):
            return f"It is a part of PostgreSQL: use a build that has it, with --spec configure={option}"
        if not _PLAIN_NAME.fullmatch(name):
            return "Compile it for the new server, and put it where the server looks for it"
        if not self._build:
            return "Install it for the new server, as --spec bindir=DIR,extension=SOURCE does in a copy"
        return f"Build all that the new server lacks with `{self._command}`"

    @functools.cached_property
    def _command(self) -> str:
        """Prefer the source that the old cluster's build keeps, which is the version that it has run."""
        assert self._build
        lacking = {name for _, name, _ in self._used if name not in self._available}
        lacking |= set(map(self._name_of, self._libraries))
        kept = []
        with suppress(PagelabError):  # pagelab has no build for the old cluster.
            kept = kept_in(build_for(self._old.original))
        names, donor = set(), []
        for name in lacking:
            if not _PLAIN_NAME.fullmatch(name) or _configure_option(name):
                continue
            if found := next((one for one in kept if one.is_called(name)), None):
                names.add(found.name if _PLAIN_NAME.fullmatch(found.name) else name)
                donor = ["--from", found.build.name]
            else:
                names.add(package_for(name))
        return shlex.join(["pagelab", "extension", "install", *sorted(names), self._build.name, *donor])


def _configure_option(name: str) -> str:
    return next((option for pattern, option in _OPTIONAL_PARTS.items() if re.fullmatch(pattern, name)), "")
