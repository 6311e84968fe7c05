"""The meter for the bytes of WAL that a server generates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from pagelab.lab.load.client import Client, Operation
from pagelab.lab.meters.meter import Meter
from pagelab.lab.runs.samples import WAL
from pagelab.server import Connection

_POSITION = "SELECT pg_catalog.pg_wal_lsn_diff(pg_catalog.pg_current_wal_insert_lsn(), '0/0')"


class WalMeter(Meter):
    """It asks each server on a connection of its own, so that the workload's sessions stay untouched."""

    name = WAL

    def __init__(self) -> None:
        self.backend_pids: set[int] = set()
        self._connections: dict[Client, Connection] = {}
        self._closing = ExitStack()

    @contextmanager
    def attached(self, clients: Sequence[Client]) -> Iterator[None]:
        with self._closing:
            yield

    def start(self, client: Client) -> None:
        if client not in self._connections:
            connection = client.server.connect(client.placement.database)
            self._connections[client] = self._closing.enter_context(closing(connection))
            self.backend_pids.add(connection.info.backend_pid)
        self._before = self._position(client)

    def read(self, client: Client, operation: Operation) -> float:
        return self._position(client) - self._before

    def _position(self, client: Client) -> int:
        [(position,)] = self._connections[client].execute(_POSITION).fetchall()
        return int(position)
