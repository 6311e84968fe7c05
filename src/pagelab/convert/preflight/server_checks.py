"""Asks the new server, on its empty cluster, whether it has everything that the old cluster needs."""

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
from pagelab.convert.old_cluster.relations import OldCluster
from pagelab.convert.preflight import requirements
from pagelab.convert.preflight.dictionaries import dictionary_blockers
from pagelab.convert.preflight.extensions import LackingExtensions
from pagelab.convert.preflight.libraries import unloadable_libraries
from pagelab.convert.preflight.new_server import NewServer
from pagelab.convert.preflight.requirements import ICU, LIBC, Locale
from pagelab.convert.results import Finding, finding_on, sentence
from pagelab.errors import ServerFailed
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.majors import major_version
from pagelab.server import Connection, Server

_IDLE = {
    "autovacuum": "off",
    "fsync": "off",
    "max_connections": 5,
    "max_logical_replication_workers": 0,
    "shared_buffers": "4MB",
}
# The keys are the words by which PostgreSQL names a method or a kind of connection that its build lacks.
_CONFIGURE_OPTIONS = {
    '"gss"': "--with-gssapi",
    "GSSAPI": "--with-gssapi",
    '"ldap"': "--with-ldap",
    '"pam"': "--with-pam",
    '"cert"': "--with-ssl=openssl",
    "SSL": "--with-ssl=openssl",
}


@contextmanager
def checking_server(new_server: NewServer) -> Iterator["ServerChecks"]:
    server = Server(new_server.install.bindir, new_server.empty_cluster, _IDLE)
    server.start()
    try:
        with server.connect() as connection:
            yield ServerChecks(new_server, server, connection)
    finally:
        server.stop(immediate=True)


def _build_hint(option: str) -> str:
    return f"Install the library's headers, and give `--spec configure={option}`."


class ServerChecks:
    def __init__(self, new_server: NewServer, server: Server, connection: Connection) -> None:
        self._new_server, self._server, self._connection = new_server, server, connection
        self._extensions: LackingExtensions | None = None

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

    def blockers(self, old: OldCluster, configuration: Configuration, *, verifies: bool) -> Iterator[Finding]:
        """Run every check that needs the new server. A new check of that kind is added here."""
        settings = configuration.settings_in(old.original)
        libraries = list(unloadable_libraries(self._server, old, settings, verifies=verifies))
        if path := configuration.settings.get("extension_control_path"):
            self._error("SELECT set_config('extension_control_path', %s, false)", path)
        self._extensions = LackingExtensions(old, self._new_server.install, self._connection, libraries)
        yield from self._extensions.blockers()
        for locale in set(requirements.locales(old)):
            yield from self._locale(locale)
        [[share]] = self._connection.execute("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'")
        yield from dictionary_blockers(old, Path(share))
        if self._error("SELECT '<a/>'::xml"):
            for table in requirements.tables_with_xml(old):
                yield finding_on(
                    table,
                    "feature",
                    "has xml values, and the new build lacks libxml",
                    hint=_build_hint("--with-libxml"),
                )
        yield from self._authentication(configuration)
        yield from self._settings(configuration.settings)

    def warnings(self, old: OldCluster, configuration: Configuration) -> Iterator[Finding]:
        """Call it after `blockers`, which looks for the extensions."""
        assert self._extensions is not None
        yield from self._extensions.warnings()

    def _error(self, statement: str | sql.Composed, *values: object) -> str:
        """Run a statement, and return its error message or an empty string."""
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
                _build_hint("--with-icu"),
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
        """Return a locale's version, using an existing row since CREATE COLLATION checks the encoding."""
        column = major_version(self._new_server.install.major).collation_locale_column
        with self._connection.transaction(force_rollback=True):
            self._connection.execute(
                f"UPDATE pg_collation SET collprovider = %(provider)s, collcollate = %(name)s,"
                f" {column} = %(name)s WHERE collname = 'POSIX'".encode(),
                locale._asdict(),
            )
            query = "SELECT pg_collation_actual_version(oid) FROM pg_collation WHERE collname = 'POSIX'"
            return self._connection.execute(query).fetchall()[0][0]

    def _authentication(self, configuration: Configuration) -> Iterator[Finding]:
        """Yield a blocker for each pg_hba.conf method that the build lacks. The file is only parsed."""
        [[path]] = self._connection.execute("SHOW hba_file").fetchall()
        with open(path, "w", errors="surrogateescape") as file:
            file.write(configuration.rules_without_files)
        for [error] in self._connection.execute(
            "SELECT DISTINCT error FROM pg_hba_file_rules WHERE error ~ 'not supported by this build'"
        ):
            option = next((option for word, option in _CONFIGURE_OPTIONS.items() if word in error), None)
            yield Finding(
                "authentication",
                f"pg_hba.conf has a rule that the new build cannot follow: {error}",
                "",
                _build_hint(option) if option else "Remove that rule; no build for Linux supports it.",
            )

    def _settings(self, settings: dict[str, str]) -> Iterator[Finding]:
        for name, value in settings.items() if self._complaint(settings) else ():
            if complaint := self._complaint({name: value}):
                hint = "Change it in the old configuration, or use a build that has what it needs."
                yield Finding(
                    "setting", f"the new server refuses the setting {name}", sentence(complaint), hint
                )

    def _complaint(self, settings: dict[str, str]) -> str:
        """Return the server's objection to these settings, or an empty string."""
        cluster, account = self._new_server.empty_cluster, server_account()
        path = cluster / "checked.conf"  # A setting may hold a password, so none is an argument.
        path.write_text(settings_text(settings | {"log_line_prefix": ""}), errors="surrogateescape")
        account.give(path)
        postgres = self._new_server.install.bindir / "postgres"
        try:
            run_program([postgres, "-D", cluster, f"--config_file={path}", "-C", "port"], account)
        except ServerFailed as error:
            messages = re.findall(r"(?:LOG|DETAIL|HINT): +(.*?)(?: in file .*)?$", error.detail, re.MULTILINE)
            return " ".join(messages) or error.detail
        return ""
