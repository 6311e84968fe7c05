"""Unpack the archive of an extension's source."""

import os
import time
import zipfile
import zlib
from pathlib import Path

from pagelab.base.processes import last_lines, run_process
from pagelab.build.compile.toolchain import require_tools
from pagelab.errors import Refused


def unpack(archive: Path, place: Path, origin: str) -> Path:
    """Unpack a zip or tar file, and return the directory that holds the source."""
    top = place / "extension"
    top.mkdir(parents=True)
    if zipfile.is_zipfile(archive):
        failure = _unzip(archive, top)
    else:
        require_tools("tar", purpose="unpack the source")
        command: list[str | Path] = ["tar", "--no-same-owner", "--no-same-permissions", "-xf", archive]
        done = run_process(command, cwd=top, capture_output=True, text=True, umask=0o022)
        failure = last_lines(done.stderr, 3) if done.returncode else ""
    if failure:
        raise Refused(f"cannot unpack {origin}", detail=failure, hint="Give a zip or tar file of the source.")
    inside = [path for path in top.iterdir() if path.name != "__MACOSX"]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink() else top


def _unzip(archive: Path, directory: Path) -> str:
    """Return an error message, or "". Scripts need their modes and make needs the times, so both are set."""
    try:
        with zipfile.ZipFile(archive) as files:
            for member in files.infolist():
                path = files.extract(member, directory)
                os.chmod(path, 0o755 if member.is_dir() or member.external_attr >> 16 & 0o100 else 0o644)
                seconds = min(time.mktime((*member.date_time, 0, 0, -1)), time.time())
                os.utime(path, (seconds, seconds))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        return str(error) or "It is cut short."
    return ""
