"""Helpers that several test files share."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

from pagelab.pgdata.control import crc32c
from pagelab.registry.builds import MANIFEST

PAGELAB = Path(sys.executable).with_name("pagelab")
EXTENSION = Path(__file__).with_name("page_size_extension")
MINIATURE = Path(__file__).with_name("miniature")
REPOSITORY = Path(__file__).parents[2]
IS_ROOT = os.geteuid() == 0


def output_of(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def copy_build(build, home, name=None, **changes):
    """A real build in another home, by hard links where possible, with its manifest changed."""

    def link_or_copy(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    directory = Path(home, "builds", name or build.name)
    shutil.copytree(build.directory, directory, symlinks=True, copy_function=link_or_copy)
    (directory / MANIFEST).unlink()
    copy = build._replace(directory=str(directory), key=name or build.key, **changes)
    (directory / MANIFEST).write_text(json.dumps(copy.manifest()))
    return copy


def rewrite_control(data_directory, offset, value, crc_offset=292):
    """Change one 32-bit field of a pg_control of PostgreSQL 18, and keep its CRC right."""
    path = Path(data_directory, "global", "pg_control")
    content = bytearray(path.read_bytes())
    struct.pack_into("=I", content, offset, value)
    struct.pack_into("=I", content, crc_offset, crc32c(content[:crc_offset]))
    path.write_bytes(content)
