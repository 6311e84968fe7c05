"""The new cluster's own server: what it needs for the move, starting and stopping it, and taking that out."""

import os
import secrets
import time
from collections.abc import Callable, Collection
from pathlib import Path

from pagelab.base.accounts import current_account, server_account
from pagelab.base.files import sync_filesystem, write_atomically
from pagelab.base.processes import last_lines, run_process, run_program
from pagelab.base.units import exact_size
from pagelab.debian import DebianCluster, register
from pagelab.dispatch.launch import original_environment
from pagelab.errors import ServerFailed
from pagelab.move.handover.fence import CLOSE
from pagelab.move.state import NAME, Move, password_file, save_password
from pagelab.pgdata.config_files import parse_line, read_settings, settings_text
from pagelab.pgdata.control import read_control
from pagelab.pgdata.majors import major_version
from pagelab.pgdata.pid_file import read_pid_file, server_pid
from pagelab.progress import Step, report_progress
from pagelab.registry.clusters import build_for
from pagelab.server import LOG_NAME, SingleUser, start_command

AUTOMATIC = "postgresql.auto.conf"
# Until it takes writes, the new server must not put WAL into the source's archive.
NO_ARCHIVING = {"archive_command": "true", "archive_library": ""}
_PROMPTNESS = {"wal_retrieve_retry_interval": "500ms", "wal_receiver_status_interval": "1s"}
_DEFAULT_COUNTS = {
    "max_logical_replication_workers": 4,
    "max_worker_processes": 8,
    "max_replication_slots": 10,
    "max_active_replication_origins": 10,
    "max_wal_senders": 10,
}
TEMPORARY_SETTINGS = (*NO_ARCHIVING, *_PROMPTNESS, *_DEFAULT_COUNTS, "max_slot_wal_keep_size")

# A database's own settings must not make the server refuse or misread a replicated row.
_FOR_APPLYING = ("xmloption = content", "array_nulls = on", "default_transaction_read_only = off")
_RULE_MARK = f"# {NAME}"
_START_SECONDS = 3600  # Recovery after a crash can take long.


def set_up(move: Move) -> None:
    """Close the stopped new cluster to applications, and let the move's own role in."""
    password = secrets.token_urlsafe(32)
    save_password(move.directory, "new", password)
    forget_settings(move, TEMPORARY_SETTINGS)
    _edit(move.new / AUTOMATIC, lambda lines: [*lines, settings_text(_temporary_settings(move))])
    port = f"port = {move.port}\n"
    _edit(move.new / "postgresql.conf", lambda lines: [*(line for line in lines if line != port), port])
    forget_role(move)
    rules = [
        f"{where} scram-sha-256  {_RULE_MARK}\n" for where in (f"local all {NAME}", f"host all {NAME} all")
    ]
    _edit(move.new / "pg_hba.conf", lambda lines: [*rules, *lines])
    quiet = {"shared_preload_libraries": "", "session_preload_libraries": "", "synchronous_commit": "local"}
    with SingleUser(_bindir(move), move.new, "template1", quiet) as server:
        server.run("SET password_encryption = 'scram-sha-256'")
        server.run(f"DROP ROLE IF EXISTS {NAME}")
        server.run(f"CREATE ROLE {NAME} LOGIN SUPERUSER PASSWORD '{password}'")
        for setting in _FOR_APPLYING:
            server.run(f"ALTER ROLE {NAME} SET {setting}")
        server.run(" ".join(CLOSE.split()))
    sync_filesystem(move.new)


def register_with_debian(move: Move) -> None:
    planned = DebianCluster.named(read_control(move.new).major, move.debian_name)
    move.record(debian_configuration=str(planned.configuration))
    register(move.new, move.debian_name, Path(move.bindir) if move.bindir else build_for(move.new))


def own_password(move: Move) -> str:
    return password_file(move.directory, "new").read_text().strip().rpartition(":")[2]


def forget_settings(move: Move, names: Collection[str]) -> None:
    _edit(move.new / AUTOMATIC, lambda lines: [line for line in lines if parse_line(line)[0] not in names])


def forget_role(move: Move) -> None:
    directory = registered.configuration if (registered := move.debian_cluster) else move.new
    _edit(directory / "pg_hba.conf", lambda lines: [line for line in lines if _RULE_MARK not in line])


def is_running(move: Move) -> bool:
    return server_pid(move.new) is not None


def ensure_running(move: Move) -> None:
    if not is_running(move):
        _start(move)
    deadline = time.monotonic() + _START_SECONDS
    while (recorded := read_pid_file(move.new)).status.strip() != "ready":
        if not is_running(move) or time.monotonic() > deadline:
            raise _start_failure(move, "")
        time.sleep(0.02)
    address = {"port": int(recorded.port), "socket_directory": recorded.socket_directory or None}
    if address != {name: getattr(move, name) for name in address}:
        move.record(**address)


def signal_server(move: Move, action: str) -> None:
    """Have pg_ctl "reload" or "stop" the server, if it runs."""
    if not is_running(move):
        return
    if action == "stop" and (registered := move.debian_cluster):  # Otherwise systemd would see a failure.
        run_program(registered.command("stop"), current_account())
    else:
        run_program([_bindir(move) / "pg_ctl", "-D", move.new, action], server_account(move.new))


def _start(move: Move) -> None:
    report_progress(Step("Starting the new server"))
    if registered := move.debian_cluster:
        try:
            registered.start()
        except ServerFailed:
            if not is_running(move):  # pg_ctlcluster gives up on a long recovery, which goes on.
                raise
        return
    # The server must not inherit the password that was meant for the source.
    environment = {name: value for name, value in original_environment().items() if not name.startswith("PG")}
    done = run_process(
        [*start_command([str(_bindir(move) / "pg_ctl")], move.new), f"--timeout={_START_SECONDS}"],
        capture_output=True,
        text=True,
        cwd=move.new,
        env=environment,
        account=server_account(move.new),
    )
    if done.returncode != 0:
        raise _start_failure(move, done.stderr)


def _start_failure(move: Move, printed: str) -> ServerFailed:
    registered = move.debian_cluster
    log, directory = (
        (registered.log, registered.configuration) if registered else (move.new / LOG_NAME, move.new)
    )
    return ServerFailed(
        "the new server did not start",
        detail=last_lines(log.read_text(errors="replace") if log.exists() else printed, 6),
        hint=f'Correct "{directory}/postgresql.conf", and run the command again.',
    )


def _bindir(move: Move) -> Path:
    return Path(move.bindir or build_for(move.new).bindir)


def _temporary_settings(move: Move) -> dict[str, str]:
    own, version = read_settings(move.new / "postgresql.conf"), major_version(read_control(move.new).major)
    counts = {
        name: str(int(own.get(name, default)) + len(move.databases))
        for name, default in _DEFAULT_COUNTS.items()
        if "origins" not in name or name == version.replication_origins_setting
    }
    return NO_ARCHIVING | _PROMPTNESS | counts | {"max_slot_wal_keep_size": exact_size(move.max_wal_bytes)}


def _edit(path: Path, change: Callable[[list[str]], list[str]]) -> None:
    status = path.stat()
    lines = [f"{line}\n" for line in os.fsdecode(path.read_bytes()).removesuffix("\n").split("\n")]
    write_atomically(path, "".join(change(lines)), status.st_mode & 0o777, owner=status)
