"""Reads what outlives a shutdown and holds VACUUM back: prepared transactions and replication slots."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from pagelab.storage.files.read_only import list_directory, read_file
from pagelab.storage.format.faults import damaged_file
from pagelab.storage.format.page import ALIGNMENT

# magic, total length, xid, database, subtransaction count, length of the name
_PREPARED_HEADER = struct.Struct("<IIII12xI22xH16x")
_PREPARED_MAGIC = 0x57F94534
# magic, persistency, xmin, catalog xmin, why or where it was invalidated
_SLOT = struct.Struct("<I80xIII8xI")
_SLOT_MAGIC = 0x1051CA1
_PERSISTENT_SLOT = 0


class PreparedTransaction(NamedTuple):
    database_oid: int
    xid: int
    subtransaction_xids: tuple[int, ...]


class Slot(NamedTuple):
    """The horizons of a replication slot. An xmin of 0 holds nothing back."""

    xmin: int
    catalog_xmin: int


def read_prepared_transactions(data_directory: Path) -> list[PreparedTransaction]:
    directory = data_directory / "pg_twophase"
    paths = [directory / name for name in list_directory(directory) if re.fullmatch("[0-9A-F]{8,16}", name)]
    # On a running server a file may be gone by now.
    return [_parse_prepared(path, content) for path in paths if (content := read_file(path)) is not None]


def _parse_prepared(path: Path, content: bytes) -> PreparedTransaction:
    if len(content) >= _PREPARED_HEADER.size:
        magic, length, xid, database, count, name_bytes = _PREPARED_HEADER.unpack_from(content)
        start = _PREPARED_HEADER.size + name_bytes + -name_bytes % ALIGNMENT
        is_whole = magic == _PREPARED_MAGIC and start + 4 * count <= length == len(content)
        if is_whole and path.name.endswith(f"{xid:08X}"):
            return PreparedTransaction(database, xid, struct.unpack_from(f"<{count}I", content, start))
    raise damaged_file(path, "It does not hold the state of the prepared transaction that it is named for.")


def read_slots(data_directory: Path) -> list[Slot]:
    slots = []
    for name in list_directory(data_directory / "pg_replslot"):
        path = data_directory / "pg_replslot" / name / "state"
        if name.endswith(".tmp") or (content := read_file(path, _SLOT.size)) is None:
            continue
        magic, persistency, xmin, catalog_xmin, invalidated = _SLOT.unpack(content.ljust(_SLOT.size, b"\0"))
        if magic != _SLOT_MAGIC or len(content) < _SLOT.size:
            raise damaged_file(path, "It does not hold the state of a replication slot.")
        if persistency == _PERSISTENT_SLOT and not invalidated:
            slots.append(Slot(xmin, catalog_xmin))
    return slots
