"""Run Dask's scheduler or one of its workers, with a single port that only holders of the key can use."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from pagelab.errors import PagelabError, Refused
from pagelab.lab.rounds.remote.key import security
from pagelab.lab.rounds.remote.scheduler import connect, quiet_dask
from pagelab.progress import Notice, report_progress

_LAST_PORT = 65535
_JOIN_SECONDS = 60


def run_scheduler(host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `on_ready` is given the scheduler's address."""
    settings = security()
    from distributed import Scheduler

    _check_place(host, port)
    if not host.strip():  # To Dask that would mean every interface.
        raise Refused("--host is empty", hint="Give the address at which the other machines reach this one.")
    options = {"host": host, "port": port, "protocol": "tls", "dashboard": False, "security": settings}
    _serve(lambda: _without_http(Scheduler)(**options), "scheduler", on_ready)


def run_worker(address: str, host: str | None, port: int) -> None:
    """Serve until interrupted, or until the scheduler is gone."""
    settings = security()
    from distributed import Worker

    _check_place(host or "", port)
    if not address.startswith("tls://"):
        raise Refused(
            f'"{address}" is not a TLS address', hint="Give the one that `pagelab dask scheduler` prints."
        )
    with connect(address):  # A worker would try a wrong address or key forever, and print nothing.
        pass
    own_host = host or _address_towards(address)  # By default, Dask would listen on every interface.
    # A thread waits on each run's agent, which is a process of its own. So Dask has no memory to manage.
    options = {"nthreads": 2, "memory_limit": 0, "death_timeout": _JOIN_SECONDS, "security": settings}
    _serve(
        lambda: _without_http(Worker)(address, host=own_host, port=port, protocol="tls", **options),
        "worker",
        lambda own_address: report_progress(Notice(f"The worker at {own_address} has joined {address}.")),
    )
    report_progress(Notice("The scheduler has gone, so this worker ends."))


def _address_towards(scheduler_address: str) -> str:
    """Return this machine's address on the way to the scheduler."""
    from distributed.comm import get_address_host_port

    with socket.create_connection(get_address_host_port(scheduler_address), _JOIN_SECONDS) as connection:
        return str(connection.getsockname()[0])


def _check_place(host: str, port: int) -> None:
    if not 0 <= port <= _LAST_PORT:
        raise Refused(f"there is no port {port}", hint=f"Give 1 to {_LAST_PORT}, or 0 for any free one.")
    if "://" in host:
        raise Refused(
            f'"{host}" is not a host', hint="Give --host a name or an IP address, such as 10.0.0.1."
        )


def _without_http(node_class: Any) -> Any:
    """Return a subclass without Dask's HTTP server, which answers anyone and has no setting to disable it."""

    def start_http_server(node: Any, *_: object, **__: object) -> None:
        # The rest of Dask expects the server's object, so it is made with no pages, and closed at once.
        node_class.start_http_server(node, [], "127.0.0.1:0")
        node.http_server.stop()

    return type(node_class.__name__, (node_class,), {"start_http_server": start_http_server})


def _serve(make_node: Callable[[], Any], role: str, on_ready: Callable[[str], None]) -> None:
    async def serve() -> None:
        try:
            node = await make_node()
        except (OSError, RuntimeError, ValueError) as error:
            raise PagelabError(
                f"the {role} did not start",
                detail=f"{str(error.__cause__ or error).rstrip('.')}.",
                hint="Check that --host is an address of this machine, and that --port is free.",
            ) from None
        try:
            on_ready(node.address)
            await node.finished()
        finally:
            await node.close()

    with quiet_dask():
        asyncio.run(serve())
