"""What a move needs to know about the source before it begins."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.base.files import free_bytes
from pagelab.convert import Blocked, Finding
from pagelab.errors import PagelabError
from pagelab.move.sides import Side
from pagelab.pgdata.control import ClusterFormat, read_control
from pagelab.pgdata.majors import READABLE_MAJORS, READABLE_RANGE
from pagelab.server import LiveServer

TABLESPACES = "SELECT spcname, path FROM pg_tablespace, pg_tablespace_location(oid) path WHERE path LIKE '/%'"

_FORMAT = """
    SELECT pg_control_version, catalog_version_no, database_block_size, wal_block_size,
        blocks_per_segment::int8 * database_block_size
    FROM pg_control_system(), pg_control_init()
"""
# A session in a template would make CREATE DATABASE fail, so templates are not replicated.
_DATABASES = """
    SELECT datname, oid FROM pg_database WHERE datallowconn AND NOT datistemplate AND datconnlimit <> -2
    ORDER BY oid
"""


@dataclass(frozen=True)
class Source:
    side: Side
    parameters: dict[str, str]
    password: str = field(repr=False)
    major: int
    format: ClusterFormat
    system_identifier: int
    databases: dict[str, int]
    settings: dict[str, str]  # In their base units, as pg_settings has them.
    tablespaces: dict[str, str]  # The names and directories of those outside the data directory.
    data_bytes: int
    own_address: str  # This machine's address as the source sees it; empty over a Unix socket.

    def number(self, setting: str) -> int:
        return int(self.settings[setting])

    def free_wal_bytes(self) -> int | None:
        """Return the room on the disk of the source's WAL, if that can be seen from this machine."""
        directory = Path(self.settings["data_directory"])
        try:
            is_here = read_control(directory).system_identifier == self.system_identifier
        except (PagelabError, OSError):
            return None
        return free_bytes(directory / "pg_wal") if is_here else None


@contextmanager
def opened_source(conninfo: str) -> Iterator[Source]:
    with LiveServer(conninfo) as server:
        parameters, password, major = server.parameters_in_use, server.password, server.major
        databases = _require_movable(server)
    login = parameters | {"password": password}
    with closing(Side("source", login, databases, "pagelab")) as side:
        control = side.control
        yield Source(
            side,
            parameters,
            password,
            major,
            ClusterFormat(*control.run(_FORMAT)[0]),
            control.value("SELECT system_identifier FROM pg_control_system()"),
            databases,
            control.mapping("SELECT name, setting FROM pg_settings"),
            control.mapping(TABLESPACES),
            int(control.value("SELECT sum(pg_database_size(oid)) FROM pg_database")),
            control.value("SELECT coalesce(host(inet_client_addr()), '')"),
        )


def _require_movable(server: LiveServer) -> dict[str, int]:
    """Raise the blockers that leave nothing else to be checked, or return the databases to replicate."""
    [(role, is_superuser, is_standby)] = server.rows(
        "SELECT session_user, rolsuper, pg_is_in_recovery() FROM pg_roles WHERE rolname = session_user"
    )
    blockers = list(_unusable_names(server))
    databases = {} if blockers else {row[0]: row[1] for row in server.rows(_DATABASES)}
    if server.major not in READABLE_MAJORS:
        reason = f"the source runs PostgreSQL {server.major}"
        blockers.append(Finding("version", reason, hint=f"A move needs one of {READABLE_RANGE}."))
    if not is_superuser:
        detail = "A move copies all files, publishes all tables and closes the server."
        blockers.append(Finding("rights", f'role "{role}" is no superuser', detail, "Connect as one."))
    if is_standby:
        hint = "Name its primary, and give this standby with --from."
        blockers.append(Finding("standby", "the source is a standby", hint=hint))
    if not databases and not blockers:
        reason = "the source has no database but templates"
        blockers.append(Finding("database", reason, hint="Make a new cluster with `pagelab initdb`."))
    if blockers:
        raise Blocked(blockers)
    return databases


def _unusable_names(server: LiveServer) -> Iterator[Finding]:
    """The driver sends a database's name in UTF-8, and the server looks it up without converting it."""
    query = r"SELECT replace(datname, E'\\', E'\\\\')::bytea, getdatabaseencoding() FROM pg_database"
    for stored, encoding in server.rows(f"{query} WHERE datallowconn"):
        name = stored.decode(errors="backslashreplace")
        if not stored.isascii() and (encoding != "UTF8" or name.encode() != stored):
            yield Finding(
                "database",
                f'the name of database "{name}" cannot be used to connect',
                "It is not ASCII, and is not stored in UTF-8.",
                "Rename it for the move.",
            )
