"""`pagelab initdb`, which also serves the drop-in initdb."""

import os
import shlex
import shutil
import sys
from typing import Annotated

from cyclopts import Parameter

from pagelab.cli.show import JsonFlag, progress_display, show_json, show_text
from pagelab.dispatch.locate import named_or_pgdata
from pagelab.dispatch.options import parse
from pagelab.errors import Refused
from pagelab.postgres.initdb import LOG_NAME, Cluster, create_cluster
from pagelab.postgres.spec import parse_spec
from pagelab.units import exact_size


def initdb(
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    block_size: str | None = None,
    wal_block_size: str | None = None,
    pg: str | None = None,
    spec: str = "",
    port: int | None = None,
    start: bool = False,
    json: JsonFlag = False,
    drop_in: Annotated[bool, Parameter(show=False)] = False,
) -> None:
    """Make a cluster with the block size you choose. PostgreSQL is built on first use.

    Parameters
    ----------
    arguments
        The data directory, and any of initdb's own options.
    block_size
        1k, 2k, 4k, 8k (the default), 16k or 32k.
    wal_block_size
        1k to 64k; 8k by default.
    pg
        A major or an exact release; by default the newest that can be had.
    spec
        Anything else about the build and its settings, as in cpu=x86-64-v3,set.work_mem=64MB.
    port
        The server's port; with --start, the first free one from 5432 by default.
    start
        Start the server, and say how to connect and how to stop it.
    """
    directory, options = _split_directory(list(arguments))
    given = {"block": block_size, "wal-block": wal_block_size, "pg": pg, "set.port": port}
    parsed = parse_spec(spec, *(f"{key}={value}" for key, value in given.items() if value is not None))
    with progress_display() as progress:
        cluster = create_cluster(directory, parsed, options, start=start, progress=progress)
    if json:
        show_json(_as_json(cluster))
    else:
        show_text(cluster.initdb_output * drop_in + _summary(cluster))


def _split_directory(words: list[str]) -> tuple[str, list[str]]:
    arguments = parse("initdb", words)
    directory = named_or_pgdata(arguments)
    if not directory or len(arguments.positionals) + bool(arguments.values("D", "pgdata")) > 1:
        raise Refused(
            "initdb takes one data directory",
            detail=f"It was given {shlex.join(words)}." if words else "",
            hint="For example: pagelab initdb /var/tmp/demo --block-size 4k",
        )
    # Found by elimination, since an option's value can equal the directory's name.
    for position in range(len(words)):
        rest = words[:position] + words[position + 1 :]
        if arguments.positionals and parse("initdb", rest) == (arguments.options, []):
            return directory, [word for word in rest if word != "--"]
    return directory, words


def _commands(cluster: Cluster) -> dict[str, str]:
    found = shutil.which("pagelab")
    script = os.path.join(os.path.dirname(sys.executable), "pagelab")
    is_on_path = found is not None and os.path.exists(script) and os.path.samefile(found, script)
    pagelab = (
        ["pagelab"]
        if is_on_path
        else [script]
        if os.path.exists(script)
        else [sys.executable, "-m", "pagelab"]
    )
    pg_ctl = [*pagelab, "exec", "pg_ctl", "-D", str(cluster.directory)]
    commands = {"start": [*pg_ctl, "-l", str(cluster.directory / LOG_NAME), "start"]}
    if cluster.port is not None:
        build = [] if cluster.build.is_plain else ["--build", cluster.build.name]
        address = ["-h", str(cluster.socket_directory), "-p", str(cluster.port), "-U", cluster.superuser]
        commands = {
            "connect": [*pagelab, "exec", *build, "psql", *address, "postgres"],
            "stop": [*pg_ctl, "stop"],
        }
    return {name: shlex.join(command) for name, command in commands.items()}


def _summary(cluster: Cluster) -> str:
    build = cluster.build
    state = "is running" if cluster.port is not None else "is ready"
    headline = (
        f"PostgreSQL {build.version} with {exact_size(build.format.block_size)} blocks {state} "
        f"in {cluster.directory}, as user {cluster.owner}."
    )
    lines = [f"  {name.capitalize() + ':':9}{command}" for name, command in _commands(cluster).items()]
    return "\n".join([headline, "", *lines])


def _as_json(cluster: Cluster) -> dict[str, object]:
    names = ("directory", "owner", "superuser", "port", "socket_directory")
    build = cluster.build
    return {
        **{name: getattr(cluster, name) for name in names},
        "version": build.version,
        "block_size": build.format.block_size,
        "build": build.name,
        "bindir": build.bindir,
        "commands": _commands(cluster),
    }
