"""Pauses, repoints and resumes a PgBouncer, through its console and its configuration file."""

import socket
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from pagelab.errors import Refused, ServerFailed
from pagelab.move.handover.pooler_file import Entry, read_entries, repoint, require_writable
from pagelab.move.sessions import cut_connection, server_message
from pagelab.move.sides import TITLES
from pagelab.move.state import Move, password_file, save_password
from pagelab.server import LiveServer, connect, identifier

NO_POOLER = "none"

_CONSOLE, _ANY_DATABASE = "pgbouncer", "*"


class PoolerUnreachable(ServerFailed):
    """PgBouncer's console could not be opened."""


class Pooler:
    def __init__(self, move: Move) -> None:
        assert move.pooler
        self._move = move
        login = {"dbname": _CONSOLE, "passfile": str(password_file(move.directory, "pooler"))}
        try:
            self._connection = connect(make_conninfo("", **move.pooler | login), "", 10)
        except psycopg.OperationalError as error:
            hint = f"Run the command again when it takes connections, or with --pgbouncer {NO_POOLER}."
            raise PoolerUnreachable(
                "cannot connect to PgBouncer", detail=server_message(error), hint=hint
            ) from None

    def find_entries(self) -> dict[str, dict[str, list[str]]]:
        """Return the entries that lead to the leader, each with its host and port for either side."""
        move, entries = self._move, self._entries()
        source_host = move.source["host"]
        host, port = (source_host, move.source["port"]) if move.leader == "source" else ("", str(move.port))
        own = [entry for entry in entries if entry.port == port and _is_same_host(entry.host, host)]
        if not own:
            raise Refused(
                f"no database of that PgBouncer leads to {TITLES[move.leader]}",
                detail=f"None of its entries has port {port} on {host or 'this machine'}.",
                hint="Name the PgBouncer that your applications use.",
            )
        require_writable(own)
        return {entry.name: self._addresses_of(entry) for entry in own}

    def _addresses_of(self, entry: Entry) -> dict[str, list[str]]:
        """Keep the entry's own way of naming this machine, if the other side is here too."""
        move, source_host = self._move, self._move.source["host"]
        own_host = entry.host if _is_same_host(entry.host, "") else move.address
        if _is_tcp(own_host) and _is_same_host(source_host, ""):
            source_host = own_host
        return {
            "source": [source_host, move.source["port"]],
            "new": [own_host if _is_tcp(own_host) else move.socket_directory or "localhost", str(move.port)],
            **move.pooler_entries.get(entry.name, {}),
            move.leader: [entry.host, entry.port],
        }

    def pause(self) -> None:
        """Return when the transactions under way have ended. New ones wait in the pooler."""
        for target in self._targets():
            self._run(f"PAUSE {target}")

    def lead_to_leader(self) -> None:
        move = self._move
        repoint(self._entries(), {name: sides[move.leader] for name, sides in move.pooler_entries.items()})
        self._run("RELOAD")
        for target in self._targets():
            with suppress(psycopg.errors.ProtocolViolation):  # It was not paused.
                self._run(f"RESUME {target}")

    def cut(self) -> None:
        cut_connection(self._connection)

    def close(self) -> None:
        self._connection.close()

    def _targets(self) -> list[str]:
        """Return the names to pause. An empty one pauses the whole pooler, as a wildcard entry requires."""
        names = self._move.pooler_entries
        return [""] if _ANY_DATABASE in names else [identifier(name) for name in names]

    def _entries(self) -> list[Entry]:
        settings = {row["key"]: row["value"] for row in self._run("SHOW CONFIG")}
        directory = Path.cwd()
        with suppress(OSError, ValueError):  # Its files may be named relative to where it runs.
            directory = Path(f"/proc/{int(Path(settings['pidfile']).read_text())}/cwd").resolve(strict=True)
        return read_entries(Path(settings["conffile"]), directory)

    def _run(self, command: str) -> list[dict[str, str]]:
        cursor = psycopg.ClientCursor(self._connection, row_factory=dict_row)  # The console parses only text.
        return cursor.fetchall() if cursor.execute(command.encode()).description else []


def choose_pooler(move: Move, conninfo: str | None) -> None:
    """Use this PgBouncer, or else that of the last switch, and find its entries for the leader."""
    chosen = move
    if conninfo:
        with LiveServer(conninfo, _CONSOLE, "PgBouncer") as console:
            chosen = replace(move, pooler=console.parameters_in_use)
            save_password(move.directory, "pooler", console.password)
    if chosen.pooler:
        with closing(Pooler(chosen)) as pooler:
            move.record(pooler=chosen.pooler, pooler_entries=pooler.find_entries())


def _is_tcp(host: str) -> bool:
    return bool(host) and host[0] not in "/@"


def _is_same_host(one: str, other: str) -> bool:
    """An empty host and a Unix socket both mean this machine."""
    first, second = _addresses(one), _addresses(other)
    return bool(first & second) or all(not found or any(map(_is_own, found)) for found in (first, second))


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)} if _is_tcp(host) else set()
    except socket.gaierror:
        return {host}


def _is_own(address: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return True
    return False
