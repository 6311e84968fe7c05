"""Follow a block device down through sysfs, to the disks."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.base.units import format_size
from pagelab.probe.disks import describe_disk
from pagelab.probe.host import Host, read_attribute, read_number
from pagelab.probe.layers import MAX_DEPTH, Layer, unknown_layer

_SYSFS_SECTOR_BYTES = 512  # Offsets count in these, whatever the device's own sector.
_LEVELS_WITHOUT_PARITY = ("linear", "raid0", "raid1", "raid10")
# LVM marks the inner volumes of thin pools, caches, snapshots and VDO by a suffix on their UUID.
_PLAIN_LVM = r"LVM-\w{64}"
_INNER_LVM_NAME = r"_(tdata|cdata|corig|wcorig|cvol|imeta|vdata)$"  # Not every LVM adds that suffix.
_PARITY_SLAVES = 3


@dataclass(frozen=True)
class Devices:
    host: Host
    under_file: Callable[[Path, int], Iterator[Layer]]

    def numbered(self, number: str, depth: int) -> Iterator[Layer]:
        return self.at(self.host.sys / "dev/block" / number, depth)

    def at(self, link: Path, depth: int) -> Iterator[Layer]:
        device = Path(os.path.realpath(link))
        if not device.is_dir() or depth > MAX_DEPTH:
            yield unknown_layer(link.name, depth, "sysfs does not show this device")
            return
        is_partition = (device / "partition").exists()
        layer = _with_sector_sizes(device, device.parent if is_partition else device, depth)
        slaves = sorted((device / "slaves").glob("*"))
        if is_partition:
            yield _partition(device, layer)
            yield from self.at(device.parent, depth + 1)
        elif (device / "loop").is_dir():
            yield from self._loop(device, layer)
        elif slaves:
            yield _stacked(device, layer, slaves)
            for slave in slaves:
                yield from self.at(slave, depth + 1)
        else:
            yield describe_disk(self.host, device, layer)

    def _loop(self, device: Path, layer: Layer) -> Iterator[Layer]:
        backing = read_attribute(device / "loop/backing_file")
        offset = read_number(device / "loop/offset")
        doubt = "sysfs does not give its offset" if offset is None else layer.doubt
        layer = replace(layer, kind="loop", description=f"loop on {backing}")
        yield replace(layer, offset_bytes=offset or 0, doubt=doubt)
        if os.path.isabs(backing) and os.path.exists(backing):
            yield from self.under_file(Path(backing), layer.depth + 1)
        else:
            yield unknown_layer(backing, layer.depth + 1, "the backing file cannot be seen from here")


def _with_sector_sizes(device: Path, whole: Path, depth: int) -> Layer:
    logical = read_number(whole / "queue/logical_block_size")
    stable = read_number(whole / "queue/stable_writes")
    return Layer(
        name=device.name,
        kind="unknown",
        depth=depth,
        description="",
        logical_block_size=logical or None,
        physical_block_size=read_number(whole / "queue/physical_block_size"),
        stable_writes=None if stable is None else bool(stable),
        kernel_atomic_write_bytes=read_number(whole / "queue/atomic_write_unit_max_bytes") or 0,
        doubt="" if logical else "sysfs does not give its sector size",
    )


def _partition(device: Path, layer: Layer) -> Layer:
    layer = replace(layer, kind="partition", description="partition")
    if (start := read_number(device / "start")) is None:
        return replace(layer, doubt="sysfs does not give its start")
    offset = start * _SYSFS_SECTOR_BYTES
    return replace(layer, description=f"partition at {format_size(offset)}", offset_bytes=offset)


def _stacked(device: Path, layer: Layer, slaves: list[Path]) -> Layer:
    if (device / "md").is_dir():
        return _raid(device, layer)
    if (device / "dm").is_dir():
        return _mapped(device, layer, slaves)
    return replace(layer, description="stacked device", doubt="it is not known whether it splits writes")


def _raid(device: Path, layer: Layer) -> Layer:
    level = read_attribute(device / "md/level")
    offsets = [read_number(member / "offset") for member in device.glob("md/dev-*")]
    if not offsets or None in offsets:
        layer = replace(layer, doubt="sysfs does not give the start of each member")
    starts = [offset * _SYSFS_SECTOR_BYTES for offset in offsets if offset]
    # Data is cut at each chunk and shifted by each member's start, so the least aligned of these counts.
    cuts = [cut for cut in (*starts, read_number(device / "md/chunk_size")) if cut]
    has_journal = read_attribute(device / "md/consistency_policy") == "journal"
    is_whole = level in _LEVELS_WITHOUT_PARITY or has_journal
    return replace(
        layer,
        kind="raid",
        description=level or "RAID",
        offset_bytes=min(cuts, key=lambda cut: cut & -cut, default=0),
        doubt=layer.doubt or ("" if is_whole else "data and parity are written separately, with no journal"),
    )


def _mapped(device: Path, layer: Layer, slaves: list[Path]) -> Layer:
    """Describe a device-mapper device. Only root can read its offsets, but they are always whole sectors."""
    name, uuid = read_attribute(device / "dm/name"), read_attribute(device / "dm/uuid")
    layer = replace(layer, kind="mapper")
    if re.match(r"CRYPT-(LUKS\d|PLAIN)-", uuid):
        return replace(layer, kind="crypt", description=f"dm-crypt {name}")
    if re.fullmatch(_PLAIN_LVM, uuid):
        images = [slave for slave in slaves if "_rimage_" in read_attribute(slave / "dm/name")]
        doubt = "it may be a RAID with parity" if len(images) >= _PARITY_SLAVES else layer.doubt
        if any(re.search(_INNER_LVM_NAME, read_attribute(slave / "dm/name")) for slave in slaves):
            doubt = "it is not known whether thin, cached and checksummed volumes split writes"
        return replace(layer, kind="lvm", description=f"LVM volume {name}", doubt=doubt)
    if re.match(r"mpath-|part\d+-", uuid):
        return replace(layer, description=f"device mapper {name}")
    doubt = "it is not known whether this target splits writes"
    return replace(layer, description=f"device mapper {name}", doubt=doubt)
