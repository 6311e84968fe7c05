"""Reads from pgoutput the changes that the leader's snapshot has and the follower has not applied yet."""

import enum
import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pagelab.move.sessions import Session
from pagelab.move.state import NAME

_MOST_MESSAGES = 200_000
_PEEK = f"""
    SELECT data FROM pg_logical_slot_peek_binary_changes(%s, NULL, {_MOST_MESSAGES},
        'proto_version', '1', 'publication_names', '{NAME}') LIMIT {_MOST_MESSAGES}
"""
_XIDS = 1 << 32


class Unchanged(enum.Enum):
    """An UPDATE leaves out a toasted value that it did not change."""

    VALUE = enum.auto()


Values = list[str | Unchanged | None]


class Change(NamedTuple):
    table: int
    key_columns: list[int]
    old: Values | None  # The whole old row if `is_old_whole`, and else values that hold its key.
    new: Values | None
    is_old_whole: bool = False


class UnusablePoint(Exception):
    """The follower cannot be brought to this snapshot on paper. Another snapshot will do."""


def pending_changes(session: Session, slot: str, snapshot: str, applied: str) -> Iterator[Change]:
    """Peek into the idle slot. `applied` is the LSN up to which the follower has the leader's commits."""
    messages = session.column(_PEEK, slot)
    if len(messages) >= _MOST_MESSAGES:
        raise UnusablePoint
    high, low = (int(half, 16) for half in applied.split("/"))
    keys: dict[int, list[int]] = {}
    is_wanted = False
    for message in (_Message(data, session.connection.info.encoding) for data in messages):
        kind = message.letter()
        if kind == "B":
            commit_position, _, xid = message.unpack("QQI")
            is_applied, is_visible = commit_position < (high << 32 | low), _is_visible(xid, snapshot)
            if is_applied and not is_visible:
                raise UnusablePoint
            is_wanted = is_visible and not is_applied
        elif kind == "R":
            [table] = message.unpack("I")
            keys[table] = message.key_columns()
        elif kind == "T" and is_wanted:
            raise UnusablePoint
        elif kind in "IUD" and is_wanted:
            [table] = message.unpack("I")
            rows = dict(iter(message.row, None))
            old = rows.get("O") or rows.get("K") or (rows["N"] if kind == "U" else None)
            yield Change(table, keys[table], old, rows.get("N"), "O" in rows)


def _is_visible(xid: int, snapshot: str) -> bool:
    _, first_unassigned, running = snapshot.split(":")
    is_earlier = 0 < (int(first_unassigned) - xid) % _XIDS < _XIDS // 2
    return is_earlier and xid not in {int(one) % _XIDS for one in running.split(",") if one}


class _Message(io.BytesIO):
    def __init__(self, data: bytes, encoding: str) -> None:
        super().__init__(data)
        self._encoding = encoding

    def letter(self) -> str:
        return self.read(1).decode()

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))

    def key_columns(self) -> list[int]:
        """Read the rest of a Relation message."""
        self._skip_name()
        self._skip_name()
        keys, (_, count) = [], self.unpack("BH")
        for column in range(count):
            keys += [column] if self.unpack("B")[0] else []
            self._skip_name()
            self.unpack("Ii")  # The column's type and its modifier.
        return keys

    def row(self) -> tuple[str, Values] | None:
        """Read a row with its letter: K for the old key, O for the old row, and N for the new one."""
        letter = self.letter()
        return (letter, [self._value() for _ in range(self.unpack("H")[0])]) if letter else None

    def _value(self) -> str | Unchanged | None:
        kind = self.letter()
        if kind == "t":
            return self.read(self.unpack("I")[0]).decode(self._encoding)
        return Unchanged.VALUE if kind == "u" else None

    def _skip_name(self) -> None:
        while self.read(1) not in (b"\0", b""):
            pass
