"""Every call that the probe makes to the operating system. Tests substitute a simulated machine."""

import ctypes
import fcntl
import os
import re
import shutil
import stat
import struct
import subprocess
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pagelab.base.processes import clean_environment, run_process

_AT_FDCWD = -100
_STATX_WRITE_ATOMIC = 0x10000
_STATX_BYTES, _STATX_ATOMIC_UNIT_MAX = 0x100, 0xAC
_FS_IOC_GETFLAGS = 0x80006601 | ctypes.sizeof(ctypes.c_long) << 16
_FS_NOCOW_FL = 0x00800000
_TOOL_SECONDS = 10
_HYPERVISORS = r"QEMU|KVM|VMware|VirtualBox|Xen|Virtual Machine|Amazon EC2|Google Compute|OpenStack|Parallels"


class Mount(NamedTuple):
    device: str  # major:minor
    root: str
    point: str
    type: str
    source: str
    options: dict[str, str]


class Capacity(NamedTuple):
    block_bytes: int
    blocks: int


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self.sys, self.proc, self.dev = root / "sys", root / "proc", root / "dev"

    @cached_property
    def mounts(self) -> dict[str, Mount]:
        mounts = {}
        for line in read_attribute(self.proc / "self/mountinfo").split("\n"):
            if fields := re.fullmatch(r"(\d+) \d+ (\S+) ([^ ]+) ([^ ]+) .*? - (\S+) ([^ ]*) (.*)", line):
                number, *named, options = fields.groups()
                pairs = (option.partition("=") for option in options.split(","))
                device, root, point, kind, source = map(_unescape, named)
                values = {name: _unescape(value) for name, _, value in pairs}
                mounts[number] = Mount(device, root, point, kind, source, values)
        return mounts

    @cached_property
    def is_virtual_machine(self) -> bool:
        dmi = self.sys / "class/dmi/id"
        maker = f"{read_attribute(dmi / 'sys_vendor')} {read_attribute(dmi / 'product_name')}"
        return bool(
            re.search(r"(?m)^flags\s*:.*\bhypervisor\b", read_attribute(self.proc / "cpuinfo"))
            or read_attribute(self.sys / "hypervisor/type")
            or (re.search(_HYPERVISORS, maker) and "metal" not in maker)
        )

    def mount_of(self, path: Path) -> Mount | None:
        """Ask the kernel for a path's mount. Comparing paths would go wrong where one mount hides another."""
        descriptor = os.open(path, os.O_PATH)
        try:
            number = re.search(r"mnt_id:\s*(\d+)", read_attribute(self.proc / f"self/fdinfo/{descriptor}"))
        finally:
            os.close(descriptor)
        return self.mounts.get(number[1]) if number else None

    def device_number(self, path: Path) -> str | None:
        """Return major:minor for a block device node, and None for anything else."""
        with suppress(OSError):
            if stat.S_ISBLK((status := path.stat()).st_mode):
                return f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        return None

    def capacity(self, path: Path) -> Capacity:
        status = os.statvfs(path)
        return Capacity(status.f_bsize, status.f_blocks)

    def record_bytes(self, file: Path) -> int | None:
        """Return a ZFS file's record size, or None if it has only one record, whose size can still grow."""
        status = file.stat()
        return status.st_blksize if status.st_size > status.st_blksize else None

    def is_nocow(self, path: Path) -> bool:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            flags = fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(ctypes.sizeof(ctypes.c_long)))
        finally:
            os.close(descriptor)
        return bool(struct.unpack_from("=I", flags)[0] & _FS_NOCOW_FL)

    def atomic_write_bytes(self, file: Path) -> int:
        """Return the largest atomic write that statx reports for a file. Before Linux 6.11 that is 0."""
        answer = ctypes.create_string_buffer(_STATX_BYTES)
        statx = getattr(ctypes.CDLL(None), "statx", None)
        if statx is None or statx(_AT_FDCWD, os.fsencode(file), 0, _STATX_WRITE_ATOMIC, answer) != 0:
            return 0
        is_answered = struct.unpack_from("=I", answer)[0] & _STATX_WRITE_ATOMIC
        return struct.unpack_from("=I", answer, _STATX_ATOMIC_UNIT_MAX)[0] if is_answered else 0

    def run_tool(self, tool: str, *arguments: str) -> str | None:
        """Return a tool's output, whatever its exit status, or None if it is not installed."""
        program = shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin")
        if program is None:
            return None
        command, env = [program, *arguments], clean_environment()
        try:
            done = run_process(command, capture_output=True, text=True, env=env, timeout=_TOOL_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return str(done.stdout)


def read_attribute(path: Path) -> str:
    """Read a file of sysfs or /proc. Return an empty string if this kernel does not have it."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def read_number(path: Path) -> int | None:
    text = read_attribute(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
