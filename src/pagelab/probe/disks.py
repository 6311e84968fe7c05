"""Describe the disk at the bottom of a stack. Only a local PCIe, SATA or SAS drive is trusted."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pagelab.probe.host import Host, read_attribute
from pagelab.probe.layers import Layer

_VIRTUAL = "it is virtual, and what lies under it cannot be seen"
_NETWORK = "it is reached over a network, and what lies under it cannot be seen"
_VIRTUAL_MODELS = r"(?i)qemu|vmware|virtual|vbox|xen|amazon|google|nvme_card|msft|microsoft|alibaba|lio-org"
_RAID_DRIVERS = ("megaraid_sas", "hpsa", "smartpqi", "aacraid", "arcmsr", "3w-sas", "mpi3mr")
# Each row is a pattern of a device's path in sysfs, its description, and why it is not trusted.
_PLACES = (
    (r"/virtio\d+/|/vbd-\d+/|(?i:vmbus)", "virtual disk", _VIRTUAL),
    (r"/session\d+/|/rport-|/block/(nbd|rbd|drbd)\d+$", "network disk", _NETWORK),
    (r"/block/(zram|ram)\d+$", "disk in memory", "nothing on it survives a power cut"),
    (r"/block/zd\d+$", "ZFS volume", _VIRTUAL),
    (r"/usb\d+/", "USB disk", "a USB bridge may report other sectors than the drive has"),
)


def describe_disk(host: Host, device: Path, layer: Layer) -> Layer:
    names = [read_attribute(device / "device" / name) for name in ("vendor", "model")]
    model = " ".join(" ".join(names).split())
    description, doubt = _identify(host, device)
    if not doubt and re.search(_VIRTUAL_MODELS, model):
        doubt = _VIRTUAL
    elif not doubt and host.is_virtual_machine:
        doubt = "this is a virtual machine, which cannot tell a real drive from an emulated one"
    elif not doubt and not read_attribute(host.proc / "cpuinfo"):
        doubt = "without /proc/cpuinfo, a virtual machine cannot be told from a real one"
    return replace(
        layer,
        kind="disk",
        description=description if model.startswith("0x") else f"{description} {model}".strip(),
        sector_formats=_sector_formats(host, device.name) if description == "NVMe" and not doubt else (),
        doubt=doubt or layer.doubt,
    )


def _identify(host: Host, device: Path) -> tuple[str, str]:
    place = f"/{device.relative_to(host.sys.resolve())}"
    for pattern, description, doubt in _PLACES:
        if re.search(pattern, place):
            return description, doubt
    # With native multipath, a namespace belongs to a subsystem, and that has the controllers.
    controllers = [*device.glob("device/transport"), *device.glob("device/nvme*/transport")]
    if transports := {read_attribute(path) for path in controllers}:
        return ("NVMe", "") if transports == {"pcie"} else (f"NVMe over {min(transports)}", _NETWORK)
    adapter = re.search(r"/(host\d+)/", place)
    if adapter and read_attribute(host.sys / "class/scsi_host" / adapter[1] / "proc_name") in _RAID_DRIVERS:
        return "RAID controller's disk", "the controller hides the drives"
    if bus := re.search(r"/(ata\d+|end_device-[\d:]+)/", place):
        return "SATA" if bus[1].startswith("ata") else "SAS", ""
    return "disk", "this kind of device is not known"


def _sector_formats(host: Host, name: str) -> tuple[int, ...]:
    """Ask nvme or smartctl which sector sizes the drive offers. Both need root, and only read here."""
    node = str(host.dev / name)
    with suppress(ValueError, KeyError, TypeError):
        formats = json.loads(host.run_tool("nvme", "id-ns", node, "--output-format=json") or "")["lbafs"]
        return tuple(sorted({1 << each["ds"] for each in formats if each["ds"]}))
    table = (host.run_tool("smartctl", "--capabilities", node) or "").partition("Supported LBA Sizes")[2]
    return tuple(sorted({int(size) for size in re.findall(r"(?m)^ *\d+ +[-+] +(\d+) +\d+ +\d+ *$", table)}))
