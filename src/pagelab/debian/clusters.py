"""A cluster as Debian's tools know it: by its major, its name and its directory in /etc/postgresql."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pagelab.base.files import write_atomically
from pagelab.base.processes import last_lines, run_process
from pagelab.debian.configuration import MAIN
from pagelab.errors import Refused, ServerFailed
from pagelab.pgdata.config_files import read_settings, read_text

OTHER_ROOT = "PG_CLUSTER_CONF_ROOT"
PROGRAMS = Path("/usr/lib/postgresql")
LOGS, SOCKETS = Path("/var/log/postgresql"), Path("/var/run/postgresql")
_DEFAULT_PORT = 5432
START_HEADER = "# auto, manual or disabled; see pg_createcluster(1). Then run: systemctl daemon-reload\n"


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
        return is_started_at_boot(self.configuration)

    @property
    def log(self) -> Path:
        link = self.configuration / "log"
        return link.readlink() if link.is_symlink() else LOGS / f"postgresql-{self.major}-{self.name}.log"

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
            write_atomically(path, f"{START_HEADER}manual\n", owner=self.configuration.stat())
            tell_systemd()

    def _prefix(self) -> list[str]:
        root = self.configuration.parents[1]
        return [] if root == Path("/etc/postgresql") else ["env", f"{OTHER_ROOT}={root}"]


def configuration_root() -> Path:
    return Path(os.path.abspath(os.environ.get(OTHER_ROOT) or "/etc/postgresql"))


def is_started_at_boot(configuration: Path) -> bool:
    words = re.sub("#.*", "", read_text(str(configuration / "start.conf")) or "").split()
    return words[:1] in ([], ["auto"])


def registered_ports() -> dict[DebianCluster, int]:
    """Return the port of each of Debian's clusters, whether it runs or not."""
    ports = {}
    for path in sorted(configuration_root().glob(f"*/*/{MAIN}")):
        if (major := path.parents[1].name).isdigit():
            cluster = DebianCluster(int(major), path.parent.name, path.parent)
            ports[cluster] = port_of(path)
    return ports


def port_of(main: Path) -> int:
    try:
        settings = read_settings(main)
        settings |= read_settings(Path(settings.get("data_directory", main.parent), "postgresql.auto.conf"))
    except Refused:  # Part of it is private to another user. Debian's tools read the rest, as here.
        text = main.read_text(errors="replace") if os.access(main, os.R_OK) else ""
        settings = dict(re.findall(r"(?m)^\s*(port)[\s=']+(\d+)", text))
    port = settings.get("port", "").strip()
    return int(port) if port.isdigit() else _DEFAULT_PORT


def tell_systemd() -> None:
    """Have Debian's generator look again at which clusters start at boot."""
    if OTHER_ROOT not in os.environ and os.geteuid() == 0 and os.path.isdir("/run/systemd/system"):
        run_process(["systemctl", "daemon-reload"], capture_output=True)
