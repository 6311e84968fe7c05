"""Asks the new server, on its empty cluster, whether it has all that the old cluster needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg import sql

from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from pagelab.base.units import parse_size
from pagelab.convert.config.block_units import WITHOUT_UNIT, BlockSetting
from pagelab.convert.config.translation import Configuration
from pagelab.convert.old_cluster.schema import OldCluster
from pagelab.convert.preflight import requirements as needs
from pagelab.convert.preflight.dictionaries import dictionary_blockers
from pagelab.convert.preflight.libraries import library_blockers
from pagelab.convert.preflight.new_server import Target
from pagelab.convert.preflight.requirements import ICU, LIBC, Locale
from pagelab.convert.request import Request
from pagelab.convert.results import Finding, finding_on, sentence
from pagelab.errors import ServerFailed
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.majors import (
    major_version,
)
from pagelab.server import Connection, Server

_IDLE = {
    "autovacuum": "off",
    "fsync": "off",
    "max_connections": 5,
    "max_logical_replication_workers": 0,
    "shared_buffers": "4MB",
}
_BUILD_HINT = (
    "Install the library and its headers and build again, or name the option: --spec configure=--with-ldap"
)


@contextmanager
def probing(target: Target) -> Iterator["Probe"]:
    server = Server(target.install.bindir, target.empty_cluster, _IDLE)
    server.start()
    try:
        with server.connect() as connection:
            yield Probe(target, server, connection)
    finally:
        server.stop(immediate=True)


class Probe:
    def __init__(self, target: Target, server: Server, connection: Connection) -> None:
        self._target, self._server, self._connection = target, server, connection

    def block_settings(self) -> dict[str, BlockSetting]:
        rows = self._connection.execute(
            "SELECT name, coalesce(unit, current_setting('block_size')), boot_val::int, min_val::int,"
            " max_val::int FROM pg_settings"
            " WHERE unit ~ '^[0-9]+kB$' AND context <> 'internal' OR name = ANY (%s)",
            [list(WITHOUT_UNIT)],
        )
        return {name: BlockSetting(parse_size(unit), *limits) for name, unit, *limits in rows}

    def has_lz4(self) -> bool:
        return not self._error("SET default_toast_compression = lz4")

    def blockers(
        self, old: OldCluster, configuration: Configuration | None, request: Request
    ) -> Iterator[Finding]:
        settings = configuration.settings if configuration else {}
        yield from library_blockers(
            self._server,
            old,
            configuration.settings_in(request.old) if configuration else {},
            verifies=request.verify,
        )
        for locale in set(needs.locales(old)):
            yield from self._locale(locale)
        [[share]] = self._connection.execute(
            "SELECT setting FROM pg_config WHERE name = 'SHAREDIR'"
        ).fetchall()
        yield from dictionary_blockers(old, request.old, Path(share))
        if self._error("SELECT '<a/>'::xml"):
            for table in needs.tables_with_xml(old):
                yield finding_on(
                    table, "feature", "has xml values, and the new build lacks libxml", hint=_BUILD_HINT
                )
        if configuration:
            yield from self._authentication(configuration)
            yield from self._settings(settings)

    def warnings(self, old: OldCluster, configuration: Configuration | None) -> Iterator[Finding]:
        if configuration and (path := configuration.settings.get("extension_control_path")):
            self._error("SELECT set_config('extension_control_path', %s, false)", path)
        available = {name for [name] in self._connection.execute("SELECT name FROM pg_available_extensions")}
        for schema in old.schemas:
            for name in set(needs.extensions(schema)) - available:
                database = schema.database.name
                yield Finding(
                    "extension",
                    f'extension "{name}" of database "{database}" is not installed in the new build',
                    "Its objects are carried over, but it cannot be updated, nor a dump of it restored.",
                    "Add it with `pagelab extension install`.",
                    database,
                )

    def _error(self, statement: str | sql.Composed, *values: object) -> str:
        try:
            self._connection.execute(
                statement.encode() if isinstance(statement, str) else statement, values or None
            )
        except psycopg.Error as error:
            return error.diag.message_primary or str(error)
        return ""

    def _locale(self, locale: Locale) -> Iterator[Finding]:
        if locale.provider == LIBC and self._error("SELECT set_config('lc_time', %s, true)", locale.name):
            reason = f'{locale.user} needs the locale "{locale.name}", which this machine lacks'
            yield Finding("locale", reason, "", "Generate it, with locale-gen or localedef.", locale.database)
        elif locale.provider == ICU and self._error("SELECT 'pg_catalog.\"und-x-icu\"'::regcollation"):
            yield Finding(
                "feature",
                f"{locale.user} needs ICU, which the new build lacks",
                "",
                _BUILD_HINT,
                locale.database,
            )
        elif locale.version and (actual := self._version_of(locale)) != locale.version:
            yield Finding(
                "locale",
                f"{locale.user} has version {locale.version}, and the new server's has {actual}",
                "Indexes keep their order, which another version of the library may not agree with.",
                "Use a build with the same library. If the old server has the new one too, REINDEX there "
                "and run ALTER ... REFRESH (COLLATION) VERSION.",
                locale.database,
            )

    def _version_of(self, locale: Locale) -> object:
        """CREATE COLLATION would refuse a locale of another encoding, so borrow an existing row."""
        own = major_version(self._target.install.major).collation_locale_column
        with self._connection.transaction(force_rollback=True):
            self._connection.execute(
                f"UPDATE pg_collation SET collprovider = %(provider)s, collcollate = %(name)s,"
                f" {own} = %(name)s WHERE collname = 'POSIX'".encode(),
                locale._asdict(),
            )
            query = "SELECT pg_collation_actual_version(oid) FROM pg_collation WHERE collname = 'POSIX'"
            return self._connection.execute(query).fetchall()[0][0]

    def _authentication(self, configuration: Configuration) -> Iterator[Finding]:
        """The view reads the file anew. The server is not told to reload, and keeps its own rules."""
        [[path]] = self._connection.execute("SHOW hba_file").fetchall()
        with open(path, "w", errors="surrogateescape") as file:
            file.write(configuration.rules_without_files)
        for [error] in self._connection.execute(
            "SELECT DISTINCT error FROM pg_hba_file_rules WHERE error ~ 'not supported by this build'"
        ):
            yield Finding(
                "authentication",
                f"pg_hba.conf has a rule that the new build cannot follow: {error}",
                "",
                _BUILD_HINT,
            )

    def _settings(self, settings: dict[str, str]) -> Iterator[Finding]:
        for name, value in settings.items() if self._complaint(settings) else ():
            if complaint := self._complaint({name: value}):
                hint = "Change it in the old configuration, or use a build that has what it needs."
                yield Finding(
                    "setting", f"the new server refuses the setting {name}", sentence(complaint), hint
                )

    def _complaint(self, settings: dict[str, str]) -> str:
        cluster, account = self._target.empty_cluster, server_account()
        path = cluster / "probe.conf"  # Not arguments: a setting may hold a password.
        path.write_text(settings_text(settings | {"log_line_prefix": ""}), errors="surrogateescape")
        account.give(path)
        try:
            run_program(
                [
                    self._target.install.bindir / "postgres",
                    "-D",
                    cluster,
                    f"--config_file={path}",
                    "-C",
                    "port",
                ],
                account,
            )
        except ServerFailed as error:
            said = re.findall(r"(?:LOG|DETAIL|HINT): +(.*?)(?: in file .*)?$", error.detail, re.MULTILINE)
            return " ".join(said) or error.detail
        return ""
