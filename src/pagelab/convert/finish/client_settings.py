"""Works out the settings that a database's clients saw, which an index's functions may depend on."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from pagelab.convert.old_cluster.relations import ALL, DatabaseSchema
from pagelab.server import Session, identifier
from pagelab.storage import Database

# The conversion chooses these itself. They say where the server writes, whom it talks to, how much it may use
# and how long it may take, and none of them changes the value of an expression.
_OWNED = re.compile(
    r"(archive|autovacuum|checkpoint|debug|huge|ignore|log|primary|recovery|ssl|sync|syslog|trace|wal)\w*"
    r"|(default_)?transaction_\w+|\w+_(buffers|timeout|auth_delay)|\w*work_mem|m(in|ax)_wal_\w+|temp_\w+"
    r"|client_(encoding|min_messages)|default_table\w+|exit_on_error|io_method|lc_messages|restore_command|role"
    r"|bonjour|db_user_namespace|event_triggers|\w*reserved_connections"
    r"|session_authorization|summarize_wal|track_commit_timestamp|zero_damaged_pages"
)
_DEFAULT_SEARCH_PATH = '"$user", public'
_OWN_SCHEMA = re.compile(r'"\$user"|\$user')
# A write reaches a table from its parents, from views and rules on it, through a foreign key's action, and
# through a SECURITY DEFINER function, which may also be a trigger.
_WRITERS = """
    WITH RECURSIVE ways (source, target) AS (
        SELECT inhparent, inhrelid FROM pg_inherits
        UNION SELECT ev_class, refobjid FROM pg_rewrite r
            JOIN pg_depend ON classid = r.tableoid AND objid = r.oid
        UNION SELECT confrelid, conrelid FROM pg_constraint
            WHERE confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('n', 'd')
    ), entrances (oid) AS (SELECT {0}::oid UNION SELECT source FROM ways JOIN entrances ON target = oid
    ), direct AS (
        SELECT r.oid FROM pg_authid r, pg_class c JOIN entrances USING (oid)
        WHERE pg_has_role(r.oid, relowner, 'MEMBER')
            OR has_any_column_privilege(r.oid, c.oid, 'INSERT, UPDATE')
    )
    SELECT oid, rolsuper, oid = (SELECT relowner FROM pg_class WHERE oid = {0}) FROM pg_authid r
    WHERE rolcanlogin AND (oid IN (TABLE direct) OR EXISTS (
        SELECT FROM pg_proc p WHERE prosecdef AND proowner IN (TABLE direct)
        AND (prorettype = 'trigger'::regtype OR has_function_privilege(r.oid, p.oid, 'EXECUTE'))))
    ORDER BY 3 DESC, 2, 1
""".replace("\n", " ")


class Client(NamedTuple):
    """A session's database, and what it sets on top of the configuration files."""

    database: Database
    search_path: str
    settings: tuple[tuple[str, str], ...]


def without_owned(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if not _OWNED.fullmatch(name)}


class Clients:
    """The roles that can log in to one database, with their settings."""

    def __init__(self, schema: DatabaseSchema, configured: Mapping[str, str]) -> None:
        self._schema = schema
        self._names = {oid: _text(name) for oid, name in schema.rows.select("pg_authid", "oid", "rolname")}
        self._namespaces = {_text(name) for [name] in schema.rows.select("pg_namespace", "nspname")}
        self._configured = {"search_path": _DEFAULT_SEARCH_PATH} | {
            # The text search configuration is looked up through the client's search_path.
            name: configured[name]
            for name in ("search_path", "default_text_search_config")
            if name in configured
        }
        self.anyone = self._of_role(ALL)
        self._special = {role for role in self._names if self._of_role(role) != self.anyone}

    def writers_of(self, server: Session, table_oid: int) -> dict[Client, str]:
        """Return each kind of client that may have written the table's rows, with the name of one such role.

        Every superuser may write, so one counts only if it owns the table or has settings of its own.
        """
        if not self._special:
            return {self.anyone: ""}
        rows = server.run(_WRITERS.format(table_oid))
        writers: dict[Client, str] = {}
        for role, is_superuser, is_owner in rows:
            if is_superuser == "f" or is_owner == "t" or int(role) in self._special:
                writers.setdefault(self._of_role(int(role)), self._names[int(role)])
        return writers or {self.anyone: ""}

    def _of_role(self, role: int) -> Client:
        settings = self._configured | self._schema.settings_of(role)
        name = self._names.get(role)
        own_schema = identifier(name) if name and name in self._namespaces else identifier("")
        search_path = _OWN_SCHEMA.sub(lambda _: own_schema, settings.pop("search_path"))
        return Client(self._schema.database, search_path, tuple(sorted(without_owned(settings).items())))


def _text(name: bytes) -> str:
    return os.fsdecode(name.partition(b"\0")[0])
