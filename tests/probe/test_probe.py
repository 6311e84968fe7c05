import json
import os
from contextlib import ExitStack, contextmanager

import pytest
from machines import LVM_UUID, PCI, Machine

from pagelab.base.accounts import server_account
from pagelab.report.probe import probe_tables
from pagelab.report.tables.table import to_text
from support import IS_ROOT, output_of

# One letter for each size from 1k to 32k: + safe, - unsafe, ? unknown.
UP_TO_4K, NEVER, UNKNOWN_TO_4K = "+++---", "------", "???---"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a program that prints a fixed text on PATH, and no other."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(name, text, status=0):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '%s\\n' '{text}'\nexit {status}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


def verdicts(probe):
    assert all(
        size.needs_full_page_writes == (size.verdict != "safe") and size.reason for size in probe.sizes
    )
    assert all(
        (size.verdict == "safe") == (size.block_size <= probe.atomic_write_bytes) for size in probe.sizes
    )
    return "".join({"safe": "+", "unsafe": "-", "unknown": "?"}[size.verdict] for size in probe.sizes)


def multipath_nvme(machine, transport):
    subsystem = "virtual/nvme-subsystem/nvme-subsys0"
    machine.write(f"sys/devices/{subsystem}/nvme0/transport", transport)
    disk = machine.disk(f"{subsystem}/nvme0n1")
    machine.link(disk / "device", disk.parent)
    return disk


def mirror(machine, second=4096, **files):
    return machine.over(
        "md0", machine.nvme(0), machine.nvme(1, logical=second), **{"md__level": "raid1"} | files
    )


def lvm_raid(machine, count):
    images = [
        machine.over(f"dm-{n + 1}", machine.nvme(n), dm__uuid=LVM_UUID, dm__name=f"vg-pg_rimage_{n}")
        for n in range(count)
    ]
    return machine.over("dm-0", *images, dm__uuid=LVM_UUID)


DEVICES = {
    "4Kn NVMe": (lambda m: m.nvme(), UP_TO_4K),
    "512e NVMe": (lambda m: m.nvme(logical=512), NEVER),
    "huge physical sector": (lambda m: m.nvme(logical=512, physical=262144), NEVER),
    "kernel atomic writes": (lambda m: m.nvme(logical=512, queue__atomic_write_unit_max_bytes=65536), NEVER),
    "NVMe with multipath": (lambda m: multipath_nvme(m, "pcie"), UP_TO_4K),
    "SATA": (lambda m: m.scsi("ata1/host0"), UP_TO_4K),
    "SAS": (lambda m: m.scsi("host0/port-0:0/end_device-0:0", "mpt3sas"), UP_TO_4K),
    "partition": (lambda m: m.partition(m.nvme()), UP_TO_4K),
    "partition at sector 63": (lambda m: m.partition(m.nvme(), 63), NEVER),
    "partition aligned to 2k": (lambda m: m.partition(m.nvme(), 2052), "++----"),
    "LVM": (lambda m: m.over("dm-0", m.partition(m.nvme()), dm__uuid=LVM_UUID), UP_TO_4K),
    "LVM on mixed disks": (
        lambda m: m.over("dm-0", m.nvme(0), m.nvme(1, logical=512), dm__uuid=LVM_UUID),
        NEVER,
    ),
    "LVM thin pool": (lambda m: m.over("dm-0", m.nvme(), dm__uuid=LVM_UUID + "-tpool"), UNKNOWN_TO_4K),
    "LVM mirror": (lambda m: lvm_raid(m, 2), UP_TO_4K),
    "LVM RAID of three": (lambda m: lvm_raid(m, 3), UNKNOWN_TO_4K),
    "dm-crypt": (lambda m: m.over("dm-0", m.nvme(), dm__uuid="CRYPT-LUKS2-ab-pg"), UP_TO_4K),
    "4k dm-crypt on 512": (
        lambda m: m.over("dm-0", m.nvme(logical=512), dm__uuid="CRYPT-LUKS2-ab-pg"),
        NEVER,
    ),
    "dm-integrity": (lambda m: m.over("dm-0", m.nvme(), dm__uuid="CRYPT-INTEGRITY-pg"), UNKNOWN_TO_4K),
    "bare dm target": (lambda m: m.over("dm-0", m.nvme(), dm__uuid=""), UNKNOWN_TO_4K),
    "RAID 1": (mirror, UP_TO_4K),
    "RAID 1 with one 512": (lambda m: mirror(m, 512), NEVER),
    "RAID member askew": (lambda m: mirror(m, **{"md__dev-nvme0n1__offset": 2049}), NEVER),
    "RAID 5": (lambda m: mirror(m, md__level="raid5", md__chunk_size=524288), UNKNOWN_TO_4K),
    "RAID 5, journal": (lambda m: mirror(m, md__level="raid5", md__consistency_policy="journal"), UP_TO_4K),
    "bcache": (lambda m: m.over("bcache0", m.nvme()), UNKNOWN_TO_4K),
    "loop": (lambda m: m.loop(m.mount("below", m.nvme()) / "image"), UP_TO_4K),
    "4k loop on 512": (lambda m: m.loop(m.mount("below", m.nvme(logical=512)) / "image"), NEVER),
    "loop on 1k blocks": (lambda m: m.loop(m.mount("below", m.nvme(), block=1024) / "image"), "+-----"),
    "loop with an offset": (lambda m: m.loop(m.mount("below", m.nvme()) / "image", 512), NEVER),
    "loop on ZFS": (lambda m: m.loop(m.mount("below", kind="zfs", block=131072) / "image"), UNKNOWN_TO_4K),
    "loop, file deleted": (
        lambda m: m.disk("virtual/block/loop0", loop__backing_file="/x (deleted)"),
        UNKNOWN_TO_4K,
    ),
    "virtio": (lambda m: m.disk(f"{PCI}/virtio1/block/vda"), UNKNOWN_TO_4K),
    "virtio of 512": (lambda m: m.disk(f"{PCI}/virtio1/block/vda", logical=512), UNKNOWN_TO_4K),
    "cloud NVMe": (lambda m: m.nvme(model="Amazon Elastic Block Store"), UNKNOWN_TO_4K),
    "NVMe over TCP": (lambda m: multipath_nvme(m, "tcp"), UNKNOWN_TO_4K),
    "iSCSI": (lambda m: m.scsi("host0/session1", "iscsi_tcp"), UNKNOWN_TO_4K),
    "Fibre Channel": (lambda m: m.scsi("host0/rport-0:0-1", "lpfc"), UNKNOWN_TO_4K),
    "USB": (lambda m: m.scsi("usb2/2-1/host0", "uas"), UNKNOWN_TO_4K),
    "RAID controller": (lambda m: m.scsi("host0/port-0:0/end_device-0:0", "smartpqi"), UNKNOWN_TO_4K),
    "ZFS volume": (lambda m: m.disk("virtual/block/zd0"), UNKNOWN_TO_4K),
    "never heard of": (lambda m: m.disk("platform/novel/block/nv0"), UNKNOWN_TO_4K),
    "unstable pages": (lambda m: m.nvme(queue__stable_writes=0), NEVER),
    "unstable under a partition": (lambda m: m.partition(m.nvme(queue__stable_writes=0)), NEVER),
    "unstable under a loop": (
        lambda m: m.loop(m.mount("below", m.nvme(queue__stable_writes=0)) / "image"),
        NEVER,
    ),
    "stable LVM on an unstable drive": (
        lambda m: m.over("dm-0", m.nvme(queue__stable_writes=0), dm__uuid=LVM_UUID),
        UP_TO_4K,
    ),
    "no stable_writes": (lambda m: m.nvme(queue__stable_writes=""), UNKNOWN_TO_4K),
    "RAID member unseen": (lambda m: mirror(m, **{"md__dev-nvme0n1__offset": ""}), UNKNOWN_TO_4K),
    "loop offset unseen": (lambda m: m.loop(m.mount("below", m.nvme()) / "image", ""), UNKNOWN_TO_4K),
    "LVM cache": (
        lambda m: m.over(
            "dm-0", m.over("dm-1", m.nvme(), dm__uuid=LVM_UUID, dm__name="vg-pg_corig"), dm__uuid=LVM_UUID
        ),
        UNKNOWN_TO_4K,
    ),
    "no sector size": (lambda m: m.nvme(logical=""), UNKNOWN_TO_4K),
}


@pytest.mark.parametrize("name", DEVICES)
def test_ext4_on_each_kind_of_stack(machine, tool, name):
    make, expected = DEVICES[name]
    assert verdicts(machine.probe(machine.mount("my data", make(machine)))) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": "xfs", "block": 16384}, UP_TO_4K),
        ({"block": 1024}, "+-----"),
        ({"options": "rw,dax=always"}, UNKNOWN_TO_4K),
        ({"kind": "xfs", "options": "rw,rtdev=/dev/sdb"}, UNKNOWN_TO_4K),
        ({"kind": "f2fs"}, UNKNOWN_TO_4K),
        ({"kind": "nfs4", "block": 1048576}, "??????"),
        ({"kind": "tmpfs"}, "??????"),
    ],
)
def test_filesystems_on_a_4k_drive(machine, options, expected):
    assert verdicts(machine.probe(machine.mount("data", machine.nvme(), **options))) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("proc/cpuinfo", "flags : fpu hypervisor"),
        ("sys/class/dmi/id/sys_vendor", "QEMU"),
        ("sys/hypervisor/type", "xen"),
        ("proc/cpuinfo", ""),
    ],
)
def test_no_drive_is_believed_in_a_virtual_machine(machine, name, text):
    machine.write(name, text)
    assert verdicts(machine.probe(machine.mount("data", machine.nvme()))) == UNKNOWN_TO_4K


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ("standard\nlatency", NEVER),
        ("always\nlatency", NEVER),
        ("standard\nthroughput", "?????-"),
        ("disabled\nlatency", "?????-"),
        ("", "?????-"),
    ],
)
def test_zfs_is_never_safe(machine, tool, properties, expected):
    disk = machine.partition(machine.nvme())
    tool("zpool", f"tank\t1T\n\tmirror-0\t1T\n\t/dev/{disk.name}\t1T")
    tool("zfs", properties)
    data = machine.mount("data", kind="zfs", block=16384, source="tank/pg")
    probe = machine.probe(data)
    assert verdicts(probe) == expected
    assert [layer.name for layer in probe.layers[1:]] == ["nvme0n1p1", "nvme0n1"]
    assert ("intent log can split" in probe.sizes[3].reason) == (expected == NEVER)

    (data / "old").touch()
    machine.records[data / "old"] = 4096
    assert verdicts(machine.probe(data)) == expected[:3] + "---"
    on_a_loop = machine.mount("inner", machine.loop(data / "image"))
    assert verdicts(machine.probe(on_a_loop)) == expected[:3] + "---"


def make_cluster(data):
    for name in ("global", "base/5", "pg_tblspc"):
        (data / name).mkdir(parents=True)
    for name in ("PG_VERSION", "base/5/1259"):
        (data / name).touch()
    return data


@pytest.mark.parametrize(
    ("options", "marked", "expected"),
    [
        ("rw", None, UP_TO_4K),
        ("rw,nodatacow", None, NEVER),
        ("rw", "base/5", NEVER),
        ("rw", "base/5/1259", NEVER),
        ("rw,nobarrier", None, UNKNOWN_TO_4K),
    ],
)
def test_btrfs_copies_on_write_unless_told_not_to(machine, options, marked, expected):
    disks = machine.nvme(0, logical=512), machine.nvme(1)
    data = make_cluster(machine.btrfs(*disks, options=f"{options},subvol=/@pg"))
    machine.nocow = {data / marked} if marked else set()
    probe = machine.probe(data)
    assert verdicts(probe) == expected
    assert "subvolume /@pg" in probe.layers[0].description
    assert {"nvme0n1", "nvme1n1"} < {layer.name for layer in probe.layers}


def test_an_overlay_is_followed_only_to_its_own_upper_directory(tmp_path):
    for number, (upper, block, expected) in enumerate(
        [("disk/upper", 4096, UP_TO_4K), ("disk/upper", 1024, "??????"), ("on/the/host", 4096, "??????")]
    ):
        machine = Machine(tmp_path.resolve() / str(number))
        (machine.mount("disk", machine.nvme()) / "upper").mkdir()
        merged = machine.mount(
            "merged", kind="overlay", block=block, options=f"upperdir={machine.root / upper}"
        )
        assert verdicts(machine.probe(merged)) == expected


def test_the_worst_tablespace_decides_for_a_cluster(machine):
    data = make_cluster(machine.mount("data", machine.nvme(0)))
    (data / "pg_tblspc/16400").symlink_to(machine.mount("old disk", machine.nvme(1, logical=512)))
    probe = machine.probe(data)
    assert verdicts(probe) == NEVER
    assert [layer.depth for layer in probe.layers] == [0, 1, 0, 1]


def test_btrfs_is_not_safe_on_parity_or_on_a_disk_out_of_sight(tmp_path):
    parity, virtual = Machine(tmp_path.resolve() / "a"), Machine(tmp_path.resolve() / "b")
    assert verdicts(parity.probe(parity.btrfs(parity.nvme(), profile="raid5"))) == UNKNOWN_TO_4K
    assert verdicts(virtual.probe(virtual.btrfs(virtual.disk(f"{PCI}/virtio1/block/vda")))) == UNKNOWN_TO_4K


def test_a_device_without_its_filesystem_is_not_safe(machine):
    machine.nvme()
    machine.write("dev/nvme0n1", "")
    assert verdicts(machine.probe(machine.root / "dev/nvme0n1")) == UNKNOWN_TO_4K


@pytest.mark.parametrize("moved", ["base/5/1259", "base/5", "base", "pg_tblspc/16400/PG_18_202506291/5"])
def test_any_part_of_a_cluster_may_be_linked_to_another_disk(machine, moved):
    data = make_cluster(machine.mount("data", machine.nvme(0)))
    (data / "pg_tblspc/16400/PG_18_202506291/5").mkdir(parents=True)
    assert verdicts(machine.probe(data)) == UP_TO_4K
    elsewhere = machine.mount("old disk", machine.nvme(1, logical=512)) / "moved"
    (data / moved).rename(elsewhere)
    (data / moved).symlink_to(elsewhere)
    assert verdicts(machine.probe(data)) == NEVER


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("data_directory = '{root}/good'", UP_TO_4K),
        ("data_directory = '{root}/old'", NEVER),
        ("data_directory = '{root}/good'\ninclude 'more.conf'", NEVER),
        ("data_directory = '{root}/unmounted'", "??????"),
        ("data_directory = 'good'", "??????"),
        ("# data_directory = 'ConfigDir'", "??????"),
    ],
)
def test_a_configuration_directory_stands_for_its_data_directory(machine, setting, expected):
    configuration = machine.mount("etc", machine.nvme(0))
    make_cluster(machine.mount("good", machine.nvme(1)))
    make_cluster(machine.mount("old", machine.nvme(2, logical=512)))
    machine.write("etc/postgresql.conf", setting.format(root=machine.root))
    machine.write("etc/more.conf", f"data_directory = '{machine.root}/old'")
    assert verdicts(machine.probe(configuration)) == expected


@contextmanager
def without_root():
    """Root reads everything, whatever the permissions say."""
    own = os.geteuid()
    os.seteuid(server_account().uid)
    try:
        yield
    finally:
        os.seteuid(own)


@pytest.mark.parametrize("mode", [0o000, 0o111, 0o444])
@pytest.mark.parametrize("closed", [".", "base", "pg_tblspc", "../space"])
def test_what_the_user_cannot_read_is_unknown(scratch, closed, mode):
    machine = Machine(scratch.resolve())
    data = make_cluster(machine.mount("data", machine.nvme(0)))
    (data / "pg_tblspc/16400").symlink_to(machine.mount("space", machine.nvme(1)))
    (data / "pg_tblspc/16400/PG_18_202506291/5").mkdir(parents=True)
    output_of("chmod", "-R", "a+rX", scratch)
    with without_root():
        assert verdicts(machine.probe(data)) == UP_TO_4K
    directory = (data / closed).resolve()
    directory.chmod(mode)
    with without_root():
        probe = machine.probe(data)
    directory.chmod(0o755)
    assert verdicts(probe)[:3] == "???"
    assert "Permission denied" in probe.sizes[0].reason


def test_a_tablespace_that_is_not_mounted_is_unknown(machine):
    data = make_cluster(machine.mount("data", machine.nvme(0)))
    (data / "pg_tblspc/16400").symlink_to(machine.root / "gone")
    assert verdicts(machine.probe(data)) == UNKNOWN_TO_4K


def test_a_loop_that_seems_to_lie_on_itself_ends(machine):
    (machine.root / "data").mkdir()
    assert (
        verdicts(machine.probe(machine.mount("data", machine.loop(machine.root / "data/image"))))
        == UNKNOWN_TO_4K
    )


@pytest.mark.parametrize(
    ("name", "text", "formats"),
    [
        ("nvme", '{"lbafs": [{"ms": 0, "ds": 9}, {"ms": 8, "ds": 9}, {"ms": 0, "ds": 12}]}', (512, 4096)),
        (
            "smartctl",
            "Supported LBA Sizes (NSID 0x1)\nId\n 0 +     512   0   2\n 1 -    4096   0   1",
            (512, 4096),
        ),
        ("nvme", "Permission denied", ()),
    ],
)
def test_formats_on_offer_are_shown_and_change_no_verdict(machine, tool, name, text, formats):
    tool(name, text, status=4)
    probe = machine.probe(machine.mount("data", machine.nvme(logical=512)))
    assert probe.layers[-1].sector_formats == formats
    assert verdicts(probe) == NEVER
    assert any("erases the drive" in note for note in probe.notes) == bool(formats)


@pytest.mark.parametrize("stable", [0, 1])
def test_the_stack_is_drawn_with_its_caveats(machine, stable):
    disks = [machine.partition(machine.nvme(n, queue__atomic_write_unit_max_bytes=65536)) for n in (0, 1)]
    data = machine.mount("data", machine.over("md0", *disks, md__level="raid1", queue__stable_writes=stable))
    (data / "file").touch()
    machine.statx_bytes = 16384
    probe = machine.probe(data)
    stack, sizes = map(to_text, probe_tables(probe))
    drawn = ["`-md0", "  |-nvme0n1p1", "  | `-nvme0n1", "  `-nvme1n1p1", "    `-nvme1n1"]
    assert all(
        line.startswith(f"{start} ") for line, start in zip(stack.splitlines()[-5:], drawn, strict=True)
    )
    assert verdicts(probe) == (UP_TO_4K if stable else NEVER)
    assert all((cost in sizes) == stable for cost in ("Replay", "pg_rewind", "standby"))
    assert probe.layers[0].kernel_atomic_write_bytes == 16384
    assert "RWF_ATOMIC" in sizes
    assert ("md0 has stable_writes = 0" in probe.sizes[2].reason) == (not stable)


def test_the_command_probes_this_machine(pagelab, scratch):
    found = json.loads(pagelab("probe", scratch, "--json").stdout)
    assert found["layers"][0]["name"] == output_of("findmnt", "-no", "TARGET", "-T", scratch).splitlines()[-1]
    assert [size["block_size"] for size in found["sizes"]] == [1024, 2048, 4096, 8192, 16384, 32768]
    assert "power cut" in pagelab("probe", "/dev/shm").stdout
    assert "No such file" in pagelab("probe", scratch / "typo", status=2).stderr


@pytest.mark.skipif(not IS_ROOT, reason="only root can make a loop device")
def test_a_real_loop_device_with_4096_byte_sectors(pagelab, scratch):
    def probed(path):
        return json.loads(pagelab("probe", path, "--json").stdout)

    image, inside, merged = scratch / "image", scratch / "mounted here", scratch / "merged"
    image.touch()
    os.truncate(image, 16 << 20)
    with ExitStack() as undo:

        def mount(point, *arguments):
            point.mkdir()
            output_of("mount", *arguments, point)
            undo.callback(output_of, "umount", point)

        device = output_of("losetup", "--find", "--show", "--sector-size=4096", image)
        undo.callback(output_of, "losetup", "--detach", device)
        output_of("mkfs.ext4", "-q", "-b", "4096", device)
        mount(inside, device)
        for name in ("lower", "upper", "work"):
            (inside / name).mkdir()
        directories = ",".join(f"{name}dir={inside / name}" for name in ("lower", "upper", "work"))
        mount(merged, "-t", "overlay", "-o", directories, "overlay")
        below, bare, mounted, overlaid = map(probed, (image, device, inside, merged))

    filesystem, loop, *rest = mounted["layers"]
    assert (filesystem["name"], filesystem["logical_block_size"]) == (str(inside), 4096)
    assert (loop["name"], loop["logical_block_size"]) == (os.path.basename(device), 4096)
    assert [layer["name"] for layer in rest] == [layer["name"] for layer in below["layers"]]
    assert [layer["name"] for layer in bare["layers"]] == [layer["name"] for layer in (loop, *rest)]
    assert [layer["name"] for layer in overlaid["layers"][1:]] == [
        layer["name"] for layer in mounted["layers"]
    ]
    # The loop's own sectors prove nothing: it is safe only if the disk under the image is.
    assert mounted["atomic_write_bytes"] == (
        min(below["atomic_write_bytes"], 4096) if loop["stable_writes"] else 0
    )
    assert bare["atomic_write_bytes"] == 0
