"""`pagelab initdb`, which also serves the drop-in initdb."""

import os
import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from pagelab.base.units import exact_size, short_size
from pagelab.build import parse_spec
from pagelab.cli.show import JsonFlag, own_command, progress_display, show_json, show_text
from pagelab.dispatch.arguments import parse
from pagelab.dispatch.data_directories import named_or_pgdata
from pagelab.errors import Refused
from pagelab.pgdata.control import read_format
from pagelab.progress import Notice, report_progress
from pagelab.report import MAIL_WIDTH
from pagelab.server import Cluster, check_debian_cluster, create_cluster, start_command, stop_command


def initdb(
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    block_size: str | None = None,
    wal_block_size: str | None = None,
    pg: str | None = None,
    spec: str = "",
    bindir: Path | None = None,
    port: int | None = None,
    start: bool = False,
    debian_cluster: str | None = None,
    tune_for: Literal["oltp", "analytics", "mixed"] | None = None,
    candidate: list[str] | None = None,
    budget: str | None = None,
    margin: str | None = None,
    json: JsonFlag = False,
    drop_in: Annotated[bool, Parameter(show=False)] = False,
) -> None:
    """Create a cluster with the block size you choose. PostgreSQL is built on first use.

    Args:
        arguments: The data directory, and any of initdb's own options.
        block_size: 1k, 2k, 4k, 8k (the default), 16k or 32k. Or auto, to choose by measuring.
        wal_block_size: 1k to 64k; 8k by default.
        pg: A major or an exact release; by default the newest supported one that is available.
        spec: Further SPEC keys for the build and its settings, such as cpu=x86-64-v3,set.work_mem=64MB.
        bindir: An installed PostgreSQL to run the cluster, in place of one that pagelab builds.
        port: The server's port; with --start, the first free one from 5432 by default.
        start: Start the server, and say how to connect and how to stop it.
        debian_cluster: Register the cluster under this name with Debian's pg_lsclusters and pg_ctlcluster.
        tune_for: With auto, what the cluster is for; mixed by default.
        candidate: With auto, a size to compare with 8k, such as 16k or wal-block=4k. Repeatable.
        budget: With auto, measure for about this long; 2min by default.
        margin: With auto, the smallest gain that justifies another size than 8k; 2% by default.
    """
    directory, options = _split_directory(list(arguments))
    is_auto = (block_size or "").strip().lower() == "auto"
    tuning = {"tune-for": tune_for, "candidate": candidate, "budget": budget, "margin": margin}
    if not is_auto and (unused := next((name for name, value in tuning.items() if value), None)):
        raise Refused(f"--{unused} is for choosing a block size", hint="Add --block-size auto, or omit it.")
    block_size = None if is_auto else block_size
    given = {"block": block_size, "wal-block": wal_block_size, "pg": pg, "bindir": bindir, "set.port": port}
    parsed = parse_spec(spec, *(f"{key}={value}" for key, value in given.items() if value is not None))
    choice = None
    with progress_display():
        if is_auto:
            if debian_cluster is not None:
                check_debian_cluster(debian_cluster, Path(os.path.abspath(directory)), parsed)
            from pagelab.advice import choose_block_size, with_choice

            choice = choose_block_size(
                directory,
                parsed,
                options,
                tune_for=tune_for or "mixed",
                candidates=candidate or (),
                budget=budget,
                margin=margin,
            )
            parsed = with_choice(parsed, choice)
            report_progress(Notice(f"Chose {short_size(choice.block_size)}. {choice.reasons[0]}"))
        cluster = create_cluster(directory, parsed, options, start=start, debian_cluster=debian_cluster)
    if json:
        show_json(_as_json(cluster) | {"choice": choice})
    else:
        if choice:
            reasons = [textwrap.fill(reason, MAIL_WIDTH, subsequent_indent="  ") for reason in choice.reasons]
            show_text("\n".join(reasons))
            show_text(f"The measurements: pagelab report {shlex.quote(str(choice.run))}\n")
        show_text(cluster.initdb_output + _summary(cluster) if drop_in else _summary(cluster))


def _split_directory(words: list[str]) -> tuple[str, list[str]]:
    arguments = parse("initdb", words)
    directory = named_or_pgdata(arguments)
    if not directory or len(arguments.positionals) + bool(arguments.values("D", "pgdata")) > 1:
        raise Refused(
            "initdb takes one data directory",
            detail=f"It was given {shlex.join(words)}." if words else "",
            hint="For example: pagelab initdb /var/tmp/demo --block-size 4k",
        )
    # An option's value can equal the directory's name, so try leaving out each word in turn.
    for position in range(len(words)):
        rest = words[:position] + words[position + 1 :]
        if arguments.positionals and parse("initdb", rest) == (arguments.options, []):
            return directory, [word for word in rest if word != "--"]
    return directory, words


def _commands(cluster: Cluster) -> dict[str, str]:
    if cluster.build:
        build = [] if cluster.build.is_plain else ["--build", cluster.build.name]
        pg_ctl, psql = [*own_command(), "exec", "pg_ctl"], [*own_command(), "exec", *build, "psql"]
    else:
        pg_ctl, psql = [str(cluster.bindir / "pg_ctl")], [str(cluster.bindir / "psql")]
    commands = {"start": start_command(pg_ctl, cluster.directory, cluster.debian_cluster)}
    if cluster.port is not None:
        address = ["-h", str(cluster.socket_directory), "-p", str(cluster.port), "-U", cluster.superuser]
        commands = {
            "connect": [*psql, *address, "postgres"],
            "stop": stop_command(pg_ctl, cluster.directory, cluster.debian_cluster),
        }
    return {name: shlex.join(command) for name, command in commands.items()}


def _summary(cluster: Cluster) -> str:
    block_size = exact_size(read_format(str(cluster.directory)).block_size)
    state = "is running" if cluster.port is not None else "is ready"
    headline = (
        f"PostgreSQL {cluster.version} with {block_size} blocks {state} "
        f"in {cluster.directory}, as user {cluster.owner}."
    )
    if registered := cluster.debian_cluster:
        headline += f"\nIt is Debian's cluster {registered}, configured in {registered.configuration}."
    lines = [f"  {name.capitalize() + ':':9}{command}" for name, command in _commands(cluster).items()]
    return "\n".join([headline, "", *lines])


def _as_json(cluster: Cluster) -> dict[str, object]:
    names = (
        "directory",
        "owner",
        "superuser",
        "port",
        "socket_directory",
        "version",
        "bindir",
        "debian_cluster",
    )
    return {
        **{name: getattr(cluster, name) for name in names},
        "block_size": read_format(str(cluster.directory)).block_size,
        "build": cluster.build.name if cluster.build else None,
        "commands": _commands(cluster),
    }
