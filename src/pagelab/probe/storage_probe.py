"""`pagelab probe`: find out whether a page write can be torn on some storage, without writing to it.

A wrong "safe" loses data, so it is given only where every layer is seen and known to keep a page whole.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from pagelab.errors import Refused
from pagelab.geometry import BLOCK_SIZES
from pagelab.probe.cluster_paths import Place, places_of, unreadable
from pagelab.probe.filesystems import stack_under
from pagelab.probe.host import Host
from pagelab.probe.layers import Layer, unknown_layer
from pagelab.probe.verdicts import SizeVerdict, judge, notes_on, untorn_bytes


@dataclass(frozen=True)
class StorageProbe:
    path: Path
    layers: tuple[Layer, ...]  # Top first. A cluster on several filesystems has several of depth 0.
    atomic_write_bytes: int  # The largest ordinary write that is known to stay whole; 0 if none is.
    sizes: tuple[SizeVerdict, ...]
    notes: tuple[str, ...]


def probe_storage(path: str | Path) -> StorageProbe:
    return probe_on(Host(), path)


def probe_on(host: Host, path: str | Path) -> StorageProbe:
    try:
        target = Path(os.path.realpath(path, strict=True))
    except OSError as error:
        raise Refused(
            f'cannot probe "{error.filename or path}"',
            detail=f"{error.strerror}.",
            hint="Give an existing directory, file or block device, and run as a user who may read it.",
        ) from None
    stacks = list(dict.fromkeys(_stack_of(host, place) for place in places_of(target)))
    sizes = tuple(judge(stacks, block_size) for block_size in BLOCK_SIZES)
    return StorageProbe(
        path=target,
        layers=tuple(layer for stack in stacks for layer in stack),
        atomic_write_bytes=min(map(untorn_bytes, stacks)),
        sizes=sizes,
        notes=tuple(notes_on(stacks, sizes)),
    )


def _stack_of(host: Host, place: Place) -> tuple[Layer, ...]:
    if not place.doubt:
        try:
            return tuple(stack_under(host, place.path))
        except OSError as error:
            place = unreadable(place.path, error)
    return (unknown_layer(str(place.path), 0, place.doubt),)
