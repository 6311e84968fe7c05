"""Can a page write be torn on this storage? It only reads.

A wrong "safe" loses data, so only what is recognised counts as evidence: all else is a doubt.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from pagelab.advice.probe.filesystems import stack_under
from pagelab.advice.probe.host import Host
from pagelab.advice.probe.layers import Layer
from pagelab.advice.probe.verdicts import SizeVerdict, judge, notes_on, untorn_bytes
from pagelab.errors import Refused
from pagelab.geometry import BLOCK_SIZES


@dataclass(frozen=True)
class Probe:
    path: Path
    layers: tuple[Layer, ...]  # Top first. A cluster on several filesystems has several of depth 0.
    atomic_write_bytes: int  # The largest ordinary write that is known to stay whole; 0 if none is.
    sizes: tuple[SizeVerdict, ...]
    notes: tuple[str, ...]


def probe_storage(path: str | Path) -> Probe:
    return probe_on(Host(), path)


def probe_on(host: Host, path: str | Path) -> Probe:
    try:
        target = Path(os.path.realpath(path, strict=True))
        stacks = list(dict.fromkeys(tuple(stack_under(host, place)) for place in _places(target)))
    except OSError as error:
        raise Refused(
            f'cannot probe "{error.filename or path}"',
            detail=f"{error.strerror}.",
            hint="Give an existing directory, file or block device, and run as a user who may read it.",
        ) from None
    sizes = tuple(judge(stacks, block_size) for block_size in BLOCK_SIZES)
    return Probe(
        path=target,
        layers=tuple(layer for stack in stacks for layer in stack),
        atomic_write_bytes=min(map(untorn_bytes, stacks)),
        sizes=sizes,
        notes=tuple(notes_on(stacks, sizes)),
    )


def _places(target: Path) -> list[Path]:
    """full_page_writes is one setting for a whole cluster, so every place with its pages counts."""
    if not (target.is_dir() and (target / "PG_VERSION").exists() and (target / "global").is_dir()):
        return [target]
    tablespaces = sorted((target / "pg_tblspc").iterdir()) if (target / "pg_tblspc").is_dir() else []
    databases = [*target.glob("base/*/"), *(path for space in tablespaces for path in space.glob("*/*/"))]
    places = [target, target / "global", *tablespaces, *sorted(databases)]
    return [Path(os.path.realpath(place, strict=True)) for place in places]
