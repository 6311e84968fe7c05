"""Writes the parts of the new data directory that are not relations: folders, pg_control, configuration."""

import os
from collections.abc import Mapping
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.ownership import Ownership
from pagelab.base.processes import run_program
from pagelab.base.units import MB
from pagelab.convert.new_cluster.commit_timestamps import LOG_SEGMENT_PAGES, copy_transaction_logs
from pagelab.convert.new_cluster.staging import Staging
from pagelab.convert.old_cluster.relations import OldCluster
from pagelab.convert.pages.catalog_edits import horizons
from pagelab.convert.preflight.new_server import NewServer
from pagelab.pgdata.control import control_path
from pagelab.pgdata.majors import major_version
from pagelab.storage import FIRST_USER_OID, DataDirectory

_OIDS = 1 << 32
_TIMELINE = 1
# The old cluster may run on, or again after a rollback. Its WAL will never reach this far, so the two cannot
# overwrite each other's files in an archive.
_WAL_GAP_BYTES = 1 << 48
_TRANSACTIONS_IN_A_BYTE, _MULTIXACT_OFFSET_BYTES = 4, 4


def ownership_of(old: Path) -> Ownership:
    """Give the new cluster the old one's owner, and group access only if the old one had it."""
    account, status = server_account(old), old.stat()
    is_group_readable = status.st_mode & 0o750 == 0o750 and status.st_gid in account.groups
    if is_group_readable:
        return Ownership(account.uid, status.st_gid, 0o750)
    return Ownership(account.uid, account.gid if account.is_borrowed else os.getegid(), 0o700)


def make_directories(staging: Staging, old: OldCluster, new_server: NewServer) -> None:
    source, ownership = old.directory, staging.ownership
    for inside in new_server.directories:
        ownership.make_directory(staging.path / inside)
    for directory in {os.path.dirname(path) for path in old.sizes}:
        ownership.make_directory(staging.path / Path(directory).relative_to(source.path))
    homes = [source.directory_of(one.tablespace_oid, one.oid) for one in old.databases]
    shared_map = source.path / "global/pg_filenode.map"
    for file in [shared_map, *(home / name for home in homes for name in ("PG_VERSION", "pg_filenode.map"))]:
        ownership.write(staging.path / file.relative_to(source.path), file.read_bytes())


def write_control(
    staging: Staging, source: DataDirectory, new_server: NewServer, last_value_ids: list[int]
) -> None:
    """Write pg_control. Its counters go on from the old cluster's, since applications store them."""
    old = source.control
    ownership, block_size = staging.ownership, new_server.control.format.block_size
    ownership.write(staging.path / "PG_VERSION", f"{old.major}\n".encode())
    ownership.write(Path(control_path(staging.path)), new_server.control_file)
    xid, multixact = horizons(old)
    segment_bytes = LOG_SEGMENT_PAGES * block_size
    for log, byte in (
        ("pg_xact", xid // _TRANSACTIONS_IN_A_BYTE),
        ("pg_multixact/offsets", multixact * _MULTIXACT_OFFSET_BYTES),
        ("pg_multixact/members", 0),
    ):
        ownership.write(staging.path / log / f"{byte // segment_bytes:04X}", bytes(segment_bytes))
    used_oids = max(((last + 1 - old.next_oid) % _OIDS for last in last_value_ids), default=0)
    first_segment = (old.checkpoint_lsn + _WAL_GAP_BYTES) // old.wal_segment_bytes
    wal_file = "{:08X}{:08X}{:08X}".format(_TIMELINE, *divmod(first_segment, _OIDS // old.wal_segment_bytes))
    options = {
        "next-transaction-id": xid,
        "oldest-transaction-id": xid,
        "epoch": old.next_full_xid >> 32,
        "multixact-ids": f"{multixact},{multixact}",
        "next-oid": max((old.next_oid + used_oids) % _OIDS, FIRST_USER_OID),
        "wal-segsize": old.wal_segment_bytes // MB,
        "next-wal-file": wal_file,
    }
    if old.has_commit_timestamps:
        copy_transaction_logs(source.path, old, staging.path, block_size, ownership)
        options["oldest-transaction-id"] = old.oldest_xid
        options["commit-timestamp-ids"] = (
            f"{old.oldest_commit_timestamp_xid},{old.newest_commit_timestamp_xid}"
        )
    if major_version(old.major).records_char_signedness:
        options["char-signedness"] = "signed" if old.char_is_signed else "unsigned"
    words = [f"--{name}={value}" for name, value in options.items()]
    run_program(
        [new_server.install.bindir / "pg_resetwal", *words, "-D", staging.path], server_account(staging.path)
    )


def write_configuration(staging: Staging, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        staging.ownership.make_directory((staging.path / name).parent)
        (staging.path / name).unlink(missing_ok=True)
        staging.ownership.write(staging.path / name, content)
        if "/" in name:  # It may be a private key, which the server refuses if its group can read it.
            (staging.path / name).chmod(0o600)
