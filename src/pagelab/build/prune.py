"""Delete from the cache whatever can be made again and is not in use by a running pagelab."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import tree_bytes
from pagelab.base.home import cache_directory
from pagelab.base.in_use import PRUNABLE, claimed
from pagelab.base.scratch import scratch_directory, work_place

# `initdb --block-size auto` leaves its measurements among the logs, and they cannot be made again.
_MEASUREMENTS = "auto-*"


class Pruned(NamedTuple):
    freed_bytes: int
    in_use: list[Path]


def prune_cache() -> Pruned:
    in_use = []
    with scratch_directory(work_place()) as trash:
        for part in (Path(cache_directory(), name) for name in PRUNABLE):
            if not part.exists():
                continue
            measurements = set(part.glob(_MEASUREMENTS))
            if not measurements and _discard(part, trash):
                continue
            if part.name in ("ccache", "conda") or part.is_symlink():  # Other programs manage their entries.
                in_use.append(part)
                continue
            entries = sorted(set(part.iterdir()) - measurements)
            in_use += [entry for entry in entries if not _discard(entry, trash)]
        return Pruned(tree_bytes(trash), [path for path in in_use if not path.name.endswith("lock")])


def _discard(path: Path, trash: Path) -> bool:
    """Move a path to the trash unless it is in use. An interrupted rename leaves no partial tree."""
    with claimed(path) as is_unused:
        if is_unused and path.exists():
            shutil.move(path, tempfile.mkdtemp(dir=trash))
        return is_unused
