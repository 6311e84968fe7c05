"""Finds the WAL segments in a directory, and chooses those that lead to the newest timeline."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pagelab.errors import Refused, unreadable
from pagelab.geometry import WAL_BLOCK_SIZES
from pagelab.pgdata.majors import MAJORS, NEWEST_MAJOR, OLDEST_MAJOR, Major
from pagelab.text.user_files import read_chunks, read_user_text

SHORT_HEADER_BYTES, LONG_HEADER_BYTES = 24, 40

_COMPRESSED = r"(?:\.(?:gz|bz2|xz|lz4|zst|zstd))?"
# pgBackRest adds a checksum to the name, and pg_receivewal puts .partial after the compression's suffix.
_SEGMENT_NAME = re.compile(rf"([0-9A-F]{{24}})(?:\.partial)?(?:-[0-9a-f]{{40}})?{_COMPRESSED}(?:\.partial)?")
_HISTORY_NAME = re.compile(rf"([0-9A-F]{{8}})\.history{_COMPRESSED}")
_ARCHIVE_FOLDER = re.compile("[0-9A-F]{16}")  # pgBackRest and Barman keep segments in such folders.
_LONG_HEADER = struct.Struct("<HH20xQII")  # magic, flags, system identifier, segment size, WAL block size
_XLP_LONG_HEADER = 0x2
_SEGMENT_SIZES = [1 << shift for shift in range(20, 31)]


class WalFormat(NamedTuple):
    """What the first page of a segment says.

    A *position* counts the bytes of WAL without the page headers, so a record is contiguous in positions.
    """

    major: Major
    system_identifier: int
    segment_bytes: int
    wal_block_size: int

    @property
    def _page_content_bytes(self) -> int:
        return self.wal_block_size - SHORT_HEADER_BYTES

    @property
    def _segment_content_bytes(self) -> int:
        pages = self.segment_bytes // self.wal_block_size
        return pages * self._page_content_bytes - (LONG_HEADER_BYTES - SHORT_HEADER_BYTES)

    def position_of(self, lsn: int) -> int:
        segment, offset = divmod(lsn, self.segment_bytes)
        page, within = divmod(offset, self.wal_block_size)
        content = page * self._page_content_bytes + max(within - SHORT_HEADER_BYTES, 0)
        content -= LONG_HEADER_BYTES - SHORT_HEADER_BYTES
        return segment * self._segment_content_bytes + max(content, 0)

    def lsn_of(self, position: int) -> int:
        segment, content = divmod(position, self._segment_content_bytes)
        page, within = divmod(content + LONG_HEADER_BYTES - SHORT_HEADER_BYTES, self._page_content_bytes)
        return segment * self.segment_bytes + page * self.wal_block_size + SHORT_HEADER_BYTES + within


class Segment(NamedTuple):
    lsn: int
    timeline: int
    path: Path


def parse_lsn(text: str) -> int:
    if not (match := re.fullmatch(r"\s*([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})\s*", text)):
        raise Refused(
            f'"{text}" is not an LSN', hint="Write it like 0/16B3748, as pg_current_wal_lsn() does."
        )
    return int(match[1], 16) << 32 | int(match[2], 16)


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def find_segments(directory: Path) -> tuple[WalFormat, list[Segment]]:
    """Return one file for each segment of the newest timeline and of its ancestors, oldest first."""
    if os.path.isdir(directory / "pg_wal"):
        directory /= "pg_wal"
    paths = list(_files(directory))
    # Of several files with the same segment, a whole one comes last and so wins over a partial one.
    paths.sort(key=lambda path: (".partial" not in path.name, path.name))
    named = {match[1]: path for path in paths if (match := _SEGMENT_NAME.fullmatch(path.name))}
    if not named:
        raise Refused(
            f'there are no WAL segments in "{directory}"',
            hint="Give a data directory, its pg_wal or a WAL archive. Segments have names of 24 hex digits.",
        )
    wal_format = _first_format([named[name] for name in sorted(named)])
    segments = sorted(
        Segment(
            int(name[8:16], 16) << 32 | int(name[16:], 16) * wal_format.segment_bytes, int(name[:8], 16), path
        )
        for name, path in named.items()
    )
    histories = {int(match[1], 16): path for path in paths if (match := _HISTORY_NAME.fullmatch(path.name))}
    ends = _timeline_ends(segments, histories)
    # The segment in which a timeline ends is left out, because the next timeline begins with a copy of it.
    return wal_format, [
        segment
        for segment in segments
        if segment.lsn + wal_format.segment_bytes <= ends.get(segment.timeline, 0)
    ]


def read_format(content: bytes) -> WalFormat | None:
    """Return the format that a segment's first bytes state, or None if they are not a known header."""
    magic, flags, system, segment_bytes, block_size = _LONG_HEADER.unpack_from(
        content.ljust(_LONG_HEADER.size)
    )
    major = next((major for major in MAJORS if major.wal_page_magic == magic), None)
    if (
        major
        and flags & _XLP_LONG_HEADER
        and segment_bytes in _SEGMENT_SIZES
        and block_size in WAL_BLOCK_SIZES
    ):
        return WalFormat(major, system, segment_bytes, block_size)
    return None


def _files(directory: Path) -> Iterator[Path]:
    try:
        for path in directory.iterdir():
            yield from path.iterdir() if _ARCHIVE_FOLDER.fullmatch(path.name) and path.is_dir() else [path]
    except (FileNotFoundError, NotADirectoryError):
        hint = "Give a data directory, its pg_wal or a WAL archive."
        raise Refused(f'"{directory}" is not a directory', hint=hint) from None
    except OSError as error:
        raise unreadable(directory, error) from None


def _first_format(paths: list[Path]) -> WalFormat:
    errors = []
    for path in paths:
        try:
            with closing(read_chunks(path, "the WAL segment")) as chunks:  # type: ignore[type-var]
                if wal_format := read_format(next(chunks, b"")[:LONG_HEADER_BYTES]):
                    return wal_format
        except Refused as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise Refused(
        f'the files in "{paths[0].parent}" are not WAL of PostgreSQL {OLDEST_MAJOR} to {NEWEST_MAJOR}',
        detail="None begins with the header of a segment.",
        hint="If the archive is encrypted or has a format of its own, restore some segments from it first.",
    )


def _timeline_ends(segments: list[Segment], histories: dict[int, Path]) -> dict[int, int]:
    """Return the LSN at which the newest timeline's history leaves each timeline."""
    newest = max(segment.timeline for segment in segments)
    ends = {newest: 1 << 64}
    if newest in histories:
        text = read_user_text(histories[newest], "the timeline history")
        lines = re.findall(r"(?m)^(\d+)\s+([0-9A-F]{1,8}/[0-9A-F]{1,8})\b", text)
        return {int(timeline): parse_lsn(lsn) for timeline, lsn in lines} | ends
    end = ends[newest]
    for timeline in sorted({segment.timeline for segment in segments}, reverse=True):
        ends[timeline] = end
        end = min(end, *(segment.lsn for segment in segments if segment.timeline == timeline))
    return ends
