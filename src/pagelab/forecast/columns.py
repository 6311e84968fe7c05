"""Computes the width of a row from its column types."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pagelab.base.units import GB
from pagelab.errors import Refused, did_you_mean
from pagelab.forecast.limits import align, ceil_div

MINIMAL_HEADER_BYTES = 15  # This excludes the null bitmap and the padding.
MIN_TUPLE_BYTES = align(MINIMAL_HEADER_BYTES)
MAX_TUPLE_BYTES = GB - 1
MAX_COLUMNS = 1664

_LONGEST_SHORT_VALUE = 126  # Up to this size a value has a one-byte header and no padding.
_LONG_HEADER_BYTES = 4
_NUMERIC_GROUP_DIGITS, _NUMERIC_GROUP_BYTES, _NUMERIC_HEADER_BYTES = 4, 2, 2
_NUMERIC_SHORT_SCALE, _NUMERIC_SHORT_GROUPS = 63, 64  # Beyond either limit, the header's size doubles.


class Column(NamedTuple):
    size_bytes: int
    alignment: int
    by_value: bool = False


NULL = Column(0, 1)

_FIXED = {
    name: column
    for names, column in {
        'boolean, bool, "char"': Column(1, 1, by_value=True),
        "smallint, int2, smallserial": Column(2, 2, by_value=True),
        "integer, int, int4, serial, real, float4, date, oid, enum": Column(4, 4, by_value=True),
        "bigint, int8, bigserial, double precision, float8, float, money, pg_lsn, xid8, "
        "time, timestamp, timestamptz": Column(8, 8, by_value=True),
        "tid": Column(6, 2),
        "macaddr": Column(6, 4),
        "macaddr8": Column(8, 4),
        "timetz": Column(12, 8),
        "uuid": Column(16, 1),
        "interval, point": Column(16, 8),
        "name": Column(64, 1),
        "null": NULL,
    }.items()
    for name in names.split(", ")
}
_WITH_PRECISION = ("time", "timetz", "timestamp", "timestamptz", "interval")
_STRINGS = ("text", "varchar", "character varying", "char", "character", "bpchar", "bytea", "json", "jsonb")
_NUMERICS = ("numeric", "decimal")

_ITEM = re.compile(
    r"(?:(?P<count>\d{1,9}) ?\* ?)?"
    r'(?P<name>[a-z"][a-z0-9_" ]*?) ?'
    r"(?:\( ?(?P<length>\d{1,10}) ?(?:, ?(?P<scale>\d{1,4}) ?)?\))?"
    r"(?: ?(?P<zone>with|without) time zone)?"
)
_EXAMPLE = 'Write the types like "2*bigint, text(20), numeric(12,2)".'


def parse_columns(text: str) -> list[Column]:
    columns: list[Column] = []
    for item in re.split(r",(?![^(]*\))", text):
        match = _ITEM.fullmatch(" ".join(item.lower().split()))
        if not match or int(match["count"] or 1) == 0:
            raise Refused(f'"{item.strip()}" is not a column type', hint=_EXAMPLE)
        count = int(match["count"] or 1)
        if len(columns) + count > MAX_COLUMNS:
            raise Refused(f"a row has at most {MAX_COLUMNS} columns")
        columns += [_column(match)] * count
    if all(column == NULL for column in columns):
        raise Refused("every column is null", hint="Give the type of at least one column.")
    return columns


def minimal_tuple_bytes(columns: Sequence[Column]) -> int:
    """Return the length of a row in the executor. In a table it is 8 bytes longer."""
    null_bitmap_bytes = ceil_div(len(columns), 8) if NULL in columns else 0
    size = align(MINIMAL_HEADER_BYTES + null_bitmap_bytes)
    for column in columns:
        size = align(size, column.alignment) + column.size_bytes
    return size


def row_width(tuple_bytes: int | None, columns: str | None) -> tuple[int, list[Column]]:
    """Return the minimal tuple's length from either argument, and the parsed columns if there are any."""
    if tuple_bytes is not None and columns is not None:
        raise Refused("the width of a row is given twice", hint="Give its bytes or its columns, not both.")
    parsed = [] if columns is None else parse_columns(columns)
    if parsed:
        tuple_bytes = minimal_tuple_bytes(parsed)
    if tuple_bytes is None:
        raise Refused(
            "the width of a row is missing",
            hint='Give its bytes or its columns: --tuple-bytes 64, or --columns "6*bigint".',
        )
    if not MIN_TUPLE_BYTES <= tuple_bytes <= MAX_TUPLE_BYTES:
        raise Refused(
            f"a tuple cannot take {tuple_bytes:,} bytes",
            detail=f"It has a header of {MIN_TUPLE_BYTES} bytes and must stay under 1 GB.",
            hint="Count the header and the data: six bigints take 64.",
        )
    return tuple_bytes, parsed


def _column(match: re.Match[str]) -> Column:
    name, length, scale = match["name"], match["length"], match["scale"]
    if name not in (known := [*_FIXED, *_STRINGS, *_NUMERICS]):
        raise Refused(
            f'the width of type "{name}" is not known',
            hint=did_you_mean(name, known) + "For any type of variable length, write bytea(BYTES).",
        )
    takes_length = name not in _FIXED or name in _WITH_PRECISION
    takes_zone = name in ("time", "timestamp")
    if (
        (length and not takes_length)
        or (scale and name not in _NUMERICS)
        or (match["zone"] and not takes_zone)
    ):
        raise Refused(f'"{match[0]}" is not a column type', hint=_EXAMPLE)
    if name in _FIXED:
        return _FIXED[name + "tz" if match["zone"] == "with" else name]
    if length is None:
        example = "12,2" if name in _NUMERICS else "20"
        raise Refused(
            f'type "{name}" has no fixed width',
            hint=f"Give the size of a typical value, like {name}({example}).",
        )
    return _varlena(_numeric_bytes(int(length), int(scale or 0)) if name in _NUMERICS else int(length))


def _varlena(payload_bytes: int) -> Column:
    if payload_bytes <= _LONGEST_SHORT_VALUE:
        return Column(1 + payload_bytes, 1)
    return Column(_LONG_HEADER_BYTES + payload_bytes, _LONG_HEADER_BYTES)


def _numeric_bytes(precision: int, scale: int) -> int:
    """Return the size of a value that uses every digit. Digits are grouped from the decimal point."""
    whole_groups = ceil_div(max(precision - scale, 0), _NUMERIC_GROUP_DIGITS)
    leading_zero_groups = max(scale - precision, 0) // _NUMERIC_GROUP_DIGITS
    groups = whole_groups + ceil_div(scale, _NUMERIC_GROUP_DIGITS) - leading_zero_groups
    is_short = scale <= _NUMERIC_SHORT_SCALE and whole_groups <= _NUMERIC_SHORT_GROUPS
    return _NUMERIC_HEADER_BYTES * (1 if is_short else 2) + groups * _NUMERIC_GROUP_BYTES
