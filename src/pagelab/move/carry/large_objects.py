"""Carries large objects, with their owners, privileges and comments.

The first run compares all of them. A later one looks only at those with a row newer than the run before.
"""

from collections.abc import Iterator

from pagelab.base.units import MB
from pagelab.move.carry.write_counts import WriteCounts
from pagelab.move.sessions import Row, Session
from pagelab.progress import Step, report_progress
from pagelab.server import literal

_PAGES, _METADATA = 2613, 2995  # The OIDs of pg_largeobject and pg_largeobject_metadata.
_AT_A_TIME = 1000
# No page lies in two pieces at any block size. Only pieces with a page are read, since objects can be sparse.
_PIECES = f"""
    SELECT DISTINCT pageno::int8 * (current_setting('block_size')::int / 4) / {MB} * {MB} AS start
    FROM pg_largeobject WHERE loid = m.oid
"""
_DESCRIPTIONS = f"""
    SELECT m.oid, lomowner::regrole::text, obj_description(m.oid, 'pg_largeobject'),
        ARRAY(SELECT format('GRANT %%s ON LARGE OBJECT %%s TO %%s%%s', privilege_type, m.oid,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
            FROM aclexplode(lomacl)),
        ARRAY(SELECT start || ' ' || encode(sha256(lo_get(m.oid, start, {MB})), 'hex') FROM ({_PIECES}) pieces
            ORDER BY start)
    FROM pg_largeobject_metadata m WHERE m.oid = ANY (%s::oid[])
"""
# A frozen row keeps its xmin, which may look new again after a wraparound. That only costs a comparison.
_NEWER = """
    SELECT loid FROM pg_largeobject WHERE age(xmin) BETWEEN 0 AND (SELECT age(%s::xid))
    UNION SELECT oid FROM pg_largeobject_metadata WHERE age(xmin) BETWEEN 0 AND (SELECT age(%s::xid))
"""
_ALL = "SELECT coalesce(array_agg(oid), '{}') FROM pg_largeobject_metadata"


class LargeObjectCarrier:
    def __init__(self, leader: Session, follower: Session) -> None:
        self._leader, self._follower, self._counts = leader, follower, WriteCounts(leader)
        self._present = set(follower.value(_ALL))
        self._horizon: str | None = None

    def run(self) -> None:
        if not (written := self._counts.written_since_last_asked([_PAGES, _METADATA])):
            return
        leader = self._leader
        with leader.transaction():
            leader.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            horizon = leader.value("SELECT pg_snapshot_xmin(pg_current_snapshot())::xid::text")
            wanted = set(leader.value(_ALL)) if _METADATA in written else self._present
            suspects = leader.column(_NEWER, self._horizon, self._horizon) if self._horizon else list(wanted)
            for gone in _batches(list(self._present - wanted)):
                self._follower.run("SELECT lo_unlink(oid) FROM unnest(%s::oid[]) oid", gone)
            for number, batch in enumerate(_batches(suspects)):
                report_progress(Step("Comparing large objects", number * _AT_A_TIME, len(suspects)))
                theirs = {row[0]: row for row in self._follower.run(_DESCRIPTIONS, batch)}
                for description in leader.run(_DESCRIPTIONS, batch):
                    if description != theirs.get(description[0]):
                        self._copy(description, is_present=description[0] in theirs)
        self._present, self._horizon = wanted | set(suspects), horizon

    def _copy(self, description: Row, *, is_present: bool) -> None:
        (oid, owner, comment, grants, pieces), follower = description, self._follower
        statements = [
            "SET LOCAL synchronous_commit = off",
            *([f"SELECT lo_unlink({oid})"] if is_present else []),
            f"SELECT lo_create({oid})",
            f"ALTER LARGE OBJECT {oid} OWNER TO {owner}",
            *([f"REVOKE ALL ON LARGE OBJECT {oid} FROM {owner}", *grants] if grants else []),
            *([f"COMMENT ON LARGE OBJECT {oid} IS {literal(comment)}"] if comment else []),
        ]
        with follower.transaction():
            follower.run("; ".join(statements))
            for start in (int(piece.split()[0]) for piece in pieces):
                content = self._leader.value(f"SELECT lo_get({oid}, {start}, {MB})")
                follower.run(f"SELECT lo_put({oid}, {start}, %s)", content)


def _batches(oids: list[int]) -> Iterator[list[int]]:
    return (oids[first : first + _AT_A_TIME] for first in range(0, len(oids), _AT_A_TIME))
