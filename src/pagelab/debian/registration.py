"""Registers a cluster with postgresql-common, whose tools then run it with its own PostgreSQL.

Those tools know one installation for each major, in /usr/lib/postgresql. But any pg_ctl of that major can
control any block size, and the cluster's pg_ctl.conf tells it with -p which server to start. So the choice is
made for each cluster, and a stock one beside it is not touched. Where Debian has not installed the major,
links to the script `pagelab-stand-in` take the place of pg_ctl and the others.

pg_createcluster is not used: it would override the cluster's settings, and delete its data if a step failed.
"""

import os
from pathlib import Path

from pagelab.base.accounts import Account, server_account
from pagelab.base.files import make_public_directory, sync_directory, write_atomically
from pagelab.base.processes import last_lines, run_process
from pagelab.build import lasting_bindir
from pagelab.debian.checks import check_registration, lacks_programs
from pagelab.debian.clusters import (
    LOGS,
    OTHER_ROOT,
    PROGRAMS,
    SOCKETS,
    START_HEADER,
    DebianCluster,
    configuration_root,
    port_of,
    registered_ports,
    tell_systemd,
)
from pagelab.debian.configuration import MAIN, MOVED_FILES, PRIVATE, debian_files
from pagelab.debian.predecessor import Predecessor
from pagelab.errors import PagelabError
from pagelab.pgdata.config_files import read_text, settings_text
from pagelab.pgdata.control import read_control
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build

STAND_IN = Path(__file__).with_name("pagelab-stand-in")


def register(
    data: Path, name: str, server: Build | Path, predecessor: Predecessor | None = None
) -> DebianCluster:
    """Move a stopped cluster's configuration to where Debian keeps it. If interrupted, it can be run again.

    `server` is a build, whose later minor releases then take over, or the bin directory of an installation.
    """
    cluster = DebianCluster.named(read_control(data).major, name)
    if not cluster.holds(data):
        check_registration(cluster.major, name, data, server if isinstance(server, Path) else None)
        bindir = server if isinstance(server, Path) else lasting_bindir(server)
        _install_stand_ins(cluster.major)
        _write_configuration(cluster, data, bindir, predecessor or Predecessor())
    for file in MOVED_FILES:
        (data / file).unlink(missing_ok=True)
    tell_systemd()
    return cluster


def _write_configuration(cluster: DebianCluster, data: Path, bindir: Path, predecessor: Predecessor) -> None:
    """Write postgresql.conf last, since the cluster exists as soon as that does."""
    account, owner, directory = server_account(data), data.stat(), cluster.configuration
    files = debian_files(data, directory, *_own_settings(cluster, account), predecessor.private_lines)
    if not directory.parent.exists():  # As with pg_createcluster, the owner can then drop or rename it.
        account.give(make_public_directory(directory.parent))
    make_public_directory(directory)
    if files.private:
        write_atomically(
            data / PRIVATE, files.private, (data / "PG_VERSION").stat().st_mode & 0o777, owner=owner
        )
    public = {
        "pg_ctl.conf": _pg_ctl_options(cluster, bindir, predecessor.pg_ctl_options()),
        "start.conf": f"{START_HEADER}{_start_mode(cluster, port_of(data / MAIN), predecessor)}\n",
        "environment": _environment(predecessor.environment_file()),
    }
    for name, text in public.items():
        write_atomically(directory / name, text, owner=owner)
    for name, text in files.rules.items():
        write_atomically(directory / name, text, 0o640, owner=owner)
    (directory / "log").unlink(missing_ok=True)
    if OTHER_ROOT in os.environ or not _can_write(account, LOGS):
        (directory / "log").symlink_to(data / "server.log")
    account.give(directory)
    write_atomically(directory / MAIN, files.main, owner=owner)
    for written in (data, directory, directory.parent, configuration_root()):
        sync_directory(written)


def _own_settings(cluster: DebianCluster, account: Account) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that override the cluster's, and those that it gets unless it has its own."""
    if not _can_write(account, SOCKETS):
        return {}, {"cluster_name": str(cluster), "unix_socket_directories": "/tmp"}
    # Debian's clients look for the socket in the first directory, and those that pagelab builds in the other.
    defaults = {"cluster_name": str(cluster), "unix_socket_directories": f"{SOCKETS}, /tmp"}
    return {"external_pid_file": f"{SOCKETS}/{cluster.major}-{cluster.name}.pid"}, defaults


def _can_write(account: Account, directory: Path) -> bool:
    if not directory.is_dir():  # pg_ctlcluster makes it for postgres.
        return account.name == "postgres" and os.geteuid() == 0
    return run_process(["test", "-w", directory], account=account, cwd="/").returncode == 0


def _pg_ctl_options(cluster: DebianCluster, bindir: Path, others: list[str]) -> str:
    if bindir.resolve() == (PROGRAMS / str(cluster.major) / "bin").resolve():
        return settings_text({"pg_ctl_options": " ".join(others)})
    comment = "# -p names this cluster's own PostgreSQL. Keep it when you add other options of pg_ctl.\n"
    return comment + settings_text({"pg_ctl_options": " ".join(["-p", f"{bindir}/postgres", *others])})


def _start_mode(cluster: DebianCluster, port: int, predecessor: Predecessor) -> str:
    """Never let two clusters race for one port at boot, since the outdated one could win."""
    if not predecessor.starts_at_boot:
        report_progress(Notice(f"Cluster {cluster} will not start at boot, since the old one did not."))
        return "manual"
    for other, others_port in registered_ports().items():
        if others_port == port and other.starts_at_boot:
            report_progress(
                Notice(f"Cluster {cluster} will not start at boot, since {other} has port {port}.")
            )
            return "manual"
    return "auto"


def _environment(carried: Path | None) -> str:
    common = Path(os.environ.get("PGSYSCONFDIR", "/etc/postgresql-common"), "environment")
    lines = (read_text(str(carried or common)) or "").splitlines()
    text = "".join(f"{line}\n" for line in lines if not line.startswith(OTHER_ROOT))
    # The stand-ins run in this environment, and must find the cluster.
    return text + (f"{OTHER_ROOT} = '{configuration_root()}'\n" if OTHER_ROOT in os.environ else "")


def _install_stand_ins(major: int) -> None:
    if lacks_programs(major):
        done = run_process(["sh", STAND_IN, "--install", str(major)], capture_output=True, text=True)
        if done.returncode != 0:
            raise PagelabError(f'cannot make links in "{PROGRAMS}/{major}"', detail=last_lines(done.stderr))
        notice = f"postgresql-{major} is not installed, so links in {PROGRAMS}/{major}/bin stand in for it."
        report_progress(Notice(notice))
