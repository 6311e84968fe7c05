"""Writes rows on the follower exactly as they are given."""

from collections.abc import Iterator
from contextlib import contextmanager

from pagelab.move.sessions import Session
from pagelab.move.snapshots import StoredTable

_CHANGE = "UPDATE pg_class SET (relkind, relhasrules, relispopulated) = (%s, %s, %s) WHERE oid = %s::regclass"


@contextmanager
def writing(follower: Session, table: StoredTable) -> Iterator[None]:
    """Run a transaction in which the table has no rules, and a materialized view passes for a table.

    REFRESH could give the view other rows than the leader's has.
    """
    with follower.transaction():
        follower.run("SET LOCAL synchronous_commit = off")
        if table.has_rules:
            follower.run(_CHANGE, "r", False, True, table.name)
        yield
        if table.has_rules:
            follower.run(_CHANGE, "m" if table.is_view else "r", True, table.is_populated, table.name)


def copy_rows(leader: Session, follower: Session, table: StoredTable, rows: str) -> None:
    """`rows` is the table with a WHERE clause."""
    columns = ", ".join(table.columns)
    target = f"{table.name} ({columns})" if columns else table.name
    reading = leader.encoded(f"COPY (SELECT {columns} FROM {rows}) TO STDOUT")
    with (
        leader.connection.cursor().copy(reading) as out,
        follower.connection.cursor().copy(follower.encoded(f"COPY {target} FROM STDIN")) as into,
    ):
        for row in out:
            into.write(row)
