"""The manual's publication must never make a write fail on the old server."""

import re

import psycopg
import pytest

from pagelab.server.private_server import Server, create_private_cluster
from support import REPOSITORY


def test_the_publication_waits_for_a_replica_identity(bindir, scratch):
    section = (REPOSITORY / "docs/convert.md").read_text().partition("## With less downtime")[2]
    publish = re.search(r"```sql\n(.*?)```", section, re.DOTALL)[1]
    create_private_cluster(bindir("8k"), scratch / "old")
    with (
        Server(bindir("8k"), scratch / "old", {"wal_level": "logical"}) as server,
        server.connect() as connection,
    ):
        connection.execute('CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE "Events" AS SELECT 1 AS n')
        with pytest.raises(psycopg.Error, match='no replica identity: "Events"'):
            connection.execute(publish)
        connection.execute('ALTER TABLE "Events" REPLICA IDENTITY FULL')
        connection.execute(publish)
        connection.execute("CREATE TABLE later AS SELECT 1 AS n")
        connection.execute('UPDATE later SET n = 2; UPDATE "Events" SET n = 2')
        published = connection.execute("SELECT tablename FROM pg_publication_tables ORDER BY 1").fetchall()
    assert published == [("Events",), ("keyed",)]
