"""Read `global/pg_control`. No field is returned before the file's CRC has been checked."""

import os
import struct
import time
from typing import NamedTuple

from pagelab.errors import Corrupt, Refused, unreadable
from pagelab.geometry import BLOCK_SIZES, WAL_BLOCK_SIZES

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
_NONCE_BYTES = 32
# Every version stores this number to check the floating-point format, and the block sizes right after it. It
# and the CRC are found by searching, so the sizes can be read even if a later version moves the fields.
_FLOAT_PROBE = struct.pack("=d", 1234567.0)
_CRC32C_POLYNOMIAL = 0x82F63B78
_TORN_READ_TRIES, _TORN_READ_PAUSE_SECONDS = 3, 0.01


class ClusterFormat(NamedTuple):
    """The versions and sizes that a server must have been compiled with to open a cluster."""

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
    checkpoint_time: int  # When the last checkpoint began, in seconds since the epoch.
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
    char_is_signed: bool = True  # On the machine that made the cluster. Older majors do not record it.

    @property
    def has_commit_timestamps(self) -> bool:
        return self.oldest_commit_timestamp_xid != 0


def control_path(data_directory: str | os.PathLike[str]) -> str:
    return os.path.join(data_directory, "global", "pg_control")


def is_tar_backup(directory: str) -> bool:
    return os.path.isdir(directory) and any(name.startswith("base.tar") for name in os.listdir(directory))


def read_format(data_directory: str | os.PathLike[str]) -> ClusterFormat:
    """Return the format of a cluster of any version, even one that the table of majors does not know."""
    path = control_path(data_directory)
    return _parse_format(_read_checked(path), path)


def read_control(data_directory: str | os.PathLike[str]) -> Control:
    from pagelab.pgdata.majors import major_version  # Dispatch starts faster without it.

    path = control_path(data_directory)
    content = _read_checked(path)
    found = _parse_format(content, path)
    major = released_major(found)
    if major is None:
        raise _unreadable_version(data_directory, found)
    layout = major_version(major).control_fields
    fields = {name: struct.unpack_from("=" + code, content, at)[0] for name, (code, at) in layout.items()}
    if fields["state"] >= len(STATES):
        raise _damaged(path, f"It records the unknown state {fields['state']}.")
    fields["state"] = STATES[fields["state"]]
    return Control(format=found, major=major, **fields)


def with_new_identity(data_directory: str | os.PathLike[str]) -> bytes:
    """Return a cluster's pg_control with a new system identifier and a new authentication nonce."""
    from pagelab.pgdata.majors import major_version

    layout = major_version(read_control(data_directory).major).control_fields
    with open(control_path(data_directory), "rb") as file:
        content = bytearray(file.read())
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    struct.pack_into("=Q", content, 0, seconds << 32 | microseconds << 12 | os.getpid() & 0xFFF)
    nonce_at = max(at + struct.calcsize(code) for code, at in layout.values())  # Only the CRC follows it.
    content[nonce_at : nonce_at + _NONCE_BYTES] = os.urandom(_NONCE_BYTES)
    crc_at = -(-(nonce_at + _NONCE_BYTES) // 4) * 4
    struct.pack_into("=I", content, crc_at, crc32c(bytes(content[:crc_at])))
    return bytes(content)


def released_major(found: ClusterFormat) -> int | None:
    """Return the major version in the table of majors whose releases write this format, if there is one."""
    from pagelab.pgdata.majors import MAJORS

    numbers = {(major.control_version, major.catalog_version): major.number for major in MAJORS}
    return numbers.get((found.control_version, found.catalog_version))


def recorded_major(data_directory: str | os.PathLike[str]) -> int | None:
    """Return the major version in a cluster's PG_VERSION, or None if that file is missing or damaged."""
    try:
        with open(os.path.join(data_directory, "PG_VERSION"), "rb") as file:
            return int(file.read(16).partition(b".")[0])
    except (OSError, ValueError):
        return None


def _unreadable_version(data_directory: str | os.PathLike[str], found: ClusterFormat) -> Refused:
    from pagelab.pgdata.majors import READABLE_MAJORS, READABLE_RANGE

    recorded = recorded_major(data_directory)
    version = f"PostgreSQL {recorded}" if recorded else "an unknown PostgreSQL"
    is_older = recorded is not None and recorded < READABLE_MAJORS[0]
    remedy = (
        "Bring the cluster to one of them with pg_upgrade first." if is_older else "Look for a newer pagelab."
    )
    return Refused(
        f'cannot read the files of {version} in "{data_directory}"',
        detail=f"Its pg_control has version {found.control_version} and catalog version "
        f"{found.catalog_version}, which this pagelab does not know.",
        hint=f"This pagelab reads the files of releases {READABLE_RANGE}. {remedy}",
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
    """Check the CRC, which is the last field before the zero padding, and may itself be zero."""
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
