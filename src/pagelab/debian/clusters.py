"""Registers a cluster with postgresql-common, whose tools then run it with its own PostgreSQL.

Those tools know one installation for each major, in /usr/lib/postgresql. But any pg_ctl of that major can
control any block size, and the cluster's pg_ctl.conf tells it with -p which server to start. So the choice is
made for each cluster, and a stock one beside it is not touched. Where Debian has not installed the major,
links to the script `pagelab-stand-in` take the place of pg_ctl and the others.

pg_createcluster is not used: it would override the cluster's settings, and delete its data if a step failed.
"""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.accounts import Account, server_account
from pagelab.base.files import (
    make_public_directory,
    nearest_existing,
    require_makeable,
    sync_directory,
    write_atomically,
)
from pagelab.base.home import home_directory
from pagelab.base.processes import last_lines, run_process
from pagelab.build import lasting_bindir, links_directory
from pagelab.debian.configuration import MAIN, MOVED_FILES, PRIVATE, debian_files
from pagelab.errors import PagelabError, Refused, ServerFailed
from pagelab.pgdata.config_files import read_settings, read_text, settings_text
from pagelab.pgdata.control import read_control
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build

STAND_IN = Path(__file__).with_name("pagelab-stand-in")

_OTHER_ROOT = "PG_CLUSTER_CONF_ROOT"
_PROGRAMS = Path("/usr/lib/postgresql")
_NEEDED_PROGRAMS = ("postgres", "pg_ctl", "psql")  # pg_lsclusters and pg_ctlcluster look for these.
_LOGS, _SOCKETS = Path("/var/log/postgresql"), Path("/var/run/postgresql")
_DEFAULT_PORT = 5432
_START_HEADER = "# auto, manual or disabled; see pg_createcluster(1). Then run: systemctl daemon-reload\n"


@dataclass(frozen=True)
class DebianCluster:
    major: int
    name: str
    configuration: Path  # The directory of its postgresql.conf.

    @classmethod
    def named(cls, major: int, name: str) -> "DebianCluster":
        return cls(major, name, configuration_root() / str(major) / name)

    def __str__(self) -> str:
        return f"{self.major}/{self.name}"

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.configuration / MAIN)

    @property
    def starts_at_boot(self) -> bool:
        words = re.sub("#.*", "", read_text(str(self.configuration / "start.conf")) or "").split()
        return words[:1] in ([], ["auto"])

    @property
    def log(self) -> Path:
        link = self.configuration / "log"
        return link.readlink() if link.is_symlink() else _LOGS / f"postgresql-{self.major}-{self.name}.log"

    def holds(self, data: Path) -> bool:
        named = read_settings(self.configuration / MAIN).get("data_directory")
        return named is not None and Path(named).resolve() == data.resolve()

    def command(self, action: str) -> list[str]:
        """Return the command that does one of pg_ctlcluster's actions, from any environment."""
        return [*self._prefix(), "pg_ctlcluster", str(self.major), self.name, action]

    def drop_command(self) -> list[str]:
        return [*self._prefix(), "pg_dropcluster", str(self.major), self.name]

    def start(self) -> None:
        """Start the server, which outlives pagelab. It may still be recovering when this returns."""
        # The server gets none of the environment, and Perl would warn of a locale that is not installed.
        done = run_process(
            self.command("start"), capture_output=True, text=True, env={"PATH": os.environ.get("PATH", "")}
        )
        if done.returncode != 0:
            raise ServerFailed(
                f"the server of cluster {self} did not start",
                detail=last_lines(done.stderr or done.stdout, 6),
                hint=f'Its log is "{self.log}", and its configuration is in "{self.configuration}".',
            )

    def keep_from_starting_at_boot(self) -> None:
        if self.exists:
            path = self.configuration / "start.conf"
            write_atomically(path, f"{_START_HEADER}manual\n", owner=self.configuration.stat())
            _tell_systemd()

    def _prefix(self) -> list[str]:
        root = self.configuration.parents[1]
        return [] if root == Path("/etc/postgresql") else ["env", f"{_OTHER_ROOT}={root}"]


def configuration_root() -> Path:
    return Path(os.path.abspath(os.environ.get(_OTHER_ROOT) or "/etc/postgresql"))


def registered_ports() -> dict[DebianCluster, int]:
    """Return the port of each of Debian's clusters, whether it runs or not."""
    ports = {}
    for path in sorted(configuration_root().glob(f"*/*/{MAIN}")):
        if (major := path.parents[1].name).isdigit():
            cluster = DebianCluster(int(major), path.parent.name, path.parent)
            ports[cluster] = _port_of(path)
    return ports


def check_name(name: str, data: Path | None) -> None:
    """Refuse what can be refused before the major version is known, which may take a build."""
    if not re.fullmatch(r"\w[\w.]*", name, re.ASCII):
        raise Refused(
            f'invalid value "{name}" for --debian-cluster',
            detail="systemd's unit for a cluster would read a dash as a slash." if "-" in name else "",
            hint="Give a name of letters, digits, underscores and dots, such as main4k.",
        )
    if not shutil.which("pg_ctlcluster"):
        hint = "Install it, or leave the option out. Nothing was changed."
        raise Refused("--debian-cluster needs Debian's package postgresql-common", hint=hint)
    for path in filter(None, (data, configuration_root())):
        if found := re.search(r"""["$`\\\n]""", str(path)):
            raise Refused(
                f'pg_ctlcluster cannot use "{path}"',
                detail=f"It passes the path through a shell, which would misread {found[0]!r}.",
                hint="Choose another directory. Nothing was changed.",
            )
    if not os.access(nearest_existing(configuration_root()), os.W_OK):
        raise _needs_root(configuration_root())


def check_registration(
    major: int, name: str, data: Path | None, bindir: Path | None, owned_like: Path | None = None
) -> None:
    """Refuse unless `register` would succeed. `bindir` is None for a build in pagelab's home.

    The cluster will belong to the owner of `owned_like`, which by default is `data`.
    """
    check_name(name, data)
    cluster = DebianCluster.named(major, name)
    if cluster.exists:
        raise Refused(
            f"Debian's cluster {cluster} exists already",
            detail=f'Its configuration is in "{cluster.configuration}".',
            hint="Choose another name; pg_renamecluster can change it later. Nothing was changed.",
        )
    if not os.access(nearest_existing(cluster.configuration), os.W_OK):
        raise _needs_root(cluster.configuration)
    programs = _PROGRAMS / str(major) / "bin"
    if _lacks_programs(major) and not os.access(nearest_existing(programs), os.W_OK):
        raise _needs_root(programs, f" Debian's tools look there, and postgresql-{major} is not installed.")
    if not _SOCKETS.is_dir() and os.geteuid() != 0:
        raise _needs_root(_SOCKETS)
    server_account(owned_like or data).require_reach(
        cluster.configuration, "the configuration in", f"Set {_OTHER_ROOT} to a place that it can reach."
    )
    place = bindir or Path(home_directory())
    if re.search(r"""[\s'"$`\\]""", str(place)):
        raise Refused(
            f'pg_ctlcluster cannot run a PostgreSQL in "{place}"',
            detail="Its pg_ctl.conf has no way to write a space, a quote, a backslash or a dollar sign.",
            hint="Copy the build with `pagelab builds install`, and give that with --bindir.",
        )
    if bindir is None:
        require_makeable(links_directory())


def register(
    data: Path, name: str, server: Build | Path, *, environment_file: Path | None = None
) -> DebianCluster:
    """Move a stopped cluster's configuration to where Debian keeps it. If interrupted, it can be run again.

    `server` is a build, whose later minor releases then take over, or the bin directory of an installation.
    """
    cluster = DebianCluster.named(read_control(data).major, name)
    if not cluster.holds(data):
        check_registration(cluster.major, name, data, server if isinstance(server, Path) else None)
        bindir = server if isinstance(server, Path) else lasting_bindir(server)
        _install_stand_ins(cluster.major)
        _write_configuration(cluster, data, bindir, environment_file)
    for file in MOVED_FILES:
        (data / file).unlink(missing_ok=True)
    _tell_systemd()
    return cluster


def _write_configuration(
    cluster: DebianCluster, data: Path, bindir: Path, environment_file: Path | None
) -> None:
    """Write postgresql.conf last, since the cluster exists as soon as that does."""
    account, owner, directory = server_account(data), data.stat(), cluster.configuration
    files = debian_files(data, directory, *_own_settings(cluster, account))
    if not directory.parent.exists():  # As with pg_createcluster, the owner can then drop or rename it.
        account.give(make_public_directory(directory.parent))
    make_public_directory(directory)
    if files.private:
        write_atomically(
            data / PRIVATE, files.private, (data / "PG_VERSION").stat().st_mode & 0o777, owner=owner
        )
    public = {
        "pg_ctl.conf": _pg_ctl_options(cluster, bindir),
        "start.conf": f"{_START_HEADER}{_start_mode(cluster, _port_of(data / MAIN))}\n",
        "environment": _environment(environment_file),
    }
    for name, text in public.items():
        write_atomically(directory / name, text, owner=owner)
    for name, text in files.rules.items():
        write_atomically(directory / name, text, 0o640, owner=owner)
    (directory / "log").unlink(missing_ok=True)
    if _OTHER_ROOT in os.environ or not _can_write(account, _LOGS):
        (directory / "log").symlink_to(data / "server.log")
    account.give(directory)
    write_atomically(directory / MAIN, files.main, owner=owner)
    for written in (data, directory, directory.parent, configuration_root()):
        sync_directory(written)


def _own_settings(cluster: DebianCluster, account: Account) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that override the cluster's, and those that it gets unless it has its own."""
    if not _can_write(account, _SOCKETS):
        return {}, {"cluster_name": str(cluster), "unix_socket_directories": "/tmp"}
    # Debian's clients look for the socket in the first directory, and those that pagelab builds in the other.
    defaults = {"cluster_name": str(cluster), "unix_socket_directories": f"{_SOCKETS}, /tmp"}
    return {"external_pid_file": f"{_SOCKETS}/{cluster.major}-{cluster.name}.pid"}, defaults


def _can_write(account: Account, directory: Path) -> bool:
    if not directory.is_dir():  # pg_ctlcluster makes it for postgres.
        return account.name == "postgres" and os.geteuid() == 0
    return run_process(["test", "-w", directory], account=account, cwd="/").returncode == 0


def _pg_ctl_options(cluster: DebianCluster, bindir: Path) -> str:
    if bindir.resolve() == (_PROGRAMS / str(cluster.major) / "bin").resolve():
        return settings_text({"pg_ctl_options": ""})
    comment = "# -p names this cluster's own PostgreSQL. Keep it when you add other options of pg_ctl.\n"
    return comment + settings_text({"pg_ctl_options": f"-p {bindir}/postgres"})


def _start_mode(cluster: DebianCluster, port: int) -> str:
    """Never let two clusters race for one port at boot, since the outdated one could win."""
    for other, others_port in registered_ports().items():
        if others_port == port and other.starts_at_boot:
            report_progress(
                Notice(f"Cluster {cluster} will not start at boot, since {other} has port {port}.")
            )
            return "manual"
    return "auto"


def _environment(carried: Path | None) -> str:
    common = Path(os.environ.get("PGSYSCONFDIR", "/etc/postgresql-common"), "environment")
    source = carried if carried and carried.is_file() and carried.stat().st_mode & 0o004 else common
    if carried and carried.is_file() and source != carried:
        report_progress(Notice(f'"{carried}" is private, and was not copied to the new cluster.'))
    lines = (read_text(str(source)) or "").splitlines()
    text = "".join(f"{line}\n" for line in lines if not line.startswith(_OTHER_ROOT))
    # The stand-ins run in this environment, and must find the cluster.
    return text + (f"{_OTHER_ROOT} = '{configuration_root()}'\n" if _OTHER_ROOT in os.environ else "")


def _port_of(main: Path) -> int:
    try:
        settings = read_settings(main)
        settings |= read_settings(Path(settings.get("data_directory", main.parent), "postgresql.auto.conf"))
    except Refused:  # Part of it is private to another user. Debian's tools read the rest, as here.
        text = main.read_text(errors="replace") if os.access(main, os.R_OK) else ""
        settings = dict(re.findall(r"(?m)^\s*(port)[\s=']+(\d+)", text))
    port = settings.get("port", "").strip()
    return int(port) if port.isdigit() else _DEFAULT_PORT


def _lacks_programs(major: int) -> bool:
    return not all((_PROGRAMS / str(major) / "bin" / program).exists() for program in _NEEDED_PROGRAMS)


def _install_stand_ins(major: int) -> None:
    if _lacks_programs(major):
        done = run_process(["sh", STAND_IN, "--install", str(major)], capture_output=True, text=True)
        if done.returncode != 0:
            raise PagelabError(f'cannot make links in "{_PROGRAMS}/{major}"', detail=last_lines(done.stderr))
        notice = f"postgresql-{major} is not installed, so links in {_PROGRAMS}/{major}/bin stand in for it."
        report_progress(Notice(notice))


def _tell_systemd() -> None:
    """Have Debian's generator look again at which clusters start at boot."""
    if _OTHER_ROOT not in os.environ and os.geteuid() == 0 and os.path.isdir("/run/systemd/system"):
        run_process(["systemctl", "daemon-reload"], capture_output=True)


def _needs_root(path: Path, why: str = "") -> Refused:
    return Refused(
        "--debian-cluster needs root here",
        detail=f'You cannot write in "{nearest_existing(path)}".{why}',
        hint="Run the command as root, or leave the option out. Nothing was changed.",
    )
