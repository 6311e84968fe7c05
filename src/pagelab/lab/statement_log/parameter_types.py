"""Find types for a statement's parameters. A log has their values, but not the types that the driver sent."""

import re
from collections.abc import Sequence

from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGconn

_UNKNOWN, _BOOL, _INT8, _INT4, _TEXT, _NUMERIC = 0, 16, 20, 23, 25, 1700
_LOOKS = [
    (re.compile(pattern), type_oid)
    for pattern, type_oid in (
        (rb"[tf]", _BOOL),
        (rb"-?(0|[1-9]\d{0,8})", _INT4),
        (rb"-?[1-9]\d{0,17}", _INT8),
        (rb"-?\d+\.\d+(e[-+]?\d+)?", _NUMERIC),
    )
]
# These say that a type is indeterminate, ambiguous or mismatched, or that no function fits it.
_ABOUT_TYPES = (b"42P18", b"42P08", b"42725", b"42804", b"42883")


def parameter_types(connection: PGconn, statement: bytes, values: Sequence[bytes | None]) -> list[int] | None:
    """Return None where the server infers them, as it mostly does, and otherwise a guess that it accepts."""
    guessed = [
        next((oid for look, oid in _LOOKS if look.fullmatch(each or b"")), _UNKNOWN) for each in values
    ]
    for types in (None, guessed, [oid or _TEXT for oid in guessed], [_TEXT] * len(values)):
        if (
            connection.prepare(b"", statement, types).error_field(DiagnosticField.SQLSTATE)
            not in _ABOUT_TYPES
        ):
            return types
    return None
