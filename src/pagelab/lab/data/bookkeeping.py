"""Run pagelab's own SQL in a database that belongs to someone else.

The lab connects as a superuser. Under a search_path that the database's owner controls, an operator such as
public.=(oid, integer) is a better match than PostgreSQL's own, and would run with the lab's rights. So every
query that the lab itself writes goes through here. The user's workload keeps its normal search_path.
"""

from typing import Any

from psycopg.abc import Params, Query

from pagelab.server import Connection

# The workload, the database or the role may also have changed the role or set a timeout.
_OWN_SETTINGS = """
    SET LOCAL search_path = pg_catalog, pg_temp;
    SET LOCAL SESSION AUTHORIZATION DEFAULT;
    SET LOCAL ROLE NONE;
    SET LOCAL statement_timeout = 0
"""


def own_query(connection: Connection, query: Query, values: Params | None = None) -> list[tuple[Any, ...]]:
    """Return the rows of a query. It is rolled back, so the session's settings stay as they were."""
    with connection.transaction(force_rollback=True):
        connection.execute(_OWN_SETTINGS)
        return connection.execute(query, values).fetchall()  # type: ignore[arg-type]


def own_change(connection: Connection, *statements: Query) -> None:
    """Run the statements in one transaction, and commit it."""
    with connection.transaction():
        connection.execute(_OWN_SETTINGS)
        for statement in statements:
            connection.execute(statement)
