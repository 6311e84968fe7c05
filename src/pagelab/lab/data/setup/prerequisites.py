"""The roles and tablespaces that a setup file assumes, learnt from the server's errors.

A dump names roles and tablespaces without creating them, drops objects that a new cluster does not have, and
creates some that it has. Only the server knows every statement in which that can happen.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import LiteralString

from psycopg import sql

from pagelab.lab.data.setup.errors import SetupError
from pagelab.lab.data.setup.file import SetupFile
from pagelab.server import Connection

_USUAL_SUPERUSER = "postgres"
_BOOTSTRAP_SUPERUSER_OID = 10
_MISSING_ROLE = re.compile(r'role "(.+)" does not exist')
_EXISTING_ROLE = re.compile(r'role "(.+)" already exists')
_MISSING_TABLESPACE = re.compile(r'(?m)^(?:ERROR:  t|DETAIL:  T)ablespace "(.+)" does not exist')
_GRANT_DENIED = re.compile(r'permission denied to grant privileges as role "(.+)"')
# A dump's statements, and the errors that mean that their work is already done or is not needed.
_HARMLESS = (
    (
        r"DROP |ALTER .* DROP (CONSTRAINT|DEFAULT|IDENTITY)\b|SELECT pg_catalog.lo_unlink\(",
        r".* does not exist|could not find a function named .*",
    ),
    (r"DROP DATABASE ", r"cannot drop the currently open database"),
    (r"DROP ROLE ", r"current user cannot be dropped|cannot drop role .* required by the database system"),
    (r"CREATE (ROLE |DATABASE postgres |SCHEMA public;)", r".* already exists"),
    (r"SET \w+_timeout = 0;", r"unrecognized configuration parameter .*"),
    (r"$", r"invalid command \\(un)?restrict"),
)


@dataclass
class Prerequisites:
    """All variants share one instance, so that only the first load has to discover the prerequisites."""

    roles: dict[str, SetupError] = field(default_factory=dict)  # Each with the error that first named it.
    tablespaces: set[str] = field(default_factory=set)
    bootstrap_superuser: str = ""
    skipped: dict[int, set[str]] = field(default_factory=dict)  # The statements to omit, by line.
    is_rehearsed: bool = False

    def learn_objects(self, errors: Sequence[SetupError], setup: SetupFile) -> bool:
        """Note the roles and tablespaces that these errors ask for. Return whether any is new."""
        before = len(self.roles), len(self.tablespaces), self.bootstrap_superuser
        for error in errors:
            if _is_harmless(error, setup):
                continue
            if role := _MISSING_ROLE.fullmatch(error.message):
                if not role[1].startswith("pg_"):  # PostgreSQL reserves these names.
                    self.roles.setdefault(role[1], error)
            elif tablespace := _MISSING_TABLESPACE.search(error.text):
                self.tablespaces.add(tablespace[1])
            elif setup.is_dump and (grantor := _GRANT_DENIED.fullmatch(error.message)):
                # From 16, only the bootstrap superuser grants a role without being its member.
                self.bootstrap_superuser = self.bootstrap_superuser or grantor[1]
        return before != (len(self.roles), len(self.tablespaces), self.bootstrap_superuser)

    def learn_skips(self, errors: Sequence[SetupError], setup: SetupFile) -> bool:
        """Note the statements whose errors psql would print and pass over. Return whether any is new."""
        is_any_new = False
        for error in errors:
            if _is_harmless(error, setup) and error.statement not in self.skipped.get(error.line, ()):
                self.skipped.setdefault(error.line, set()).add(error.statement)
                is_any_new = True
        return is_any_new

    def root_cause(self, error: SetupError) -> SetupError:
        """Return the error to report. If a script creates a role too late, that is the role's first use."""
        existing = _EXISTING_ROLE.fullmatch(error.message)
        return self.roles.get(existing[1], error) if existing else error

    def provide(self, connection: Connection, setup: SetupFile) -> set[str]:
        """Create what is needed. Return the roles that are superusers only for the length of the load."""

        def real_name(name: str) -> str:
            query = "SELECT convert_from(%s, %s)"  # The server's errors came in the script's encoding.
            raw = name.encode(errors="surrogateescape")
            return str(connection.execute(query, [raw, setup.client_encoding]).fetchall()[0][0])

        if self.bootstrap_superuser:
            _rename_bootstrap_superuser(connection, real_name(self.bootstrap_superuser))
        for name in sorted(self.tablespaces):
            _run(connection, "CREATE TABLESPACE {} LOCATION ''", real_name(name))
        roles = set(map(real_name, self.roles)) - _role_names(connection)
        # A dump may create each object as its owner, and does not say what rights let the owner do that.
        for name in sorted(roles):
            _run(connection, "CREATE ROLE {} SUPERUSER" if setup.is_dump else "CREATE ROLE {}", name)
        return roles - {_USUAL_SUPERUSER} if setup.is_dump else set()


def demote_roles(connection: Connection, roles: set[str]) -> None:
    """Remove SUPERUSER from these roles, so that privileges and row security policies apply to them."""
    for name in sorted(roles & _role_names(connection)):
        _run(connection, "ALTER ROLE {} NOSUPERUSER", name)


def _is_harmless(error: SetupError, setup: SetupFile) -> bool:
    is_one_line_of_the_dump = error.line and not error.included_file and "\n" not in error.statement
    return bool(setup.is_dump and is_one_line_of_the_dump) and any(
        re.match(statement, error.statement) and re.fullmatch(message, error.message)
        for statement, message in _HARMLESS
    )


def _rename_bootstrap_superuser(connection: Connection, name: str) -> None:
    """Give the role that initdb made this name, and its old name to a new superuser."""
    query = "SELECT rolname FROM pg_roles WHERE oid = %s"
    [(old_name,)] = connection.execute(query, [_BOOTSTRAP_SUPERUSER_OID]).fetchall()
    if name in _role_names(connection):
        return
    successor = f"{old_name}_successor"
    _run(connection, "CREATE ROLE {} SUPERUSER LOGIN", successor)
    _run(connection, "SET SESSION AUTHORIZATION {}", successor)  # A session cannot rename its own user.
    _run(connection, "ALTER ROLE {} RENAME TO {}", old_name, name)
    connection.execute("RESET SESSION AUTHORIZATION")
    _run(connection, "ALTER ROLE {} RENAME TO {}", successor, old_name)


def _role_names(connection: Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT rolname FROM pg_roles")}


def _run(connection: Connection, template: LiteralString, *names: str) -> None:
    connection.execute(sql.SQL(template).format(*map(sql.Identifier, names)))
