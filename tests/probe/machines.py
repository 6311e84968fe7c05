"""Made-up machines: a sysfs tree laid out as the kernel does it, and answers for the system calls."""

import os
from pathlib import Path

from pagelab.probe.host import Capacity, Host
from pagelab.probe.storage_probe import probe_on

PCI = "pci0000:00/0000:00:01.0"
LVM_UUID = "LVM-" + "a" * 64


class Machine(Host):
    def __init__(self, root):
        super().__init__(root)
        self.root = root
        self.block_bytes, self.records, self.nocow, self.nodes = {}, {}, set(), {}
        self.statx_bytes = 0
        self._lines = []
        self.write("proc/cpuinfo", "flags\t: fpu sse2\n")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

    def device(self, place, files):
        path = self.sys / "devices" / place
        number = f"240:{len(self.nodes)}"
        for name, text in {"dev": number, **files}.items():
            self.write(path / name, text)
        self.link(f"sys/dev/block/{number}", path)
        self.link(f"sys/class/block/{path.name}", path)
        self.nodes[f"/dev/{path.name}"] = number
        return path

    def disk(self, place, logical=4096, physical=4096, **files):
        sizes = {
            "queue/logical_block_size": logical,
            "queue/physical_block_size": physical,
            "queue/stable_writes": 1,
        }
        return self.device(place, sizes | {name.replace("__", "/"): text for name, text in files.items()})

    def nvme(self, number=0, transport="pcie", model="Steady 9000", **options):
        controller = f"{PCI}/nvme/nvme{number}"
        self.write(f"sys/devices/{controller}/transport", transport)
        self.write(f"sys/devices/{controller}/model", model)
        disk = self.disk(f"{controller}/nvme{number}n1", **options)
        self.link(disk / "device", disk.parent)
        return disk

    def scsi(self, bus, driver="ahci", **options):
        self.write("sys/class/scsi_host/host0/proc_name", driver)
        return self.disk(f"{PCI}/{bus}/target0:0:0/0:0:0:0/block/sda", **options)

    def partition(self, disk, start=2048):
        return self.device(disk / f"{disk.name}p1", {"partition": 1, "start": start})

    def over(self, name, *slaves, **options):
        device = self.disk(f"virtual/block/{name}", **options)
        for slave in slaves:
            self.link(device / "slaves" / slave.name, slave)
            if (device / "md").exists() and not (device / f"md/dev-{slave.name}").exists():
                self.write(device / f"md/dev-{slave.name}/offset", 0)
        return device

    def loop(self, file, offset=0, **options):
        file.touch()
        return self.disk("virtual/block/loop0", loop__backing_file=file, loop__offset=offset, **options)

    def mount(self, name, device=None, kind="ext4", block=4096, options="rw", source=None, root="/"):
        point = self.root / name
        point.mkdir(parents=True, exist_ok=True)
        number = (device / "dev").read_text().strip() if device and kind != "btrfs" else "0:99"
        source = source or (f"/dev/{device.name}" if device else "none")
        escaped = str(point).replace(" ", r"\040")
        self._lines.append(
            f"{len(self._lines)} 1 {number} {root} {escaped} rw shared:1 - {kind} {source} {options}"
        )
        self.write("proc/self/mountinfo", "\n".join(self._lines))
        self.block_bytes[str(point)] = block
        vars(self).pop("mounts", None)  # An earlier probe has cached them.
        return point

    def btrfs(self, *devices, profile="raid1", **options):
        self.write(f"sys/fs/btrfs/0f1e/allocation/data/{profile}/used_bytes", 0)
        for device in devices:
            self.link(f"sys/fs/btrfs/0f1e/devices/{device.name}", device)
        return self.mount("data", devices[0], "btrfs", **options)

    def probe(self, path):
        return probe_on(self, path)

    def mount_of(self, path):
        above = [mount for mount in self.mounts.values() if path.is_relative_to(mount.point)]
        return max(above, key=lambda mount: len(mount.point), default=None)

    def device_number(self, path):
        return self.nodes.get(str(path).removeprefix(str(self.root)))

    def capacity(self, path):
        return Capacity(self.block_bytes[self.mount_of(path).point], 1000)

    def record_bytes(self, file):
        return self.records.get(file)

    def is_nocow(self, path):
        return Path(path) in self.nocow

    def atomic_write_bytes(self, file):
        return self.statx_bytes
