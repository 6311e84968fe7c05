"""Read `global/pg_control`. No field is returned before the file's CRC has been checked."""

import os
import struct
import time
from typing import NamedTuple

from pagelab.errors import Corrupt, Refused, unreadable
from pagelab.geometry import BLOCK_SIZES, WAL_BLOCK_SIZES
from pagelab.pgdata.majors import (
    MAJORS,
    READABLE_RANGE,
    major_version,
)

STATES = (
    "starting up",
    "shut down",
    "shut down in recovery",
    "shutting down",
    "in crash recovery",
    "in archive recovery",
    "in production",
)

_CONTENT_BYTES = 512  # The rest of the file is padding.
_VERSIONS_OFFSET = 8
# Every version stores this number to detect foreign floats, and the block sizes right after it. Finding it,
# and the CRC, by search lets development versions move the other fields.
_FLOAT_PROBE = struct.pack("=d", 1234567.0)
_CRC32C_POLYNOMIAL = 0x82F63B78
_TORN_READ_TRIES, _TORN_READ_PAUSE_SECONDS = 3, 0.01


class ClusterFormat(NamedTuple):
    """What a server must have been compiled with to open a cluster."""

    control_version: int
    catalog_version: int
    block_size: int
    wal_block_size: int
    segment_bytes: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.block_size, self.wal_block_size, self.segment_bytes


class Control(NamedTuple):
    """The control data of a cluster whose major version pagelab can read."""

    format: ClusterFormat
    major: int
    system_identifier: int
    state: str
    checkpoint_lsn: int
    redo_lsn: int
    timeline: int
    next_full_xid: int
    next_oid: int
    next_multi: int
    next_multi_offset: int
    oldest_xid: int
    oldest_multi: int
    oldest_commit_timestamp_xid: int  # These two are 0 unless commit timestamps are tracked.
    newest_commit_timestamp_xid: int
    max_align: int
    wal_segment_bytes: int
    name_bytes: int
    index_max_keys: int
    toast_chunk_bytes: int
    large_object_chunk_bytes: int
    float8_by_value: bool
    checksum_version: int
    char_is_signed: bool  # On the machine that made the cluster. Recorded from 18 on.


_FIELDS = {
    "system_identifier": ("Q", 0),
    "state": ("I", 16),
    "checkpoint_lsn": ("Q", 32),
    "redo_lsn": ("Q", 40),
    "timeline": ("I", 48),
    "next_full_xid": ("Q", 64),
    "next_oid": ("I", 72),
    "next_multi": ("I", 76),
    "next_multi_offset": ("I", 80),
    "oldest_xid": ("I", 84),
    "oldest_multi": ("I", 92),
    "oldest_commit_timestamp_xid": ("I", 112),
    "newest_commit_timestamp_xid": ("I", 116),
    "max_align": ("I", 204),
    "wal_segment_bytes": ("I", 228),
    "name_bytes": ("I", 232),
    "index_max_keys": ("I", 236),
    "toast_chunk_bytes": ("I", 240),
    "large_object_chunk_bytes": ("I", 244),
    "float8_by_value": ("?", 248),
    "checksum_version": ("I", 252),
    "char_is_signed": ("?", 256),
}


def control_path(data_directory: str | os.PathLike[str]) -> str:
    return os.path.join(data_directory, "global", "pg_control")


def is_tar_backup(directory: str) -> bool:
    return os.path.isdir(directory) and any(name.startswith("base.tar") for name in os.listdir(directory))


def read_format(data_directory: str | os.PathLike[str]) -> ClusterFormat:
    """The format of a cluster of any version, released or not."""
    path = control_path(data_directory)
    return _parse_format(_read_checked(path), path)


def read_control(data_directory: str | os.PathLike[str]) -> Control:
    path = control_path(data_directory)
    content = _read_checked(path)
    found = _parse_format(content, path)
    major = released_major(found)
    if major is None:
        raise Refused(
            f'"{path}" is from an unknown version of PostgreSQL',
            detail=f"Control version {found.control_version}, catalog version {found.catalog_version}.",
            hint=f"pagelab reads the files of releases {READABLE_RANGE}.",
        )
    fields = {name: struct.unpack_from("=" + code, content, at)[0] for name, (code, at) in _FIELDS.items()}
    if fields["state"] >= len(STATES):
        raise _damaged(path, f"It records the unknown state {fields['state']}.")
    fields["state"] = STATES[fields["state"]]
    fields["char_is_signed"] |= not major_version(major).records_char_signedness
    return Control(format=found, major=major, **fields)


def released_major(found: ClusterFormat) -> int | None:
    """The supported release that writes this format, if there is one."""
    versions = found.control_version, found.catalog_version
    return next(
        (one.number for one in MAJORS if (one.control_version, one.catalog_version) == versions), None
    )


def _read_checked(path: str) -> bytes:
    for _ in range(_TORN_READ_TRIES):
        content = _read(path)
        if len(content) < _CONTENT_BYTES:
            raise _damaged(path, f"It has {len(content)} bytes; PostgreSQL writes 8192.")
        if _has_valid_crc(content):
            return content
        time.sleep(_TORN_READ_PAUSE_SECONDS)  # A running server rewrites the file in place.
    raise _damaged(path, "Its CRC does not match, or it was written on a machine of another byte order.")


def _read(path: str) -> bytes:
    data_directory = os.path.dirname(os.path.dirname(path))
    try:
        with open(path, "rb") as file:
            return file.read(_CONTENT_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        if is_tar_backup(data_directory):
            hint = "Unpack it, with its WAL in pg_wal."
            raise Refused(f'"{data_directory}" is a backup in tar format', hint=hint) from None
        exists = os.path.isdir(data_directory)
        raise Refused(
            f'"{data_directory}" is not a PostgreSQL cluster',
            detail="It has no global/pg_control." if exists else "There is no such directory.",
            hint="Check the path. `pagelab initdb` makes a new cluster.",
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None


def crc32c(content: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (_CRC32C_POLYNOMIAL if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def _has_valid_crc(content: bytes) -> bool:
    """The CRC is the last field, and only zeros follow it. It may itself be zero."""
    end = -(-len(content.rstrip(b"\0")) // 4) * 4
    places = [at for at in (end - 4, end) if at > _VERSIONS_OFFSET]
    return any(content[at : at + 4] == struct.pack("=I", crc32c(content[:at])) for at in places)


def _parse_format(content: bytes, path: str) -> ClusterFormat:
    probe = content.find(_FLOAT_PROBE, 0, _CONTENT_BYTES // 2)
    if probe < 0:
        raise _damaged(path, "It has a layout that no known version of PostgreSQL writes.")
    control_version, catalog_version = struct.unpack_from("=II", content, _VERSIONS_OFFSET)
    block_size, segment_blocks, *following = struct.unpack_from("=4I", content, probe + len(_FLOAT_PROBE))
    # Leave room for one small field that a later version may put before the WAL block size.
    wal_block_size = next((size for size in following if size in WAL_BLOCK_SIZES), None)
    if block_size not in BLOCK_SIZES or wal_block_size is None or segment_blocks == 0:
        raise _damaged(path, f"It records impossible sizes (block size {block_size}).")
    segment_bytes = segment_blocks * block_size
    return ClusterFormat(control_version, catalog_version, block_size, wal_block_size, segment_bytes)


def _damaged(path: str, detail: str) -> Corrupt:
    hint = "Restore the cluster from a backup. Copy the directory before you try any repair."
    return Corrupt(f'"{path}" is damaged', detail=detail, hint=hint)
