"""A recovered copy of a stopped cluster, a stopped standby or a base backup. The original is only read."""

import re
import subprocess
from pathlib import Path

from pagelab.account import server_account
from pagelab.control import Control, read_control
from pagelab.errors import Refused
from pagelab.postgres.copies import restore_copy
from pagelab.postgres.single_user import SingleUser

# Whatever names the original's paths, its peers or its commands.
_LEFT_OUT = frozenset(
    "log pg_hba.conf pg_ident.conf pg_replslot postgresql.auto.conf postgresql.conf postmaster.opts "  # noqa: SIM905
    "postmaster.pid recovery.signal standby.signal tablespace_map".split()
)
FOR_COPIES = "allow_in_place_tablespaces = on\nmax_prepared_transactions = 100\nwal_level = replica\n"


def check_copyable(directory: Path) -> Control:
    if any(directory.glob("base.tar*")):
        raise Refused(f'"{directory}" is a backup in tar format', hint="Unpack it, with its WAL in pg_wal.")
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


def recover_copy(
    directory: Path, copy: Path, bindir: Path, configuration: str = "", statement: bytes = b""
) -> None:
    """The copy has its tablespaces inside it, and `configuration` in place of the original's."""
    account = server_account()
    before = (directory / "global/pg_control").read_bytes()
    restore_copy(directory, copy, account, leave_out=_LEFT_OUT)
    check_copyable(directory)
    if (directory / "global/pg_control").read_bytes() != before:
        raise Refused(
            f'a server ran on "{directory}" while it was copied', hint="Keep it stopped, and try again."
        )
    if (copy / "backup_label").exists():
        _refuse_tablespace_creation(copy, bindir)

    (copy / "postgresql.conf").write_text(configuration + FOR_COPIES)
    (copy / "pg_replslot").mkdir(mode=0o700)
    for name in ("pg_hba.conf", "pg_ident.conf"):
        (copy / name).touch()
    for name in ("postgresql.conf", "pg_hba.conf", "pg_ident.conf", "pg_replslot"):
        account.give(copy / name)
    with SingleUser(bindir, copy, "template1", {}) as server:
        server.run(statement)


def _refuse_tablespace_creation(copy: Path, bindir: Path) -> None:
    """Replaying that would link the copy to the live tablespace, and write there."""
    label = (copy / "backup_label").read_text(errors="replace")
    if not (start := re.search(r"START WAL LOCATION: (\S+) \(file (\w{8})", label)):
        raise Refused("the backup's backup_label is damaged", hint="Take the backup again.")
    options = ["-s", start[1], "-t", str(int(start[2], 16)), "-r", "Tablespace"]
    # It always ends with an error, at the end of the WAL.
    records = subprocess.run([bindir / "pg_waldump", "-p", copy, *options], capture_output=True).stdout
    if b"CREATE" in records:
        raise Refused("a tablespace was created while this backup was taken", hint="Take the backup again.")
