"""Keeps one session of the new server open, in the database and with the settings that are asked for."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from pagelab.convert.finish.client_settings import Client
from pagelab.convert.preflight.requirements import SESSION_PRELOADS, preloaded_files
from pagelab.server import Session, StatementFailed, from_hex, hex_of, identifier, literal
from pagelab.storage import Database, Relation


class Sessions(ExitStack):
    """Opens a new session for each client, since a session cannot forget a custom setting or a library."""

    def __init__(self, connect: Callable[[Database], AbstractContextManager[Session]]) -> None:
        super().__init__()
        self._connect = connect
        self.client: Client | None = None

    def of(self, client: Client) -> Session:
        if self.client != client:
            self.client = None
            self.close()
            self._session = self.enter_context(self._connect(client.database))
            _log_in(self._session, client)
            self.client = client
        return self._session

    def current(self, otherwise: Client) -> Session:
        """Return whichever session is open in the client's database, for a query that no setting affects."""
        is_open = self.client and self.client.database == otherwise.database
        return self._session if is_open else self.of(otherwise)

    def abandon(self, error: BaseException) -> None:
        """Let go of a session that has failed, without waiting for a clean end."""
        self.client = None
        self.__exit__(type(error), error, error.__traceback__)


def _log_in(server: Session, client: Client) -> None:
    """Do what the server does at a login, which pagelab's own sessions go without."""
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
def transaction(server: Session, *, keeps: bool) -> Iterator[None]:
    server.run("BEGIN")
    try:
        yield
    except StatementFailed as error:
        if not error.is_fatal:
            server.run("ROLLBACK")
        raise
    server.run("COMMIT" if keeps else "ROLLBACK")


def sql_name(server: Session, relation: Relation) -> str:
    """Return the quoted, qualified name. The server is asked, since Python's codecs alter some names."""
    [names] = server.run(
        f"SELECT {hex_of('nspname')}, {hex_of('relname')} FROM pg_class c"
        f" JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = {relation.oid}"
    )
    return ".".join(identifier(from_hex(name)) for name in names)
