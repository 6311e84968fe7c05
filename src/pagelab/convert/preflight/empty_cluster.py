"""Makes the empty cluster on which the new server is questioned. initdb runs once for each installation."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import digest_of, remove_tree, sync_filesystem
from pagelab.base.home import cache_directory
from pagelab.base.in_use import hold
from pagelab.base.processes import last_lines, run_process
from pagelab.base.scratch import scratch_directory
from pagelab.errors import PagelabError
from pagelab.server import create_private_cluster

_TEMPLATE_OIDS = ("1", "4")  # Nothing connects to template1 or template0, so their files need no copying.


def make_empty_cluster(bindir: Path, directory: Path, options: Sequence[str]) -> None:
    """Every copy has the same system identifier, so its pg_control needs a new one before it is used."""
    program = (bindir / "postgres").stat()
    identity = [str(bindir), program.st_ino, program.st_size, program.st_mtime_ns, server_account().uid]
    kept = Path(cache_directory(), "empty", digest_of([*identity, *options]))
    hold(kept)
    if os.access(kept, os.R_OK):
        _copy(kept, directory)
        return
    create_private_cluster(bindir, directory, options)
    for oid in _TEMPLATE_OIDS:
        remove_tree(directory / "base" / oid)
    # If the cache is read-only or full, or another process was quicker, the next run only takes longer.
    with suppress(OSError, PagelabError), scratch_directory(kept.parent) as scratch:
        _copy(directory, scratch / "copy")
        sync_filesystem(scratch)
        (scratch / "copy").rename(kept)


def _copy(source: Path, target: Path) -> None:
    """Have another process copy, since this one is busy loading its libraries."""
    done = run_process(["cp", "-a", "--", source, target], capture_output=True, text=True)
    if done.returncode != 0:
        raise PagelabError(f'cannot copy an empty cluster to "{target}"', detail=last_lines(done.stderr, 1))
