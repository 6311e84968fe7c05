"""Make a working copy of a cluster, or reset one by copying only the files that have changed."""

import os
import shutil
import stat
from pathlib import Path

from pagelab.base.accounts import Account
from pagelab.base.files import free_bytes
from pagelab.base.units import format_size
from pagelab.errors import Refused


def restore_copy(
    original: Path, copy: Path, account: Account, *, leave_out: frozenset[str] = frozenset()
) -> None:
    """Make `copy` equal to `original`. Symbolic links are followed, so none leads back to the original."""
    if not copy.exists():
        _require_space(original, copy.parent)
    _restore(str(original), str(copy), account, leave_out)


def _restore(original: str, copy: str, account: Account, leave_out: frozenset[str]) -> None:
    if not os.path.isdir(copy):
        os.mkdir(copy, 0o700)
        account.give(copy)
    present = {entry.name: entry for entry in os.scandir(copy)}
    for entry in os.scandir(original):
        if entry.name in leave_out:
            continue
        target, old = os.path.join(copy, entry.name), present.pop(entry.name, None)
        status = entry.stat()
        if stat.S_ISDIR(status.st_mode):
            _restore(entry.path, target, account, frozenset())
        elif stat.S_ISREG(status.st_mode) and not (old and _stamp(old.stat()) == _stamp(status)):
            if old:
                os.unlink(target)  # Some filesystems flush a file that is truncated and rewritten.
            shutil.copyfile(entry.path, target)
            os.chmod(target, 0o600)
            account.give(target)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    for extra in present.values():
        (shutil.rmtree if extra.is_dir(follow_symlinks=False) else os.unlink)(extra.path)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _require_space(original: Path, place: Path) -> None:
    files = (Path(folder, name) for folder, _, names in os.walk(original, followlinks=True) for name in names)
    needed = sum(file.stat().st_size for file in files if file.exists())
    if needed > (free := free_bytes(place)):
        raise Refused(
            "there is too little disk space for a copy of the data",
            detail=f'It takes {format_size(needed)}, and "{place}" has {format_size(free)} free.',
            hint="Free some, or point PAGELAB_CACHE at a larger disk.",
        )
