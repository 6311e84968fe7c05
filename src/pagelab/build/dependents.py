"""Find the clusters and the processes that use a build."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pagelab.base.in_use import is_held
from pagelab.errors import PagelabError
from pagelab.pgdata.pid_file import server_pid
from pagelab.registry.builds import Build, list_builds
from pagelab.registry.clusters import build_for, known_clusters, read_needs


class RunningServer(NamedTuple):
    pid: int
    directory: str | None  # None if the server belongs to another user, which hides its directory.
    restarts_on: str | None  # The name of the build that a restart would choose.


class Usage(NamedTuple):
    needed_by: list[str]  # The data directories that no other build can run.
    running: list[RunningServer]
    is_held: bool  # Whether another pagelab is working with the build.


def usage_of(build: Build) -> Usage:
    return Usage(clusters_that_need(build), _servers_running(build), is_held(Path(build.directory)))


def clusters_that_need(build: Build) -> list[str]:
    extensions = set(build.extensions)
    others = [other for other in list_builds() if other != build and extensions <= set(other.extensions)]
    clusters = []
    for directory in known_clusters():
        with suppress(PagelabError):  # The directory holds no cluster any more.
            needs = read_needs(directory)
            if needs.are_met_by(build) and not any(map(needs.are_met_by, others)):
                clusters.append(directory)
    return clusters


def programs_running(build: Build) -> dict[int, Path]:
    """Return the program of each process that was started from this build, by process id."""
    directory = Path(build.directory).resolve()
    programs = {int(name): _program_of(name) for name in os.listdir("/proc") if name.isdigit()}
    return {pid: path for pid, path in programs.items() if path and path.is_relative_to(directory)}


def _servers_running(build: Build) -> list[RunningServer]:
    processes = {pid for pid, program in programs_running(build).items() if program.name == "postgres"}
    servers = []
    for pid in sorted(processes):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            if _parent_of(pid) not in processes:
                directory = _data_directory_of(pid)
                servers.append(RunningServer(pid, directory, _next_build(directory) if directory else None))
    return servers


def _program_of(pid: str) -> Path | None:
    with suppress(OSError):
        try:
            return Path(os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)"))
        except PermissionError:  # Anyone may read the command line, where a postmaster keeps its path.
            command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0])
            return Path(command).resolve() if os.path.isabs(command) else None
    return None


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _data_directory_of(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except PermissionError:
        return next((cluster for cluster in known_clusters() if server_pid(Path(cluster)) == pid), None)


def _next_build(directory: str) -> str | None:
    with suppress(PagelabError, OSError):
        return build_for(directory).name
    return None
