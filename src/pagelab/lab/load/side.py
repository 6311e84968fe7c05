"""A side of a comparison: one variant's server, and the client that makes it work."""

from pagelab.lab.load.client import Client, Placement
from pagelab.lab.load.pgbench import PgbenchClient
from pagelab.lab.load.replay import ReplayClient
from pagelab.lab.load.statements import StatementClient
from pagelab.lab.statement_log.client import LogClient
from pagelab.lab.study.settings import SUPERUSER, as_arguments
from pagelab.lab.study.workload import Kind, Workload
from pagelab.server import Server

_CLIENTS: dict[Kind, type[Client]] = {
    "sql": StatementClient,
    "pgbench": PgbenchClient,
    "replay": ReplayClient,
    "log": LogClient,
}


class Side:
    def __init__(self, workload: Workload, placement: Placement) -> None:
        self.placement = placement
        arguments = as_arguments(placement.settings)
        self.server = Server(placement.server_bindir, placement.directory, arguments, superuser=SUPERUSER)
        self.client = _CLIENTS[workload.kind](workload, placement, self.server)
        self.server.cores = self.client.server_cores

    def launch(self) -> None:
        """Start the server without waiting for it, so that all sides start up at once."""
        if not self.client.starts_server:
            self.server.launch()

    def get_ready(self) -> None:
        if not self.client.starts_server:
            self.server.start()
        self.client.connect()

    def begin_stop(self, *, immediate: bool) -> None:
        self.client.disconnect()
        self.server.begin_stop(immediate=immediate)
