"""Opens a data directory: reads pg_control and the transaction state, and checks for a clean shutdown."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pagelab.errors import Corrupt, PagelabError, Refused
from pagelab.geometry import Geometry
from pagelab.pgdata.control import Control, read_control
from pagelab.pgdata.pid_file import server_pid
from pagelab.storage.files.forks import ForkFinder
from pagelab.storage.files.slru_cache import SlruCache
from pagelab.storage.files.xmin_holders import read_prepared_transactions, read_slots
from pagelab.storage.format.faults import RESTORE_HINT
from pagelab.storage.format.page import ALIGNMENT
from pagelab.storage.visibility.transaction_status import History

NAME_BYTES = 64
_DEFAULT_TABLESPACE, _GLOBAL_TABLESPACE = 1663, 1664
_APPROXIMATE = "or pass --approximate for figures that may miss the changes since its last checkpoint."


class DataDirectory:
    def __init__(self, path: Path, *, approximate: bool) -> None:
        self.path = path
        self.control = control = read_control(path)
        _require_supported_build(path, control)
        self.is_running = server_pid(path) is not None
        self.unrest = _reason_not_at_rest(path, control)
        if self.unrest and not approximate:
            raise self.unrest
        self.is_exact = self.unrest is None
        self.geometry = Geometry.of(control.format.block_size)
        self.forks = ForkFinder(control.format, is_at_rest=self.is_exact)
        self.log_cache = SlruCache(path, self.geometry)
        self.slots = read_slots(path)
        self.prepared = read_prepared_transactions(path)
        open_xids = [
            xid for prepared in self.prepared for xid in (prepared.xid, *prepared.subtransaction_xids)
        ]
        self.history = History(
            is_complete=self.is_exact,
            next_xid=control.next_full_xid & 0xFFFFFFFF,
            oldest_multi=control.oldest_multi,
            next_multi=control.next_multi,
            next_multi_offset=control.next_multi_offset,
            prepared_xids=np.array(sorted(open_xids), np.uint32),
        )

    def directory_of(self, tablespace_oid: int, database_oid: int) -> Path:
        if tablespace_oid == _GLOBAL_TABLESPACE:
            return self.path / "global"
        if tablespace_oid == _DEFAULT_TABLESPACE:
            return self.path / "base" / str(database_oid)
        version = f"PG_{self.control.major}_{self.control.format.catalog_version}"
        return self.path / "pg_tblspc" / str(tablespace_oid) / version / str(database_oid)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap any reading, so that a server that starts meanwhile is noticed and not mistaken for damage."""
        try:
            yield
        except Corrupt as error:
            self.require_unchanged()
            error.hint = self.damage_hint
            raise
        self.require_unchanged()

    @property
    def damage_hint(self) -> str:
        if self.is_running:
            return "The server may not have written it yet. Run CHECKPOINT and try again."
        return RESTORE_HINT if self.is_exact else "Recovery may repair it: start a server on a copy."

    def require_unchanged(self) -> None:
        """Fail if a server has started. It would have rewritten pg_control before touching any page."""
        if self.is_exact and read_control(self.path) != self.control:
            raise PagelabError(
                f'a server started on "{self.path}" while it was being read',
                hint="Stop the server and run the command again.",
            )


def _require_supported_build(path: Path, control: Control) -> None:
    if (control.max_align, control.name_bytes, sys.byteorder) != (ALIGNMENT, NAME_BYTES, "little"):
        raise Refused(
            f'"{path}" was written by an unusual build of PostgreSQL',
            detail=f"It is {sys.byteorder}-endian, aligns to {control.max_align} bytes "
            f"and has names of {control.name_bytes} bytes.",
            hint=f"pagelab needs little-endian data, MAXALIGN {ALIGNMENT} and NAMEDATALEN {NAME_BYTES}.",
        )


def _reason_not_at_rest(path: Path, control: Control) -> Refused | None:
    """Return the error that says why the files may lag behind the WAL, or None if they cannot."""
    if (pid := server_pid(path)) is not None:
        hint = f"Stop it, {_APPROXIMATE}"
        return Refused(f'a server is running on "{path}"', detail=f"Its process id is {pid}.", hint=hint)
    if os.path.exists(path / "backup_label"):
        hint = f"Start a server on a copy and stop it cleanly, {_APPROXIMATE}"
        return Refused(f'"{path}" is a base backup that has not been recovered', hint=hint)
    if control.state == "shut down in recovery":
        return Refused(f'"{path}" is a stopped standby', hint=f"Promote a copy and stop it, {_APPROXIMATE}")
    if control.state != "shut down":
        return Refused(
            f'"{path}" was not shut down cleanly',
            detail=f'Its state is "{control.state}": it crashed, or runs on another host or in a container.',
            hint=f"Start a server on it to recover it, then stop that cleanly, {_APPROXIMATE}",
        )
    return None
