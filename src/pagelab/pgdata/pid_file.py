"""Read a cluster's postmaster.pid."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class PidFile(NamedTuple):
    """The lines of postmaster.pid. Those that the server has not written yet are empty."""

    pid: str = ""
    data_directory: str = ""
    start_time: str = ""
    port: str = ""
    socket_directory: str = ""
    listen_address: str = ""
    shared_memory: str = ""
    status: str = ""


def read_pid_file(directory: Path) -> PidFile:
    path = directory / "postmaster.pid"
    with suppress(FileNotFoundError):
        if path.is_file():
            return PidFile(*os.fsdecode(path.read_bytes()).split("\n")[: len(PidFile._fields)])
    return PidFile()


def server_pid(directory: Path) -> int | None:
    """Return the process id of the cluster's server, or None if none is running.

    A pid file survives a crash and is copied with the cluster, so the process must be working in `directory`.
    """
    with suppress(ValueError, OSError):
        recorded = read_pid_file(directory)
        pid = abs(int(recorded.pid))  # Negative for a single-user server.
        try:
            return pid if os.path.samefile(f"/proc/{pid}/cwd", directory) else None
        except PermissionError:  # The process exists, but belongs to another user.
            return pid if os.path.samefile(recorded.data_directory, directory) else None
    return None
