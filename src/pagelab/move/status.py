"""`move status`. It only reads, and can run beside another command."""

import re
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.base.accounts import StrPath
from pagelab.debian import DebianCluster
from pagelab.move.copying import new_server
from pagelab.move.replication.lag import lag_and_held_bytes
from pagelab.move.replication.stoppage import NO_WORKER, stoppage
from pagelab.move.sessions import ALLOW_DDL, server_message
from pagelab.move.sides import Sides, Unreachable, sides_of
from pagelab.move.state import ENDED_PHASES, Move, Phase, SideName

_FOLLOWING_PHASES = ("following", "switched", "returned")
# A worker that was just enabled can take wal_retrieve_retry_interval to start, by default 5 s.
_START_SECONDS, _LOOK_SECONDS = 6, 0.1


@dataclass(frozen=True)
class MoveStatus:
    new: Path
    phase: Phase
    leader: SideName  # The side that takes writes.
    is_settled: bool  # If not, a switch is under way or was interrupted.
    has_way_back: bool
    port: int | None
    socket_directory: str | None
    max_wal_bytes: int
    pause_seconds: float | None
    debian_cluster: DebianCluster | None
    lag_bytes: int | None = None
    held_wal_bytes: int | None = None
    stopped_because: str | None = None
    follower_psql: str | None = None  # A command that enters the closed side.
    compared_rows: int | None = None


def move_status(new: StrPath) -> MoveStatus:
    return status_of(Move.read(new))


def status_of(move: Move) -> MoveStatus:
    status = MoveStatus(
        move.new,
        move.phase,
        move.leader,
        move.is_settled,
        move.has_way_back,
        move.port,
        move.socket_directory,
        move.max_wal_bytes,
        move.pause_seconds,
        move.debian_cluster,
    )
    if move.phase in ENDED_PHASES:
        return status
    with sides_of(move, only_reads=True) as sides:
        try:
            lag, held = lag_and_held_bytes(sides.leader, move)
            status = replace(status, lag_bytes=lag, held_wal_bytes=held)
            if move.phase in _FOLLOWING_PHASES and (move.leader == "source" or move.has_way_back):
                status = replace(status, follower_psql=_psql(sides), stopped_because=_lasting_stoppage(sides))
        except Unreachable as error:
            cause = f"{error.message[:1].upper()}{error.message[1:]}. {error.detail}".strip()
            if move.socket_directory and not new_server.is_running(move):
                cause = "The new server is not running."
            return replace(status, stopped_because=cause)
        except psycopg.Error as error:
            return replace(status, stopped_because=server_message(error))
    return status


def _lasting_stoppage(sides: Sides) -> str | None:
    deadline = time.monotonic() + _START_SECONDS
    while causes := [cause for database in sides.move.databases if (cause := stoppage(sides, database))]:
        if time.monotonic() > deadline or not all(NO_WORKER in cause for cause in causes):
            return " ".join(causes)
        time.sleep(_LOOK_SECONDS)
    return None


def _psql(sides: Sides) -> str:
    own = {name: sides.follower.parameters[name] for name in ("host", "port", "user", "passfile")}
    # As the move's own role, an object without a schema would go into the move's schema, which has its name.
    role = re.sub(r"[\\\s]", r"\\\g<0>", sides.move.source["user"])
    options = f"-c session_preload_libraries= -c {ALLOW_DDL}=on -c role={role}"
    return shlex.join(["psql", make_conninfo(**own, dbname=sides.follower.databases[0], options=options)])
