"""Keeps one single-user server open on a database, with the settings of the client that is asked for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pagelab.convert.finish.client_settings import Client
from pagelab.convert.preflight.requirements import SESSION_PRELOADS, preloaded_files
from pagelab.server import SingleUser, StatementFailed, from_hex, hex_of, identifier, literal
from pagelab.storage import Database, Relation, encode_name


class Sessions(ExitStack):
    """Opens a new session for each client, since a session cannot forget a custom setting or a library."""

    def __init__(
        self, bindir: Path, directory: Path, database: Database, options: Mapping[str, object]
    ) -> None:
        super().__init__()
        self._arguments = bindir, directory, os.fsdecode(encode_name(database.name)), options
        self._current: tuple[Client, SingleUser] | None = None

    def of(self, client: Client) -> SingleUser:
        if self._current is None or self._current[0] != client:
            self._current = None
            self.close()
            self._current = client, self.enter_context(SingleUser(*self._arguments))
            _log_in(self._current[1], client)
        return self._current[1]

    def current(self, otherwise: Client) -> SingleUser:
        """Return whichever session is open, for a query that no setting affects."""
        return self._current[1] if self._current else self.of(otherwise)


def _log_in(server: SingleUser, client: Client) -> None:
    """Do what the server does at a login, which single-user mode leaves out."""
    for name, value in client.settings:
        with suppress(StatementFailed):  # A login, too, goes on without a setting that has become invalid.
            server.run(
                f"SELECT set_config('search_path', {literal(client.search_path)}, true) IS NULL,"
                f" set_config({literal(name)}, {literal(value)}, false) IS NULL"
            )
    for name in SESSION_PRELOADS:
        [[listed]] = server.run(f"SELECT {hex_of(f'current_setting({literal(name)})')}")
        for file in preloaded_files(name, from_hex(listed)):
            server.run(f"LOAD {literal(file)}")


@contextmanager
def transaction(server: SingleUser, *, keeps: bool) -> Iterator[None]:
    server.run("BEGIN")
    try:
        yield
    except StatementFailed as error:
        if not error.is_fatal:
            server.run("ROLLBACK")
        raise
    server.run("COMMIT" if keeps else "ROLLBACK")


def sql_name(server: SingleUser, relation: Relation) -> str:
    """Return the quoted, qualified name. The server is asked, since Python's codecs alter some names."""
    [names] = server.run(
        f"SELECT {hex_of('nspname')}, {hex_of('relname')} FROM pg_class c"
        f" JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = {relation.oid}"
    )
    return ".".join(identifier(from_hex(name)) for name in names)
