"""Finds a port for a permanent server."""

import socket
from collections.abc import Collection
from pathlib import Path

from pagelab.errors import ServerFailed

_PORTS_TRIED = 100
_SOCKET_DIRECTORIES = ("/tmp", "/var/run/postgresql")


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except (OSError, OverflowError):
            return False
    return not any(Path(place, f".s.PGSQL.{port}.lock").exists() for place in _SOCKET_DIRECTORIES)


def free_port(first: int, reserved: Collection[int] = ()) -> int:
    for port in range(first, first + _PORTS_TRIED):
        if port not in reserved and is_port_free(port):
            return port
    raise ServerFailed(f"no port from {first} on is free", hint="Choose the new server's port yourself.")
