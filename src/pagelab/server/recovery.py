"""Copies a stopped cluster, a stopped standby or a base backup, and recovers the copy."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree
from pagelab.base.processes import Command, clean_environment, start_process
from pagelab.errors import Refused
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.control import Control, read_control
from pagelab.pgdata.majors import major_version
from pagelab.server.copies import restore_copy
from pagelab.server.single_user import SingleUser, wal_room

# These files name the original's paths, its peers or its commands, so the copy does not get them.
_LEFT_OUT = frozenset(
    "log pg_hba.conf pg_ident.conf pg_replslot postgresql.auto.conf postgresql.conf postmaster.opts "  # noqa: SIM905
    "postmaster.pid recovery.signal standby.signal tablespace_map".split()
)
_ROOM = "500"  # Recovery needs a slot for each prepared transaction and replication origin.


def check_copyable(directory: Path) -> Control:
    control = read_control(directory)
    is_backup = (directory / "backup_label").exists()
    if (directory / "postmaster.pid").exists() or not (is_backup or control.state.startswith("shut down")):
        raise Refused(
            f'the cluster in "{directory}" is running, or was not stopped cleanly',
            detail="A copy of it would not be consistent.",
            hint="Stop it, or give a base backup of it: pg_basebackup -D BACKUP",
        )
    tablespace_map = directory / "tablespace_map"
    for oid in re.findall(rb"(?m)^(\d+) ", tablespace_map.read_bytes()) if tablespace_map.exists() else ():
        if not (directory / "pg_tblspc" / oid.decode()).is_dir():
            hint = "Link it to where that tablespace was unpacked."
            raise Refused(f'the backup in "{directory}" lacks pg_tblspc/{oid.decode()}', hint=hint)
    return control


def needs_recovery(directory: Path) -> bool:
    signs = ("backup_label", "recovery.signal", "standby.signal")
    return any((directory / name).exists() for name in signs) or read_control(directory).state.endswith(
        "recovery"
    )


def settings_for_copies(control: Control) -> str:
    origins = major_version(control.major).replication_origins_setting
    fixed = {"allow_in_place_tablespaces": "on", "wal_level": "replica", "max_prepared_transactions": _ROOM}
    if control.has_commit_timestamps:  # A start without this setting would delete them.
        fixed["track_commit_timestamp"] = "on"
    return settings_text(fixed | {origins: _ROOM} | wal_room(control))


def recover_copy(
    directory: Path, copy: Path, bindir: Path, configuration: str = "", statement: bytes = b""
) -> None:
    """Make a copy with its tablespaces inside it and `configuration` as its own, and run a statement."""
    account = server_account()
    before = (directory / "global/pg_control").read_bytes()
    restore_copy(directory, copy, account, leave_out=_LEFT_OUT)
    check_copyable(directory)
    if (directory / "global/pg_control").read_bytes() != before:
        raise Refused(
            f'a server ran on "{directory}" while it was copied', hint="Keep it stopped, and try again."
        )
    with recovering(copy, bindir, configuration) as server:
        server.run(os.fsdecode(statement))


@contextmanager
def recovering(copy: Path, bindir: Path, configuration: str = "") -> Iterator[SingleUser]:
    """Recover a copy in place, with `configuration` as its own, and yield the server that did it."""
    account = server_account()
    for path in (copy / name for name in _LEFT_OUT):
        remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    if needs_recovery(copy):
        _refuse_tablespace_creation(copy, bindir)
    (copy / "postgresql.conf").write_text(configuration + settings_for_copies(read_control(copy)))
    (copy / "pg_replslot").mkdir(mode=0o700)
    for name in ("pg_hba.conf", "pg_ident.conf"):
        (copy / name).touch()
    for name in ("postgresql.conf", "pg_hba.conf", "pg_ident.conf", "pg_replslot"):
        account.give(copy / name)
    with SingleUser(bindir, copy, "template1", {}) as server:
        yield server


def held_until(directory: Path, bindir: Path) -> tuple[float, float]:
    """Return two times between which lies the moment of the data: a recovered copy has all earlier commits.

    They are equal if the WAL has a commit. Otherwise they are the second in which its checkpoint began.
    """
    checkpoint, last = read_control(directory).checkpoint_time, None
    for printed in _dump_wal(directory, bindir, "Transaction", from_segment_start=True):
        last = re.search(rb"desc: COMMIT(?:_PREPARED \d+:)? ([\d-]+ [\d:.]+) UTC", printed) or last
    if not last:
        return checkpoint, checkpoint + 1
    moment = max(datetime.fromisoformat(f"{last[1].decode()}Z").timestamp(), checkpoint)
    return moment, moment


def _refuse_tablespace_creation(copy: Path, bindir: Path) -> None:
    """Replaying such a record would link the copy to the live tablespace, and write there."""
    if any(b"CREATE" in printed for printed in _dump_wal(copy, bindir, "Tablespace")):
        hint = "Take the backup again, or let the standby replay it."
        raise Refused("the WAL that is still to be replayed creates a tablespace", hint=hint)


def _dump_wal(
    directory: Path, bindir: Path, manager: str, *, from_segment_start: bool = False
) -> Iterator[bytes]:
    """Yield the lines that pg_waldump prints for a resource manager's records that recovery would replay."""
    control, label = read_control(directory), directory / "backup_label"
    position, timeline = control.redo_lsn, control.timeline
    if label.exists():
        pattern = r"START WAL LOCATION: (\w+)/(\w+) \(file (\w{8})"
        if not (start := re.search(pattern, label.read_text(errors="replace"))):
            raise Refused("the backup's backup_label is damaged", hint="Take the backup again.")
        position, timeline = int(start[1], 16) << 32 | int(start[2], 16), int(start[3], 16)
    high, low = divmod(position, 1 << 32)
    first = f"{timeline:08X}{high:08X}{low // control.wal_segment_bytes:08X}"
    names = sorted(name for name in os.listdir(directory / "pg_wal") if re.fullmatch("[0-9A-F]{24}", name))
    for _, of_timeline in itertools.groupby((name for name in names if name >= first), lambda name: name[:8]):
        # Unless it is given a segment, pg_waldump takes the segment size from any file, even an empty one.
        segments = list(of_timeline)
        begin = ["-s", f"{high:X}/{low:X}"] if segments[0] == first and not from_segment_start else []
        options: Command = ["-p", directory / "pg_wal", "-r", manager, *begin, segments[0], segments[-1]]
        # Its exit status means nothing, since it always fails at the end of the WAL.
        with start_process(
            [bindir / "pg_waldump", *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=clean_environment() | {"TZ": "UTC"},
        ) as process:
            yield from process.stdout or ()
