"""Refuse a registration that would fail, before anything is built or copied."""

import os
import re
import shutil
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import nearest_existing, require_makeable
from pagelab.base.home import home_directory
from pagelab.build import links_directory
from pagelab.debian.clusters import OTHER_ROOT, PROGRAMS, SOCKETS, DebianCluster, configuration_root
from pagelab.errors import Refused

_NEEDED_PROGRAMS = ("postgres", "pg_ctl", "psql")  # pg_lsclusters and pg_ctlcluster look for these.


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
    programs = PROGRAMS / str(major) / "bin"
    if lacks_programs(major) and not os.access(nearest_existing(programs), os.W_OK):
        raise _needs_root(programs, f" Debian's tools look there, and postgresql-{major} is not installed.")
    if not SOCKETS.is_dir() and os.geteuid() != 0:
        raise _needs_root(SOCKETS)
    server_account(owned_like or data).require_reach(
        cluster.configuration, "the configuration in", f"Set {OTHER_ROOT} to a place that it can reach."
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


def lacks_programs(major: int) -> bool:
    return not all((PROGRAMS / str(major) / "bin" / program).exists() for program in _NEEDED_PROGRAMS)


def _needs_root(path: Path, why: str = "") -> Refused:
    return Refused(
        "--debian-cluster needs root here",
        detail=f'You cannot write in "{nearest_existing(path)}".{why}',
        hint="Run the command as root, or leave the option out. Nothing was changed.",
    )
