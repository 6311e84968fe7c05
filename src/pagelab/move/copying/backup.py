"""Gets the source's files: by a base backup of it or of a standby, or from an earlier backup and its WAL."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

from psycopg.conninfo import make_conninfo

from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, last_lines, start_process
from pagelab.errors import Refused, ServerFailed
from pagelab.move.preflight.source import TABLESPACES, Source
from pagelab.move.sessions import LINK_PARAMETERS
from pagelab.move.state import save_password
from pagelab.pgdata.control import read_control
from pagelab.progress import Step, report_progress
from pagelab.server import LiveServer, check_copyable, restore_copy, unpacked

_PROGRESS = re.compile(r" *(\d+)/(\d+) kB")
_STANDBY_PATIENCE_SECONDS = 600


def take_backup(source: Source, standby: str | None, copy: Path, bindir: Path, least_position: str) -> None:
    parameters, password, tablespaces = source.parameters, source.password, source.tablespaces
    if standby:
        with LiveServer(standby) as server:
            parameters, password = server.parameters_in_use, server.password
            _require_same_cluster(source, server.rows("SELECT * FROM pg_control_system()")[0][2], "standby")
            _wait_for_replay(server, least_position or "0/0")
            tablespaces = {row[0]: row[1] for row in server.rows(TABLESPACES)}
    passfile = save_password(copy.parent, "backup", password)
    conninfo = make_conninfo("", **LINK_PARAMETERS | parameters | {"passfile": str(passfile)})
    mappings = [
        "--tablespace-mapping="
        + "=".join(str(path).replace("=", "\\=") for path in (old, f"{copy}-{number}"))
        for number, old in enumerate(tablespaces.values())
    ]
    options = ["--checkpoint=fast", "--no-sync", "--no-manifest", "--no-password", "--progress", *mappings]
    options.append("--no-verify-checksums")  # The conversion verifies them.
    report_progress(Step("Copying the source"))
    # timeout sets no limit here. It passes a signal on to the process that streams the WAL, which needs one.
    with start_process(
        ["timeout", "0", bindir / "pg_basebackup", "-d", conninfo, "-D", copy, *options],
        stderr=subprocess.PIPE,
        text=True,
        cwd="/",
        env=clean_environment(),
        account=server_account(),
        start_new_session=True,
        death_signal=signal.SIGTERM,
    ) as process:
        try:
            messages = [line for line in process.stderr or () if not _report(line)]
            process.wait()
        except BaseException:
            process.terminate()
            raise
    if process.returncode != 0:
        hint = "Run the command again. pg_basebackup runs as the new server's user, with no password prompt."
        raise ServerFailed("the base backup failed", detail=last_lines("".join(messages)), hint=hint)


def restore_backup(source: Source, backup: Path, copy: Path) -> None:
    report_progress(Step("Copying the backup"))
    with unpacked(backup) as directory:
        _require_same_cluster(source, check_copyable(directory).system_identifier, "backup")
        restore_copy(directory, copy, server_account())


def extend_with_wal(source: Source, copy: Path, position: str) -> None:
    """Add the source's WAL from where the backup's own ends up to `position`, which has been flushed."""
    control, session = read_control(copy), source.side.control
    size = control.wal_segment_bytes
    [(last_name, last_bytes)] = session.run("SELECT * FROM pg_walfile_name_offset(%s::pg_lsn - 1)", position)
    present = sorted(name for name in os.listdir(copy / "pg_wal") if re.fullmatch("[0-9A-F]{24}", name))
    if not present or present[-1][:8] != last_name[:8]:
        raise Refused("the backup has no WAL of the source's present timeline", hint="Give a newer backup.")
    first, last = (_segment_number(name, size) for name in (present[-1], last_name))
    for number in range(min(first, last), last + 1):
        report_progress(Step("Fetching the WAL since the backup", number - first, last - first + 1))
        name = "{}{:08X}{:08X}".format(last_name[:8], *divmod(number, (1 << 32) // size))
        length = last_bytes + 1 if number == last else size
        content = session.value("SELECT pg_read_binary_file(%s, 0, %s, true)", f"pg_wal/{name}", length)
        if content is not None:
            (copy / "pg_wal" / name).write_bytes(content.ljust(size, b"\0"))
            server_account().give(copy / "pg_wal" / name)
        elif name not in present:
            raise Refused(
                f"the source no longer has WAL segment {name}, which the backup needs",
                hint="Copy the later segments from your archive into the backup's pg_wal, or take a new one.",
            )


def _segment_number(name: str, size: int) -> int:
    return int(name[8:16], 16) * ((1 << 32) // size) + int(name[16:], 16)


def _report(line: str) -> bool:
    if counts := _PROGRESS.match(line):
        report_progress(Step("Copying the source", int(counts[1]), int(counts[2])))
    return bool(counts)


def _require_same_cluster(source: Source, system_identifier: int, what: str) -> None:
    if system_identifier != source.system_identifier:
        hint = f"Give a {what} of the source with --from."
        raise Refused(f"the {what} is of another cluster", detail="Its system identifier differs.", hint=hint)


def _wait_for_replay(standby: LiveServer, position: str) -> None:
    deadline = time.monotonic() + _STANDBY_PATIENCE_SECONDS
    while standby.rows(f"SELECT pg_is_in_recovery() AND pg_last_wal_replay_lsn() < '{position}'")[0][0]:
        if time.monotonic() > deadline:
            hint = "Run the command again when it has caught up."
            raise ServerFailed(f"the standby has not replayed up to {position}", hint=hint)
        report_progress(Step("Waiting for the standby"))
        time.sleep(0.1)
