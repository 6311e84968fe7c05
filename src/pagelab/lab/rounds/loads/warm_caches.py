"""Fill each server's shared_buffers before a round, so that a cache of any size starts warm."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import psycopg

from pagelab.lab.load.side import Side
from pagelab.lab.rounds.loads.server_watch import own_connection
from pagelab.lab.rounds.server_group import failures_of
from pagelab.storage import FIRST_USER_OID

CacheState = Literal["all data", "full", "cold"]

# The function comes from pg_prewarm's library. It is rolled back, so the database gains no extension.
_DEFINE = """
    BEGIN;
    CREATE FUNCTION pg_temp.prewarm(regclass, text, text, int8, int8) RETURNS int8
        AS '$libdir/pg_prewarm', 'pg_prewarm' LANGUAGE C
"""
# A busy cache holds indexes before it holds tables, and small relations before large ones.
_PREWARM = f"""
    WITH forks AS (
        SELECT oid, relkind, fork, pg_relation_size(oid, fork) / current_setting('block_size')::int AS blocks
        FROM pg_class, unnest('{{vm, fsm, main}}'::text[]) AS fork
        WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'm', 'i', 't') AND relpersistence <> 't'
    ), placed AS (
        SELECT *, (SELECT setting::int8 FROM pg_settings WHERE name = 'shared_buffers') + blocks
            - sum(blocks) OVER (ORDER BY fork = 'main', relkind <> 'i', blocks, oid, fork) AS room
        FROM forks WHERE blocks > 0
    )
    SELECT coalesce(bool_and(blocks <= room), true),
        sum(pg_temp.prewarm(oid, 'buffer', fork, 0, least(blocks, room)::int8 - 1)) FILTER (WHERE room > 0)
    FROM placed
"""


def warm_caches(sides: Sequence[Side]) -> CacheState:
    """Warm every side's cache, or none if any server lacks pg_prewarm. Return what the caches now hold."""
    with ExitStack() as stack:
        connections = []
        for side in sides:
            with failures_of(side):
                connections.append(own_connection(side))
                stack.callback(connections[-1].close)
                try:
                    connections[-1].execute(_DEFINE)
                except psycopg.errors.UndefinedFile:
                    return "cold"
        fits = []
        for side, connection in zip(sides, connections, strict=True):
            with failures_of(side):
                fits.append(connection.execute(_PREWARM).fetchall()[0][0])
    return "all data" if all(fits) else "full"
