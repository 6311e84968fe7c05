"""Makes a stopped copy of the source that is ready to be converted, and finds the LSN at which it ends."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree
from pagelab.convert import bindir_for, bindir_for_format
from pagelab.errors import ServerFailed
from pagelab.move.copying.backup import extend_with_wal, restore_backup, take_backup
from pagelab.move.copying.configuration import write_configuration
from pagelab.move.copying.upgrade import upgraded
from pagelab.move.preflight.plan import Plan
from pagelab.move.sides import wait_for
from pagelab.pgdata.pid_file import server_pid
from pagelab.progress import Step, report_progress
from pagelab.server import SingleUser, from_hex, hex_of, is_conninfo, literal, recovering


class Copy(NamedTuple):
    directory: Path
    position: str  # The copy has every commit that begins before this LSN, and no other.


def make_copy(plan: Plan, place: Path, least_position: str = "", wal_limit_before: str | None = None) -> Copy:
    """Work in the empty directory `place`. The copy reaches at least as far as `least_position`."""
    source, origin, copy = plan.source, plan.request.copy_from, place / "data"
    server_account().give(place)
    if origin is None or is_conninfo(origin):
        standby = None if origin is None else str(origin)
        take_backup(source, standby, copy, bindir_for_format(source.format), least_position)
    else:
        restore_backup(source, Path(origin), copy)
        if least_position:
            extend_with_wal(source, copy, least_position)
    position = _recover(copy, bindir_for(copy))
    if least_position and source.side.control.value("SELECT %s::pg_lsn < %s", position, least_position):
        raise ServerFailed(
            "the copy ends before the move began",
            detail=f"Its WAL ends at {position}, and changes can be followed from {least_position} on.",
            hint="Give a newer backup with --from, or leave that out.",
        )
    if plan.major != source.major:
        copy = upgraded(plan, copy)
    write_configuration(plan, copy, wal_limit_before)
    return Copy(copy, position)


def discard_copy(place: Path) -> None:
    """Delete it, after ending any server that a killed pg_upgrade has left running there."""
    for pid in filter(None, map(server_pid, place.glob("*/"))):
        os.kill(pid, signal.SIGQUIT)
    wait_for(lambda: not any(map(server_pid, place.glob("*/"))), f'a server in "{place}" does not stop')
    remove_tree(place)


def _recover(copy: Path, bindir: Path) -> str:
    """Replay the WAL, and roll back the prepared transactions. Those that commit arrive by replication."""
    report_progress(Step("Recovering the copy"))
    with recovering(copy, bindir) as server:
        [[position]] = server.run("SELECT coalesce(pg_last_wal_replay_lsn(), '0/0')")
        prepared = server.run(f"SELECT {hex_of('database')}, {hex_of('gid')} FROM pg_prepared_xacts")
    for database in {database for database, _ in prepared}:
        with SingleUser(bindir, copy, from_hex(database), {}) as server:
            for name in (name for where, name in prepared if where == database):
                server.run(f"ROLLBACK PREPARED {literal(from_hex(name))}")
    return position
