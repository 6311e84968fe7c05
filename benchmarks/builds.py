"""What pagelab adds to building, to initdb and to starting a program, beside doing each by hand.

    python benchmarks/builds.py [compile] [overhead] [start-up]

`compile` builds PostgreSQL twice from nothing, and takes about 10 minutes.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import bindir, publish, seconds_of

from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree
from pagelab.base.scratch import scratch_directory
from pagelab.build.compile.recipe import make_recipe
from pagelab.build.shims import write_shims
from pagelab.build.sources.releases import choose_release, release_tarball
from pagelab.build.spec import parse_spec
from pagelab.cli.overview import COMMANDS
from pagelab.pgdata.control import read_format
from pagelab.report.tables.table import Table
from pagelab.server.private_server import create_private_cluster

PAGELAB = Path(sys.executable).with_name("pagelab")
COMPILED_SIZE = "16k"
PATCH = Path(__file__).with_name("patches").absolute() / "unused-function.patch"


def compiling(scratch):
    recipe = make_recipe(parse_spec(COMPILED_SIZE))
    recipe.source.copy_to(scratch / "by-hand")
    by_hand = seconds_of(recipe.configure_command(), cwd=scratch / "by-hand")
    by_hand += seconds_of(["make", f"-j{len(os.sched_getaffinity(0))}", "world-bin"], cwd=scratch / "by-hand")

    # An empty home, cache and ccache. Unlike the peer's, this time includes unpacking and installing.
    empty = {name: value for name, value in os.environ.items() if name not in ("PAGELAB_CACHE", "CCACHE_DIR")}
    empty["PAGELAB_HOME"] = str(scratch / "home")
    spec = f"{COMPILED_SIZE},source={release_tarball(choose_release(''))}"
    cold = seconds_of([PAGELAB, "builds", "add", spec], env=empty)
    patched = seconds_of([PAGELAB, "builds", "add", f"{spec},patch={PATCH}"], env=empty)
    seconds_of([PAGELAB, "initdb", scratch / "cluster", "--spec", spec], env=empty)
    assert read_format(scratch / "cluster").block_size == recipe.spec.block_size
    rows = [
        ["configure and make by hand", f"{by_hand:.0f} s", ""],
        ["pagelab, cold", f"{cold:.0f} s", f"{cold / by_hand:.2f}"],
        ["pagelab, then a one-file patch", f"{patched:.0f} s", f"{patched / by_hand:.2f}"],
    ]
    publish(Table(["build", "time", "ratio"], rows, ["time", "ratio"]))


def overhead(scratch):
    account, programs, cluster = server_account(), bindir("4k"), scratch / "cluster"
    write_shims(scratch / "shims")
    # Installing compiles Python's bytecode, but an edited checkout may be without it.
    seconds_of([sys.executable, "-m", "compileall", "-q", Path(__file__).parents[1] / "src"])

    def initdb(command, **options):
        remove_tree(cluster)
        cluster.mkdir(mode=0o700)
        account.give(cluster)
        return seconds_of([*command, "--no-sync", "-D", cluster], cwd=scratch, **options)

    def row(name, direct, dispatched, repeats):
        pairs = [(direct(), dispatched()) for _ in range(repeats)]
        times = [
            *map(statistics.median, zip(*pairs, strict=True)),
            statistics.median(b - a for a, b in pairs),
        ]
        return [name, *(f"{seconds * 1000:.0f} ms" for seconds in times)]

    rows = [
        row(
            "pagelab initdb",
            lambda: initdb([programs / "initdb"], **account.subprocess_options()),
            lambda: initdb([PAGELAB, "initdb", "--block-size", "4k"]),
            repeats=9,
        )
    ]
    for name, prefix in (("pagelab exec", [PAGELAB, "exec"]), ("shim", None)):
        for program, *arguments in (["psql", "--version"], ["postgres", "-D", cluster, "-C", "port"]):
            through = [*prefix, program] if prefix else [scratch / "shims" / program]
            direct = [programs / program, *arguments]
            rows.append(
                row(
                    f"{name}, {program}",
                    lambda command=direct: seconds_of(command, cwd=scratch, **account.subprocess_options()),
                    lambda command=[*through, *arguments]: seconds_of(command, cwd=scratch),
                    repeats=40,
                )
            )
    columns = ["command", "direct", "through pagelab", "added"]
    publish(Table(columns, rows, columns[1:]))


def start_up(scratch):
    """--help beside a Python that does nothing, and the first use of the storage engine beside the second."""
    commands = {"python -c pass": [sys.executable, "-c", "pass"], "pagelab --help": [PAGELAB, "--help"]}
    commands |= {f"pagelab {name} --help": [PAGELAB, name, "--help"] for name in COMMANDS}
    seconds_of([sys.executable, "-m", "compileall", "-q", Path(__file__).parents[1] / "src"])
    turns = [[seconds_of(command) for command in commands.values()] for _ in range(7)]
    rows = [
        [name, f"{statistics.median(times):.2f} s", ""]
        for name, times in zip(commands, zip(*turns, strict=True), strict=True)
    ]
    create_private_cluster(bindir("8k"), scratch / "old")
    for command in (["inspect"], ["convert", "--check", "--bindir", bindir("4k")]):
        cache = os.environ | {"PAGELAB_CACHE": str(scratch / command[0])}
        times = [seconds_of([PAGELAB, *command, scratch / "old"], env=cache) for _ in range(2)]
        rows.append([f"pagelab {command[0]}, of an empty cluster", *(f"{one:.1f} s" for one in times[::-1])])
    columns = ["command", "time", "the first time"]
    publish(Table(columns, rows, columns[1:]))


if __name__ == "__main__":
    parts = {"compile": compiling, "overhead": overhead, "start-up": start_up}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        with scratch_directory(Path(tempfile.gettempdir())) as directory:
            parts[part](directory)
