"""Describe the machine of a run, its free memory, and the other runs that are measuring on it."""

import os
import platform
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelab import __version__
from pagelab.base.cpu import cpuinfo
from pagelab.base.units import KB


def describe_machine(workspace: Path) -> dict[str, object]:
    return {
        "pagelab": __version__,
        "cpu": cpuinfo("model name", "CPU part") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": _meminfo("MemTotal"),
        "kernel": f"{platform.system()} {platform.release()}",
        "libc": " ".join(platform.libc_ver()),
        "filesystem": _filesystem(workspace),
        "cpu_governor": _read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        "transparent_huge_pages": _read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "load_average": round(os.getloadavg()[0], 2),
    }


def available_memory_bytes() -> int:
    group = Path("/sys/fs/cgroup", _read("/proc/self/cgroup").rpartition("::/")[2])
    limits = [_read(directory / "memory.max") for directory in (group, *group.parents)]
    limits.append(_read("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    reserved = _meminfo("HugePages_Free") // KB * _meminfo("Hugepagesize")
    return min([_meminfo("MemAvailable") + reserved, *(int(limit) for limit in limits if limit.isdigit())])


def supports_direct_io(cluster: Path) -> bool:
    try:
        os.close(os.open(cluster / "PG_VERSION", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        return False
    return _filesystem(cluster) != "tmpfs"


class RunMarker:
    """Makes a run visible to those of all users, by the name of a socket that accepts no connections."""

    def __init__(self) -> None:
        self._name = f"pagelab-run-{os.getpid()}-{uuid.uuid4().hex}"

    @contextmanager
    def announced(self) -> Iterator[None]:
        with socket.socket(socket.AF_UNIX) as marker:
            marker.bind(f"\0{self._name}")
            yield

    def others(self) -> list[int]:
        """Return the process ids of the other runs on this machine."""
        found = re.findall(r"@(pagelab-run-(\d+)-\w+)", _read("/proc/net/unix"))
        return sorted({int(pid) for name, pid in found if name != self._name})


def _filesystem(path: Path) -> str:
    device = f"{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
    mounts = re.findall(r"(?m)^\d+ \d+ (\S+) .* - (\S+) ", _read("/proc/self/mountinfo"))
    return str(dict(mounts).get(device, "unknown"))


def _meminfo(name: str) -> int:
    match = re.search(rf"(?m)^{name}: +(\d+)", _read("/proc/meminfo"))
    return int(match[1]) * KB if match else 0


def _read(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
