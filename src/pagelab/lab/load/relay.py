"""See the rows that pgbench receives. It discards them, so it is connected through a relay that reads along.

The relay serves one connection at a time, and keeps the answers of the last: pgbench connects once to look at
the server, and then once for each client.
"""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pagelab.lab.load.answers import Answer, Answers, Column
from pagelab.lab.load.client import seed_statement

# From PostgreSQL's frontend/backend protocol, version 3.
_QUERY, _READY_FOR_QUERY, _ROW_DESCRIPTION, _DATA_ROW, _COMMAND_COMPLETE = b"Q", b"Z", b"T", b"D", b"C"
_HEADER = struct.Struct("!cI")  # A message's type, and a length that includes these four bytes.
_FIELD = struct.Struct("!6xI8x")  # What follows a column's name. Only its type's OID is needed.
_COUNT, _LENGTH = struct.Struct("!H"), struct.Struct("!i")

_CHUNK_BYTES = 1 << 16


class Relay:
    def __init__(self, server_socket: Path, own_socket: Path, seed: float) -> None:
        self._server_socket, self._own_socket, self._seed = server_socket, own_socket, seed
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(own_socket))
        self._listener.listen()
        self.answers: Answers = {}

    def close(self) -> None:
        self._listener.close()
        self._own_socket.unlink()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Relay connections during the block. The client must end before the block does."""
        self._to_server = socket.socket(socket.AF_UNIX)
        thread = threading.Thread(target=self._accept, daemon=True)
        thread.start()
        try:
            yield
        finally:
            for connection in (self._listener, self._to_server):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        with suppress(OSError):  # Either end has gone, and pgbench reports that.
            while True:
                with self._listener.accept()[0] as client, self._to_server as server:
                    server.connect(str(self._server_socket))
                    requests = threading.Thread(target=_forward, args=(client, server), daemon=True)
                    requests.start()
                    try:
                        self._read_along(server, client)
                    finally:
                        with suppress(OSError):
                            client.shutdown(socket.SHUT_RDWR)
                        requests.join()
                self._to_server = socket.socket(socket.AF_UNIX)

    def _read_along(self, server: socket.socket, client: socket.socket) -> None:
        self.answers = {}
        columns: list[Column] = []
        with server.makefile("rb") as stream:
            for kind, body in _with_seeded_random(_messages(stream), server, self._seed):
                if kind == _ROW_DESCRIPTION:
                    columns = list(_columns(body))
                elif kind == _DATA_ROW:
                    self._answer_with(columns).add_row(columns, list(_cells(body)))
                elif kind == _COMMAND_COMPLETE:
                    self._answer_with(columns, body).end_statement(body.rstrip(b"\0"))
                    columns = []
                client.sendall(_message(kind, body))

    def _answer_with(self, columns: list[Column], tag: bytes = b"") -> Answer:
        """Identify a statement by its columns or command tag, since the server's reply does not name it."""
        if columns:
            name = f"the script's query of ({', '.join(column.name for column in columns)})"
        else:
            name = f"the script's {tag.decode(errors='replace').rstrip('0123456789 ' + chr(0))}"
        return self.answers.setdefault(name, Answer())


def _forward(client: socket.socket, server: socket.socket) -> None:
    with suppress(OSError):
        while chunk := client.recv(_CHUNK_BYTES):
            server.sendall(chunk)
        server.shutdown(socket.SHUT_WR)


def _with_seeded_random(
    messages: Iterator[tuple[bytes, bytes]], server: socket.socket, seed: float
) -> Iterator[tuple[bytes, bytes]]:
    """Seed the server's random() before the client sends anything. pgbench's seed does not reach it."""
    for kind, body in messages:
        if kind == _READY_FOR_QUERY:
            server.sendall(_message(_QUERY, seed_statement(seed).encode() + b"\0"))
            break
        yield kind, body
    for kind, body in messages:
        if kind == _READY_FOR_QUERY:
            yield kind, body
            break
    yield from messages


def _messages(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, length = _HEADER.unpack(header)
        if len(body := stream.read(length - _LENGTH.size)) == length - _LENGTH.size:
            yield kind, body


def _message(kind: bytes, body: bytes) -> bytes:
    return _HEADER.pack(kind, len(body) + _LENGTH.size) + body


def _columns(body: bytes) -> Iterator[Column]:
    position = _COUNT.size
    while position < len(body):
        end_of_name = body.index(0, position)
        [type_oid] = _FIELD.unpack_from(body, end_of_name + 1)
        yield Column(body[position:end_of_name].decode(errors="replace"), type_oid)
        position = end_of_name + 1 + _FIELD.size


def _cells(body: bytes) -> Iterator[bytes | None]:
    position = _COUNT.size
    while position < len(body):
        [length] = _LENGTH.unpack_from(body, position)
        start = position + _LENGTH.size
        position = start + max(length, 0)
        yield body[start:position] if length >= 0 else None
