"""Follow a path to its filesystem, and from there to the devices under it."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pagelab.probe.devices import Devices
from pagelab.probe.host import Host, Mount, read_attribute
from pagelab.probe.layers import MAX_DEPTH, Layer, unknown_layer

_IN_PLACE = ("ext2", "ext3", "ext4", "xfs")
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse.glusterfs", "fuse.sshfs", "9p", "virtiofs")


def stack_under(host: Host, path: Path, depth: int = 0) -> Iterator[Layer]:
    devices = Devices(host, lambda file, depth: stack_under(host, file, depth))
    if number := host.device_number(path):
        yield from devices.numbered(number, depth)
        return
    mount = host.mount_of(path)
    if mount is None or depth > MAX_DEPTH:
        yield unknown_layer(str(path), depth, "its mount cannot be found from here")
        return
    if mount.type == "overlay":
        yield from _overlay(host, mount, path, depth)
        return
    sample = None
    with suppress(PermissionError):  # No verdict depends on it.
        sample = next(_files_of(path), None)
    layer = Layer(
        name=mount.point,
        kind="filesystem",
        depth=depth,
        description=mount.type,
        logical_block_size=host.capacity(path).block_bytes,
        kernel_atomic_write_bytes=host.atomic_write_bytes(sample) if sample else 0,
    )
    if mount.type == "zfs":
        yield _zfs(host, mount, path, layer)
        yield from _pool_devices(host, devices, mount.source.partition("/")[0], depth + 1)
    elif mount.type == "btrfs":
        yield _btrfs(host, mount, path, layer)
        yield from _btrfs_devices(host, devices, mount, depth + 1)
    else:
        yield replace(layer, doubt=_doubt(mount))
        if mount.type not in _IN_MEMORY + _REMOTE:
            yield from devices.numbered(mount.device, depth + 1)


def _doubt(mount: Mount) -> str:
    if mount.type in _IN_MEMORY:
        return "it is in memory, and nothing on it survives a power cut"
    if mount.type in _REMOTE:
        return "another machine does its writing"
    if mount.type not in _IN_PLACE:
        return f"how {mount.type} writes is not known"
    if mount.options.get("dax", "never") != "never":
        return "with DAX, writes bypass the block layer"
    return "its data may lie on its realtime device" if "rtdev" in mount.options else ""


def _overlay(host: Host, mount: Mount, path: Path, depth: int) -> Iterator[Layer]:
    """Follow an overlay to its upper directory, which receives all writes."""
    yield Layer(mount.point, "overlay", depth, "overlay")
    upper = Path(mount.options.get("upperdir", ""))
    # In a container, upperdir is a path on the host, and the same path here may be something else.
    if not (
        upper.is_absolute()
        and os.path.isdir(upper)
        and host.mount_of(upper) != mount
        and host.capacity(upper) == host.capacity(path)
    ):
        doubt = "the overlay's upper directory cannot be seen from here; probe it on the host"
        yield unknown_layer(mount.options.get("upperdir", "no upper directory"), depth + 1, doubt)
        return
    inside = upper / mount.root.lstrip("/") / path.relative_to(mount.point)
    yield from stack_under(host, next(filter(os.path.exists, (inside, *inside.parents))), depth + 1)


def _zfs(host: Host, mount: Mount, path: Path, layer: Layer) -> Layer:
    """Describe a ZFS dataset. It is never safe, because fsync goes through the intent log.

    That log may spread one write over two of its blocks (zil_lwb_assign in OpenZFS's zil.c), and replays the
    first even if the second was lost. Two properties avoid that path, but neither promises whole writes.
    """
    assert layer.logical_block_size
    smallest, description = layer.logical_block_size, f"ZFS dataset {mount.source}"
    for file in _files_of(path):  # The dataset's record size is for new files. Those that exist keep theirs.
        with suppress(FileNotFoundError):
            if (record := host.record_bytes(file)) and record < smallest:
                smallest = record
                description = f"ZFS dataset {mount.source}, with files of an older record size"
    layer = replace(layer, description=description, logical_block_size=smallest, copy_on_write=True)
    match (host.run_tool("zfs", "get", "-H", "-o", "value", "sync,logbias", mount.source) or "").split():
        case ["standard" | "always", "latency"]:
            return replace(layer, hazard="ZFS's intent log can split a write, and replay only a part of it")
        case [sync, logbias]:
            doubt = f"ZFS does not promise whole writes, even with sync={sync} and logbias={logbias}"
            return replace(layer, doubt=doubt)
    return replace(layer, doubt="ZFS's intent log may split a write, and zfs does not show its properties")


def _btrfs(host: Host, mount: Mount, path: Path, layer: Layer) -> Layer:
    """Describe a btrfs subvolume. Only a sector is atomic, as a larger write may span two transactions."""
    layer = replace(layer, description=f"btrfs subvolume {mount.options.get('subvol', mount.root)}")
    is_in_place = "nodatacow" in mount.options
    for each in (path, *_files_of(path)):
        try:
            is_in_place = is_in_place or host.is_nocow(each)
        except FileNotFoundError:
            continue
        except OSError:
            return replace(layer, doubt="its nodatacow attribute cannot be read")
    doubt = _btrfs_doubt(host, mount)
    if is_in_place:
        doubt = doubt or "btrfs warns of partial writes with nodatacow"
        return replace(layer, description=f"{layer.description}, nodatacow", doubt=doubt)
    return replace(layer, copy_on_write=True, doubt=doubt)


def _btrfs_doubt(host: Host, mount: Mount) -> str:
    if "nobarrier" in mount.options:
        return "with nobarrier, a transaction can reach the disk before its data"
    filesystem = _btrfs_in_sysfs(host, mount)
    profiles = {each.name for each in filesystem.glob("allocation/*/*/")} if filesystem else set()
    if not profiles:
        return "sysfs does not show whether it uses RAID with parity"
    has_parity = profiles & {"raid5", "raid6"}
    return "its RAID writes data and parity separately, with no journal" if has_parity else ""


def _files_of(path: Path) -> Iterator[Path]:
    """Yield the files of a directory, or the path itself if it is a regular file."""
    if stat.S_ISREG(mode := path.stat().st_mode):
        yield path
    elif stat.S_ISDIR(mode):
        with os.scandir(path) as entries:
            yield from (Path(entry) for entry in entries if entry.is_file(follow_symlinks=False))


def _btrfs_in_sysfs(host: Host, mount: Mount) -> Path | None:
    """Find the filesystem in sysfs by its source device, since a btrfs mount's device number is virtual."""
    source = Path(mount.source)
    number = host.device_number(source)
    for member in sorted((host.sys / "fs/btrfs").glob("*/devices/*")):
        if read_attribute(member / "dev") == number or source.name in (
            member.name,
            read_attribute(member / "dm/name"),
        ):
            return member.parent.parent
    return None


def _btrfs_devices(host: Host, devices: Devices, mount: Mount, depth: int) -> Iterator[Layer]:
    if filesystem := _btrfs_in_sysfs(host, mount):
        for member in sorted((filesystem / "devices").iterdir()):
            yield from devices.at(member, depth)
    else:
        yield unknown_layer(mount.source, depth, "the filesystem's devices cannot be seen from here")


def _pool_devices(host: Host, devices: Devices, pool: str, depth: int) -> Iterator[Layer]:
    listed = (host.run_tool("zpool", "list", "-vHPL", pool) or "").split()
    names = [word.removeprefix("/dev/") for word in listed if word.startswith("/")]
    for name in names:
        yield from devices.at(host.sys / "class/block" / name.lstrip("/"), depth)
    if not names:
        yield unknown_layer(f"pool {pool}", depth, "zpool does not list the pool's devices")
