"""The record of a move, in a directory beside the new cluster.

One side is the leader, which alone may take writes; the other follows it, closed. Every change to a server is
recorded before it is made and can be made twice, so a command that was killed is simply run again.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pagelab.base.accounts import StrPath, server_account
from pagelab.base.files import make_public_directory, sync_directory, write_atomically, write_json
from pagelab.debian import DebianCluster
from pagelab.errors import Corrupt, Refused, unreadable
from pagelab.registry.builds import read_record

NAME = "pagelab_move"  # The name of the schema, publication, subscription and role that a move makes.
FORMAT_VERSION = 1

SideName = Literal["source", "new"]
Phase = Literal[
    "preparing",
    "copying",
    "starting",
    "following",
    "switching",
    "switched",
    "returning",
    "returned",
    "finishing",
    "finished",
    "aborting",
    "aborted",
]
STARTING_PHASES: tuple[Phase, ...] = ("preparing", "copying", "starting")
ENDED_PHASES: tuple[Phase, ...] = ("finished", "aborted")

_STATE_FILE = "move.json"
_LOCK_WAIT_SECONDS = 20
_REMEDY = 'Restore it, or see "Cleaning up by hand" in the manual of `pagelab move`.'


@dataclass
class Move:
    new: Path
    id: str
    source: dict[str, str]  # The connection parameters, without the password.
    system_identifier: int
    databases: dict[str, int]  # The names and OIDs of those that are replicated.
    role_oids: list[int]  # These roles have the same OID on both sides.
    address: str  # Where the source reaches the new server; empty for its Unix socket.
    max_wal_bytes: int
    has_way_back: bool
    phase: Phase = "preparing"
    leader: SideName = "source"
    position: str = ""  # The follower lacks the leader's commits from this LSN on.
    is_settled: bool = True  # It is False while the servers may not yet be as `leader` says.
    wal_limit_before: str | None = None  # None if it is unchanged, and empty if ALTER SYSTEM had not set it.
    # For each database, the OIDs of the tables whose replica identity is changed, and what it was.
    identities_before: dict[str, dict[str, str]] = field(default_factory=dict)
    bindir: str = ""  # It is empty if pagelab chooses the build at each start.
    debian_name: str = ""  # The name under which the new cluster is to be registered with Debian's tools.
    debian_configuration: str = ""  # Its directory there. It is recorded just before it is made.
    is_set_up: bool = False  # The new cluster is closed, and has the move's role.
    port: int | None = None
    socket_directory: str | None = None
    pooler: dict[str, str] | None = None
    pooler_entries: dict[str, dict[str, list[str]]] = field(
        default_factory=dict
    )  # Each side's host and port.
    pause_seconds: float | None = None
    triggers_to_restore: dict[str, list[list[str]]] = field(default_factory=dict)  # It is filled at the end.
    cleaned: list[SideName] = field(default_factory=list)

    @classmethod
    def find(cls, new: Path) -> Self | None:
        if (fields := _read(directory_of(new) / _STATE_FILE)) is None:
            return None
        try:
            return cls(new, **fields)
        except TypeError:
            raise Corrupt(f'"{directory_of(new) / _STATE_FILE}" is damaged', hint=_REMEDY) from None

    @classmethod
    def read(cls, new: StrPath) -> Self:
        if move := cls.find(Path(new).resolve()):
            return move
        raise Refused(
            f'no move to "{new}" has been started',
            detail=f'There is no "{directory_of(Path(new).resolve()) / _STATE_FILE}".',
            hint="Name the new cluster's directory, as it was given to `pagelab move start`.",
        )

    @property
    def directory(self) -> Path:
        return directory_of(self.new)

    @property
    def work_directory(self) -> Path:
        return self.directory / "copy"

    @property
    def debian_cluster(self) -> DebianCluster | None:
        """Return the new cluster as Debian's tools know it, if they do."""
        if not self.debian_configuration:
            return None
        directory = Path(self.debian_configuration)
        cluster = DebianCluster(int(directory.parent.name), directory.name, directory)
        return cluster if cluster.holds(self.new) else None

    @property
    def follower(self) -> SideName:
        return "new" if self.leader == "source" else "source"

    def slot_name(self, database: str) -> str:
        return f"{NAME}_{self.id}_{self.databases[database]}"

    def record(self, **changes: Any) -> None:
        fields = asdict(self) | changes
        del fields["new"]
        self._write(_STATE_FILE, fields)
        vars(self).update(changes)

    def delete_all_but_record(self) -> None:
        for path in self.directory.iterdir():
            if path.name != _STATE_FILE:
                path.unlink()

    def save_definitions(self, side: SideName, definitions: dict[str, str]) -> None:
        self._write(f"{side}-definitions.json", {"definitions": definitions})

    def saved_definitions(self, side: SideName) -> dict[str, str]:
        path = self.directory / f"{side}-definitions.json"
        if (fields := _read(path)) is None:
            raise Corrupt(f'"{path}" is missing', hint=_REMEDY)
        return dict(fields["definitions"])

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        write_json(self.directory / name, {"format_version": FORMAT_VERSION, **fields}, 0o600)
        sync_directory(self.directory)  # A power failure must not bring back an earlier leader.


def directory_of(new: Path) -> Path:
    return new.with_name(f"{new.name}.move")


def password_file(directory: Path, peer: str) -> Path:
    return directory / f"{peer}.pgpass"


def save_password(directory: Path, peer: str, password: str) -> Path:
    """Keep a password where libpq finds it, for pagelab and for the programs and the server that it runs."""
    path, escaped = password_file(directory, peer), password.replace("\\", "\\\\").replace(":", "\\:")
    write_atomically(path, f"*:*:*:*:{escaped}\n" if password else "", 0o600)
    server_account().give(path)
    return path


@contextmanager
def exclusively(new: Path) -> Iterator[None]:
    """Let one command at a time work on a move."""
    directory, deadline = make_public_directory(directory_of(new)), time.monotonic() + _LOCK_WAIT_SECONDS
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                hint = "Wait for it to end, or interrupt it. `pagelab move status` shows where it is."
                raise Refused(f'another command is working on the move to "{new}"', hint=hint)
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def opened(new: StrPath) -> Iterator[Move]:
    with exclusively(Move.read(new).new):
        yield Move.read(new)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return read_record(str(path), FORMAT_VERSION, _REMEDY)
    except PermissionError as error:
        raise unreadable(path, error) from None
