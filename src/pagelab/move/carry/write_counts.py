"""Tells cheaply that a table has not been written to, so that the pause need not read it.

A session reports its counts late, but at the latest when it ends. So if the counts in the pause, when all
sessions have ended, equal those from before a snapshot, then nothing was written since that snapshot.
"""

from pagelab.move.sessions import Session

_COUNTS = """
    SELECT oid, ROW(relfilenode, CASE WHEN %s THEN pg_stat_get_tuples_inserted(oid) END,
        pg_stat_get_tuples_updated(oid), pg_stat_get_tuples_deleted(oid),
        (SELECT stats_reset FROM pg_stat_database WHERE datname = current_database()))::text
    FROM pg_class WHERE oid = ANY (%s::oid[]) AND current_setting('track_counts')::bool
        AND NOT EXISTS (SELECT FROM pg_db_role_setting WHERE setconfig::text ~ 'track_counts')
"""


class WriteCounts:
    def __init__(self, session: Session, *, with_inserts: bool = True) -> None:
        self._session, self._with_inserts = session, with_inserts
        self._seen: dict[int, str] = {}

    def written_since_last_asked(self, tables: list[int]) -> set[int]:
        """Call this before taking the snapshot in which the tables are read."""
        before, self._seen = self._seen, dict(self._session.run(_COUNTS, self._with_inserts, tables))
        return {oid for oid in tables if oid not in self._seen or self._seen[oid] != before.get(oid)}
