"""Carries the position of every sequence."""

from pagelab.move.sessions import Row, Session
from pagelab.server import literal

_AT_A_TIME = 100
_SEQUENCES = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'S' AND relpersistence <> 't'"
_SET = """
    SELECT setval(name::regclass, value, is_called)
    FROM unnest(%s::text[], %s::int8[], %s::bool[]) positions (name, value, is_called)
"""


class SequenceCarrier:
    def __init__(self, leader: Session, follower: Session) -> None:
        self._leader, self._follower, self._names = leader, follower, leader.column(_SEQUENCES)
        self._carried: set[Row] = set()

    def run(self) -> None:
        positions: set[Row] = set()
        for first in range(0, len(self._names), _AT_A_TIME):
            names = self._names[first : first + _AT_A_TIME]
            reads = (f"SELECT {literal(name)}, last_value, is_called FROM {name}" for name in names)
            rows = set(self._leader.run(" UNION ALL ".join(reads)))
            if changed := rows - self._carried:
                self._follower.run(_SET, *map(list, zip(*changed, strict=True)))
            positions |= rows
        self._carried = positions
