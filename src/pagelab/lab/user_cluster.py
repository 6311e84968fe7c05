"""Take a copy of the user's cluster that can do no harm. The original is only read."""

import re
import subprocess
from pathlib import Path

from pagelab.account import server_account
from pagelab.control import Control, read_control, read_format
from pagelab.dispatch.clusters import format_pairs
from pagelab.errors import Refused
from pagelab.lab.settings import QUIET, SUPERUSER
from pagelab.lab.variants import ACROSS_FORMATS_HINT, Variant
from pagelab.postgres.copies import restore_copy
from pagelab.postgres.processes import run_program
from pagelab.postgres.server import setting_options

IGNORED_CONFIGURATION = "The cluster's own configuration files were not used; give what matters with --set."

# Whatever names the original's paths, its peers or its commands.
_LEFT_OUT = frozenset(
    "log pg_hba.conf pg_ident.conf pg_replslot postgresql.auto.conf postgresql.conf postmaster.opts "  # noqa: SIM905
    "postmaster.pid recovery.signal standby.signal tablespace_map".split()
)
_ADMIT = (
    f"DO $$ BEGIN IF to_regrole('{SUPERUSER}') IS NULL THEN CREATE ROLE {SUPERUSER}; END IF; "
    f"ALTER ROLE {SUPERUSER} SUPERUSER LOGIN; END $$\n"
)


def check_cluster(directory: Path) -> Control:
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


def check_fits(directory: Path, variant: Variant, empty_cluster: Path) -> None:
    theirs, ours = read_format(directory), read_format(empty_cluster)
    if theirs != ours:
        wanted = ",".join([f"pg={read_control(directory).major}", *format_pairs(theirs)])
        raise Refused(
            f'variant "{variant.label}" cannot open the cluster in "{directory}"',
            detail=f"The cluster is {wanted}. The variant is PostgreSQL {variant.install.version} with "
            f"{','.join(format_pairs(ours))}.",
            hint=ACROSS_FORMATS_HINT,
        )


def copy_cluster(directory: Path, copy: Path, variant: Variant, empty_cluster: Path) -> None:
    """The copy is recovered, has its tablespaces inside it, and admits the lab's superuser."""
    account = server_account()
    before = (directory / "global/pg_control").read_bytes()
    restore_copy(directory, copy, account, leave_out=_LEFT_OUT)
    check_cluster(directory)
    if (directory / "global/pg_control").read_bytes() != before:
        raise Refused(
            f'a server ran on "{directory}" while it was copied', hint="Keep it stopped, and try again."
        )
    if (copy / "backup_label").exists():
        _refuse_tablespace_creation(copy, variant)

    configuration = (empty_cluster / "postgresql.conf").read_text()
    recovery = "allow_in_place_tablespaces = on\nmax_prepared_transactions = 100\nwal_level = replica\n"
    (copy / "postgresql.conf").write_text(configuration + recovery)
    (copy / "pg_ident.conf").touch()
    (copy / "pg_replslot").mkdir(mode=0o700)
    for name in ("postgresql.conf", "pg_ident.conf", "pg_replslot"):
        account.give(copy / name)
    options = setting_options(QUIET | {"exit_on_error": "on", "fsync": "off"})
    # Event triggers do not fire in single-user mode.
    run_program(
        [variant.install.bindir / "postgres", "--single", "-D", copy, *options, "template1"],
        account,
        stdin=_ADMIT,
    )


def _refuse_tablespace_creation(copy: Path, variant: Variant) -> None:
    """Replaying that would link the copy to the live tablespace, and write there."""
    start = re.search(
        r"START WAL LOCATION: (\S+) \(file (\w{8})", (copy / "backup_label").read_text(errors="replace")
    )
    if start is None:
        raise Refused("the backup's backup_label is damaged", hint="Take the backup again.")
    command = [
        variant.install.bindir / "pg_waldump",
        "-p",
        copy,
        "-s",
        start[1],
        "-t",
        str(int(start[2], 16)),
    ]
    # It always ends with an error, at the end of the WAL.
    records = subprocess.run([*command, "-r", "Tablespace"], capture_output=True).stdout
    if b"CREATE" in records:
        raise Refused("a tablespace was created while this backup was taken", hint="Take the backup again.")
