"""A note of the build that runs psql and the other clients, so that their shims need not start Python.

It holds for as long as it has the same modification time as the directory of the builds.
"""

import os

from pagelab.base.home import home_directory
from pagelab.registry.builds import Build, builds_directory
from pagelab.registry.clusters import newest_plain_build

CLIENT_NOTE = "client-programs"


def build_for_clients() -> Build:
    """Return the newest plain build, and note it if the home can be written."""
    changed_at = os.stat(builds_directory()).st_mtime_ns if os.path.isdir(builds_directory()) else 0
    build = newest_plain_build()
    # Machines that share a home may differ in the CPU level that they can run.
    if not build.cpu_flags:
        try:
            _write(build.name, changed_at)
        except OSError:
            return build
    return build


def _write(name: str, changed_at: int) -> None:
    path = os.path.join(home_directory(), CLIENT_NOTE)
    partial = f"{path}.{os.getpid()}"
    with open(partial, "wb") as file:
        file.write(os.fsencode(name) + b"\n")
    os.chmod(partial, 0o644)
    os.utime(partial, ns=(changed_at, changed_at))
    os.replace(partial, path)
