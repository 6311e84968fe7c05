"""A read-only session on a user's running server. It waits for little, and never shows the password."""

import os
import re
from typing import Any, Self

from pagelab.base.debug_log import log_statement
from pagelab.errors import Refused, ServerFailed

Row = tuple[Any, ...]

_CONNECT_SECONDS = 5
# They are set for each transaction, so that nothing stays behind in a session that a pooler shares.
_BEGIN = (
    "BEGIN READ ONLY; SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL statement_timeout = '3s'; "
    "SET LOCAL lock_timeout = '200ms'; SET LOCAL idle_in_transaction_session_timeout = '10s'; "
    "SET LOCAL row_security = off; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0"
)
_SECRET_KEYS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_LASTING_KEYS = (
    "channel_binding",
    "gssencmode",
    "krbsrvname",
    "requirepeer",
    "sslcert",
    "sslcrl",
    "sslkey",
    "sslmode",
    "sslrootcert",
)


def is_conninfo(source: str | os.PathLike[str]) -> bool:
    """Tell a connection string from a path. A file that exists is always a path."""
    text = os.fspath(source)
    return not os.path.lexists(text) and bool(re.match(r"(?i)\s*((jdbc:)?postgres[\w+]*:/|\w+\s*=)", text))


class LiveServer:
    """A connection that lasts for a `with` block. The PG* variables and libpq's files apply, as for psql."""

    def __init__(self, conninfo: str, database: str | None = None, title: str = "the server") -> None:
        import psycopg.conninfo

        self._title = title
        try:
            self._parameters: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(conninfo)
        except (psycopg.Error, UnicodeError):  # The error would quote the string, with its password.
            raise Refused(
                "the connection string is not valid",
                hint='Write it like postgresql://user@host/database, "host=... dbname=..." or service=NAME.',
            ) from None
        if "@" in str(self._parameters.get("host", ""))[1:] or not re.fullmatch(
            r"[\d,]*", str(self._parameters.get("port", ""))
        ):
            raise Refused(  # The rest of such a password would be shown as the host or the port.
                "the connection string has no valid host and port",
                hint="In a URI, write the @ and / of a password as %40 and %2F, or put it in ~/.pgpass.",
            )
        self._parameters |= {"dbname": database} if database else {}
        public: dict[str, Any] = {
            key: value for key, value in self._parameters.items() if key not in _SECRET_KEYS
        }
        self.public_conninfo = psycopg.conninfo.make_conninfo(**public)

    def __enter__(self) -> Self:
        import psycopg

        defaults = {"connect_timeout": _CONNECT_SECONDS, "fallback_application_name": "pagelab"}
        parameters: dict[str, Any] = defaults | self._parameters | {"client_encoding": "UTF8"}
        try:
            self._connection: psycopg.Connection[Row] = psycopg.connect(
                **parameters, autocommit=True, prepare_threshold=None
            )
        except psycopg.Error as error:
            hint = "Check the address and the role. A password can go in ~/.pgpass or PGPASSWORD."
            raise Refused(f"cannot connect to {self._title}", detail=_one_line(error), hint=hint) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @property
    def major(self) -> int:
        return self._connection.info.server_version // 10000

    @property
    def parameters_in_use(self) -> dict[str, str]:
        """Return what reaches the same server as the same role in any environment, but for the password."""
        info = self._connection.info
        found = {key: value for key, value in info.get_parameters().items() if key in _LASTING_KEYS}
        return found | {"host": info.host, "port": str(info.port), "user": info.user}

    @property
    def password(self) -> str:
        """Return the password that the server asked for, wherever libpq found it."""
        return self._connection.info.password if self._connection.pgconn.used_password else ""

    def rows(self, query: str) -> list[Row]:
        import psycopg

        try:
            return self._run(query)
        except psycopg.Error as error:
            hint = "Nothing was changed. Try again when the server is less busy."
            raise ServerFailed(
                "the server did not answer a query", detail=_one_line(error), hint=hint
            ) from None

    def rows_if_allowed(self, query: str) -> list[Row] | None:
        """Return None if the role lacks the right, the query takes too long, or its table has gone."""
        try:
            return self.rows(query)
        except ServerFailed:
            if self._connection.broken:
                raise
            return None

    def databases(self) -> dict[int, str]:
        return dict(
            self.rows(
                "SELECT oid, datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY 2"
            )
        )

    def _run(self, query: str) -> list[Row]:
        log_statement(query)
        try:
            self._begin()
            return self._connection.execute(query.encode()).fetchall()
        finally:
            if not self._connection.broken:
                self._connection.execute("ROLLBACK")

    def _begin(self) -> None:
        import psycopg

        try:
            self._connection.execute(_BEGIN)
        except psycopg.Error:
            if not self._connection.broken:
                raise
            # A server or a pooler may end a session that is idle for the length of a window.
            self.__enter__()._connection.execute(_BEGIN)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") + "."
