"""Keeps the size in bytes of every setting that is counted in blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pagelab.base.units import exact_size, parse_size, setting_number
from pagelab.errors import Refused
from pagelab.pgdata.block_settings import nearest_allowed_bytes
from pagelab.pgdata.control import Control

# These count blocks too, but have no unit and so take only a number.
WITHOUT_UNIT = ("bgwriter_lru_maxpages", "max_notify_queue_pages")

_IN_WAL_BLOCKS = ("wal_buffers", "wal_writer_flush_after")
_DEFAULTS_IN_BYTES = (
    "io_combine_limit",
    "io_max_combine_limit",
    "min_parallel_index_scan_size",
    "min_parallel_table_scan_size",
    "wal_writer_flush_after",
)
_BUFFERS_FOR_A_WAL_BUFFER, _LEAST_AUTOMATIC_WAL_BUFFERS = 32, 8


class BlockSetting(NamedTuple):
    """A setting's unit, default and range on the new server. All but the unit are in blocks."""

    block_bytes: int
    default: int
    least: int
    most: int


@dataclass(frozen=True)
class BlockUnits:
    old: Control
    known: Mapping[str, BlockSetting]

    def translated(self, name: str, value: str) -> str:
        """Return a value that means the same number of bytes on the new server, unchanged if possible."""
        setting = self.known.get(name)
        if (
            setting is None
            or setting.block_bytes == self._old_unit(name)
            or not (wanted := self.old_bytes(name, value))
        ):
            return value
        allowed = nearest_allowed_bytes(name, wanted, setting.block_bytes, setting.least, setting.most)
        if name in WITHOUT_UNIT:
            return str(allowed // setting.block_bytes)
        return value if allowed == wanted and setting_number(value) is None else exact_size(allowed)

    def old_bytes(self, name: str, value: str) -> int:
        """Return the bytes that a value meant on the old server, or 0 if it is off, automatic or invalid."""
        if (blocks := setting_number(value)) is not None:
            return max(blocks, 0) * self._old_unit(name)
        try:
            return parse_size(value)
        except Refused:
            return 0

    def keeps_size(self, name: str, value: str) -> bool:
        """Tell whether the new server allows the size that an old value stands for."""
        changed = self.translated(name, value)
        if changed != value and name in WITHOUT_UNIT:
            return int(changed) * self.known[name].block_bytes == self.old_bytes(name, value)
        return self.old_bytes(name, changed) == self.old_bytes(name, value)

    def pinned_defaults(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Return explicit values for the defaults that `settings` relies on and that count blocks."""
        defaults = {
            name: str(setting.default)
            for name, setting in self.known.items()
            if name not in _DEFAULTS_IN_BYTES
        }
        pinned = {
            name: self.translated(name, value) for name, value in defaults.items() if name not in settings
        }
        pinned = {name: value for name, value in pinned.items() if value != defaults[name]}
        if setting_number(settings.get("wal_buffers", "-1")) == -1:
            shared = self.old_bytes(
                "shared_buffers", settings.get("shared_buffers", defaults["shared_buffers"])
            )
            before = self._automatic_wal_bytes(shared, *self.old.format.sizes[:2])
            new_units = (self.known[name].block_bytes for name in ("shared_buffers", "wal_buffers"))
            if before != self._automatic_wal_bytes(shared, *new_units):
                pinned["wal_buffers"] = exact_size(before)
        return pinned

    def _old_unit(self, name: str) -> int:
        return self.old.format.wal_block_size if name in _IN_WAL_BLOCKS else self.old.format.block_size

    def _automatic_wal_bytes(self, shared_bytes: int, block_size: int, wal_block_size: int) -> int:
        blocks = max(shared_bytes // block_size // _BUFFERS_FOR_A_WAL_BUFFER, _LEAST_AUTOMATIC_WAL_BUFFERS)
        return min(blocks * wal_block_size, self.old.wal_segment_bytes)
