"""One step on the way from a file to the medium."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "filesystem", "overlay", "partition", "lvm", "crypt", "mapper", "raid", "loop", "disk", "unknown"
]

MAX_DEPTH = 32  # A backing file that is seen from another namespace can seem to lie on its own device.


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    depth: int  # It lies under the nearest earlier layer of a smaller depth.
    description: str
    logical_block_size: int | None = None  # For a filesystem, its block or record.
    physical_block_size: int | None = None
    offset_bytes: int = 0  # Where it starts in the layer below.
    copy_on_write: bool = False
    stable_writes: bool | None = None  # Whether the kernel keeps a page unchanged while it is written out.
    kernel_atomic_write_bytes: int = 0  # What RWF_ATOMIC could have.
    sector_formats: tuple[int, ...] = ()  # Those that the drive offers.
    doubt: str = ""  # Why the layer cannot be judged.
    hazard: str = ""  # How it is known to tear a page of any size.


def unknown_layer(name: str, depth: int, doubt: str) -> Layer:
    return Layer(name, "unknown", depth, "out of sight", doubt=doubt)
