"""One layer of storage between a file and the drive, such as a filesystem, a partition or a RAID."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "filesystem", "overlay", "partition", "lvm", "crypt", "mapper", "raid", "loop", "disk", "unknown"
]

MAX_DEPTH = 32  # Seen from another namespace, a loop device's backing file can seem to lie on that device.


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    depth: int  # It lies under the nearest earlier layer of a smaller depth.
    description: str
    logical_block_size: int | None = None  # For a filesystem, its block or record size.
    physical_block_size: int | None = None
    offset_bytes: int = 0  # Where it starts in the layer below.
    copy_on_write: bool = False
    stable_writes: bool | None = None  # Whether the kernel keeps a page unchanged while it is written out.
    kernel_atomic_write_bytes: int = 0  # The largest write that RWF_ATOMIC would allow.
    sector_formats: tuple[int, ...] = ()  # The sector sizes that the drive can be formatted with.
    doubt: str = ""  # Why the layer cannot be judged.
    hazard: str = ""  # How it is known to tear a page of any size.


def unknown_layer(name: str, depth: int, doubt: str) -> Layer:
    return Layer(name, "unknown", depth, "not visible", doubt=doubt)
