"""Decodes WAL records into one row for each block that they refer to. Only records with a right CRC count."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagelab.storage import Bytes, aligned, inline, kernel, load_u8, load_u16, load_u32

Rows = NDArray[Any]

# The resource managers whose records are understood.
XLOG, HEAP2, HEAP, BTREE, GIN = 0, 9, 10, 11, 13
XLOG_CHECKPOINT_SHUTDOWN, XLOG_CHECKPOINT_ONLINE, XLOG_SWITCH = 0x00, 0x10, 0x40
XLOG_FPI, XLOG_CHECKPOINT_REDO = 0xB0, 0xE0

UNCOMPRESSED, PGLZ, LZ4, ZSTD = range(4)
METHOD_NAMES = ("off", "pglz", "lz4", "zstd")

# Why `decode_records` returned.
BATCH_FULL, NEEDS_MORE, INVALID, SWITCHED, PAST_END = range(5)

NO_BLOCK = -1  # The block ID of the row that stands for a checkpoint record.
MOST_BATCH_IMAGES = 256
MOST_RECORD_BLOCKS = 33

REFERENCE = np.dtype(
    [
        ("position", "i8"),
        ("relation", "i8"),  # The database's OID is in the upper half, and the file number in the lower.
        ("block", "u4"),
        ("tablespace", "u4"),
        ("xid", "u4"),
        ("record_bytes", "i4"),  # The record without its images. It is 0 in all but the record's first row.
        ("block_ids", "i8"),  # It has a bit for each block ID in the record.
        ("main_at", "i4"),
        ("main_bytes", "i4"),
        ("data_at", "i4"),
        ("data_bytes", "i4"),
        ("image_at", "i4"),
        ("stored_bytes", "i4"),  # The length of the image in the WAL.
        ("image_bytes", "i4"),  # Its length when it is not compressed.
        ("hole_bytes", "i4"),  # This is known for compressed images only.
        ("manager", "u1"),
        ("operation", "u1"),
        ("block_id", "i1"),
        ("fork", "u1"),
        ("method", "u1"),
        ("will_init", "?"),
        ("is_applied", "?"),  # It is false for an image that wal_consistency_checking added.
    ],
    align=True,
)
TOTALS = np.dtype(
    [
        (name, "i8")
        for name in (
            "seen_records",
            "records",
            "wal_bytes",
            "first_position",
            "end_position",
            "missing_bytes",
        )
    ]
)

_XL_XID, _XL_INFO, _XL_RMID, _XL_CRC, _HEADER_BYTES = 4, 16, 17, 20, 24
_LONGEST_RECORD = 1 << 30
_ID_DATA_SHORT, _ID_DATA_LONG, _ID_ORIGIN, _ID_TOPLEVEL_XID = 255, 254, 253, 252
_FORK_MASK, _HAS_IMAGE, _WILL_INIT, _SAME_RELATION = 0x0F, 0x10, 0x40, 0x80
_HAS_HOLE = 0x01
_ALL_ONES = 0xFFFFFFFF


def _crc_tables() -> NDArray[np.uint32]:
    """Make the tables of CRC-32C for 16 bytes at a time. Row n is for a byte that n more bytes follow."""
    first = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        first = first >> 1 ^ (first & 1) * np.uint32(0x82F63B78)
    rows = [first]
    for _ in range(15):
        rows.append(rows[-1] >> 8 ^ first[rows[-1] & 0xFF])
    return np.array(rows)


CRC_TABLES = _crc_tables()


@kernel
def decode_records(
    content: Bytes,
    at: int,
    position: int,
    start: int,
    end: int,
    has_methods: bool,
    crc_tables: Rows,
    references: Rows,
    all_totals: Rows,
) -> tuple[int, int, int]:
    """Decode from `at`. Return the outcome, where to go on, and the number of references.

    `position` is that of the first byte of `content`. Only records between `start` and `end` are counted.
    """
    totals = all_totals[0]
    totals["missing_bytes"] = count = images = 0
    while count + MOST_RECORD_BLOCKS <= len(references) and images < MOST_BATCH_IMAGES:
        if position + at >= end:
            return PAST_END, at, count
        if at + _HEADER_BYTES > len(content):
            return NEEDS_MORE, at, count
        length = load_u32(content, at)
        if not _HEADER_BYTES <= length < _LONGEST_RECORD or load_u16(content, at + _XL_RMID + 1) != 0:
            return INVALID, at, count
        if at + length > len(content):
            totals["missing_bytes"] = at + length - len(content)
            return NEEDS_MORE, at, count
        crc = _add_to_crc(_ALL_ONES, content, at + _HEADER_BYTES, at + length, crc_tables)
        if _add_to_crc(crc, content, at, at + _XL_CRC, crc_tables) ^ _ALL_ONES != load_u32(
            content, at + _XL_CRC
        ):
            return INVALID, at, count
        if position + at + length > end:
            return PAST_END, at, count
        if position + at >= start:
            blocks = _decode_record(content, at, length, position + at, has_methods, references[count:])
            if blocks < 0:
                return INVALID, at, count
            for index in range(count, count + blocks):
                images += references[index]["stored_bytes"] > 0
            count += blocks
            if totals["records"] == 0:
                totals["first_position"] = position + at
            totals["records"] += 1
            totals["wal_bytes"] += length
            totals["end_position"] = position + at + aligned(length)
        totals["seen_records"] += 1
        is_switch = content[at + _XL_RMID] == XLOG and content[at + _XL_INFO] & 0xF0 == XLOG_SWITCH
        at += aligned(length)
        if is_switch:
            return SWITCHED, at, count
    return BATCH_FULL, at, count


@inline
def _add_to_crc(crc: int, content: Bytes, at: int, end: int, tables: Rows) -> int:
    while at + 16 <= end:
        # Only the first four bytes wait for the CRC so far.
        later = _crc_of_word(load_u32(content, at + 4), 8, tables)
        later ^= _crc_of_word(load_u32(content, at + 8), 4, tables)
        later ^= _crc_of_word(load_u32(content, at + 12), 0, tables)
        crc = later ^ _crc_of_word(load_u32(content, at) ^ crc, 12, tables)
        at += 16
    while at + 4 <= end:
        crc = _crc_of_word(load_u32(content, at) ^ crc, 0, tables)
        at += 4
    while at < end:
        crc = crc >> 8 ^ _crc_of_byte(crc ^ load_u8(content, at), 0, tables)
        at += 1
    return crc


@inline
def _crc_of_word(word: int, following: int, tables: Rows) -> int:
    low = _crc_of_byte(word, following + 3, tables) ^ _crc_of_byte(word >> 8, following + 2, tables)
    return low ^ _crc_of_byte(word >> 16, following + 1, tables) ^ _crc_of_byte(word >> 24, following, tables)


@inline
def _crc_of_byte(byte: int, following: int, tables: Rows) -> int:
    return load_u32(tables, 1024 * following + 4 * (byte & 0xFF))


@inline
def u16_at(data: Bytes, at: int) -> int:
    """Read a field that may lie beyond the end of `data`, in which case it is 0."""
    return load_u16(data, at) if 0 <= at <= len(data) - 2 else 0


@inline
def u32_at(data: Bytes, at: int) -> int:
    return load_u32(data, at) if 0 <= at <= len(data) - 4 else 0


@inline
def _decode_record(
    content: Bytes, start: int, length: int, position: int, has_methods: bool, rows: Rows
) -> int:
    """Fill a row for each block of a record. Return their number, or -1 if the lengths do not add up."""
    record = content[start : start + length]
    at, count = _HEADER_BYTES, 0
    payload_bytes = main_bytes = image_bytes = block_ids = 0
    while at + payload_bytes < length:
        block_id = load_u8(record, at)
        if block_id >= _ID_DATA_LONG:
            is_short = block_id == _ID_DATA_SHORT
            main_bytes = u16_at(record, at) >> 8 if is_short else u32_at(record, at + 1)
            payload_bytes += main_bytes
            at += 2 if is_short else 5
            break
        if block_id >= _ID_TOPLEVEL_XID:
            at += 3 if block_id == _ID_ORIGIN else 5
            continue
        if block_id >= MOST_RECORD_BLOCKS or count == MOST_RECORD_BLOCKS:
            return -1
        row = rows[count]
        at = _decode_block_header(record, at, has_methods, row, rows[max(count - 1, 0)])
        payload_bytes += row["stored_bytes"] + row["data_bytes"]
        image_bytes += row["stored_bytes"]
        block_ids |= 1 << block_id
        count += 1
    if at + payload_bytes != length:
        return -1

    manager, operation = load_u8(record, _XL_RMID), load_u8(record, _XL_INFO) & 0xF0
    if manager == XLOG and (operation <= XLOG_CHECKPOINT_ONLINE or operation == XLOG_CHECKPOINT_REDO):
        row, count = rows[0], 1
        row["block_id"] = NO_BLOCK
        row["stored_bytes"] = row["data_bytes"] = row["method"] = 0
    for index in range(count):
        row = rows[index]
        row["position"], row["xid"], row["block_ids"] = position, load_u32(record, _XL_XID), block_ids
        row["manager"], row["operation"] = manager, operation
        row["record_bytes"] = length - image_bytes if index == 0 else 0
        row["main_at"], row["main_bytes"] = start + length - main_bytes, main_bytes
        row["image_at"], row["data_at"] = start + at, start + at + row["stored_bytes"]
        at += row["stored_bytes"] + row["data_bytes"]
    return count


@inline
def _decode_block_header(record: Bytes, at: int, has_methods: bool, row: Any, previous: Any) -> int:
    """Return where the next header starts."""
    flags = u16_at(record, at) >> 8
    row["block_id"], row["fork"] = load_u8(record, at), flags & _FORK_MASK
    row["will_init"], row["data_bytes"] = flags & _WILL_INIT != 0, u16_at(record, at + 2)
    row["stored_bytes"] = row["image_bytes"] = row["hole_bytes"] = row["method"] = 0
    at += 4
    if flags & _HAS_IMAGE:
        row["stored_bytes"] = row["image_bytes"] = u16_at(record, at)
        image_flags = u16_at(record, at + 3) >> 8
        at += 5
        if has_methods:  # After the hole's bit come the bits for apply, pglz, lz4 and zstd.
            row["is_applied"] = image_flags & 0x02 != 0
            row["method"] = min(image_flags >> 2 & 0x07, ZSTD)
        else:  # After the hole's bit come the bits for compressed and apply.
            row["is_applied"] = image_flags & 0x04 != 0
            row["method"] = PGLZ if image_flags & 0x02 else UNCOMPRESSED
        if row["method"] != UNCOMPRESSED and image_flags & _HAS_HOLE:
            row["hole_bytes"] = u16_at(record, at)
            at += 2
    if flags & _SAME_RELATION:
        row["tablespace"], row["relation"] = previous["tablespace"], previous["relation"]
    else:
        row["tablespace"] = u32_at(record, at)
        row["relation"] = u32_at(record, at + 4) << 32 | u32_at(record, at + 8)
        at += 12
    row["block"] = u32_at(record, at)
    return at + 4
