"""Fill a cluster with a workload's data, and leave it ready to be copied for each round."""

import time
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import sql

from pagelab.errors import Refused, ServerFailed, did_you_mean
from pagelab.lab.settings import QUIET, SUPERUSER
from pagelab.lab.setup_file import run_setup_file
from pagelab.lab.tpch import load_tables
from pagelab.lab.workload import Dataset
from pagelab.postgres.processes import last_lines, run_program
from pagelab.postgres.server import Connection, Server
from pagelab.storage.relation import FIRST_USER_OID

_WHILE_LOADING = {"allow_in_place_tablespaces": "on", "fsync": "off", "wal_recycle": "off"}
_LEAVING_SECONDS, _POLL_SECONDS = 5, 0.005
_USER_RELATIONS = f"c.oid >= {FIRST_USER_OID} AND c.relpersistence <> 't'"
_OTHER_SESSIONS = """
    SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""
_CATALOG_DIGEST = """
    SELECT md5(string_agg(part, ',' ORDER BY part)) FROM (
        SELECT oid || prosrc FROM pg_proc WHERE oid < 10000
        UNION ALL SELECT attrelid || attname || atttypid FROM pg_attribute WHERE attrelid < 10000
    ) parts (part)
"""


@dataclass(frozen=True)
class Contents:
    database: str
    catalog_digest: str
    relation_files: list[str]


def load_dataset(
    dataset: Dataset, bindir: Path, directory: Path, settings: dict[str, str], setup: Path | None
) -> Contents:
    """`setup` is the dataset's setup file in a form that psql reads."""
    server = Server(bindir, directory, QUIET | settings | _WHILE_LOADING, superuser=SUPERUSER)
    try:
        with server:
            contents = _load(dataset, server, setup)
        if dataset.then_crash_after:
            with server, server.connect(contents.database) as connection:
                for statement in dataset.then_crash_after:
                    connection.execute(statement.encode())
                connection.execute("SELECT pg_switch_wal()")  # Flushes it, whatever synchronous_commit says.
                server.stop(immediate=True)
    except psycopg.Error as error:
        message = f"the setup failed: {str(error).splitlines()[0]}"
        raise ServerFailed(message, detail=last_lines(server.log(), 6)) from None
    return contents


def wait_until_alone(connection: Connection) -> None:
    """Other sessions report their statistics as they end, which is a moment after their clients do."""
    deadline = time.monotonic() + _LEAVING_SECONDS
    while connection.execute(_OTHER_SESSIONS).fetchone() != (0,) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _load(dataset: Dataset, server: Server, setup: Path | None) -> Contents:
    database = _choose_database(server, dataset.database) if dataset.cluster else "postgres"
    with server.connect(database) as connection:
        if dataset.generator == "pgbench":
            scale = str(max(round(dataset.scale), 1))
            run_program([server.bindir / "pgbench", "-iq", "-s", scale, server.conninfo()], server.account)
        elif dataset.generator == "tpch":
            load_tables(connection, dataset.scale)
        connection.execute("SELECT setseed(0)")
        for statement in dataset.setup:
            connection.execute(statement.encode())
    if setup:
        run_setup_file(setup, server, database)
        database = database if dataset.cluster else _choose_database(server, dataset.database)

    with server.connect(database) as connection:
        if dataset.settle and (setup or not dataset.cluster):
            _settle(connection)
        files = connection.execute(
            f"SELECT pg_relation_filepath(c.oid) FROM pg_class c WHERE {_USER_RELATIONS} AND relfilenode <> 0"
            " ORDER BY c.oid"
        ).fetchall()
        [(digest,)] = connection.execute(_CATALOG_DIGEST).fetchall()
    return Contents(database, digest, [path for (path,) in files])


def _choose_database(server: Server, wanted: str) -> str:
    with server.connect("template1") as connection:
        query = "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate ORDER BY 1"
        names = [name for (name,) in connection.execute(query)]
    candidates = [wanted] if wanted else [name for name in names if name != "postgres"] or names
    if len(candidates) != 1 or candidates[0] not in names:
        raise Refused(
            f'the data has no database "{wanted}"' if wanted else "it is not clear which database to measure",
            detail=f"There are: {', '.join(names)}.",
            hint=did_you_mean(wanted, names) + "Choose one with --database.",
        )
    return str(candidates[0])


def _settle(connection: Connection) -> None:
    """Do what autovacuum would have. Tables with dead rows keep them: they may be the point."""
    wait_until_alone(connection)
    tables = connection.execute(
        "SELECT n.nspname, c.relname, pg_stat_get_dead_tuples(c.oid) = 0,"
        " pg_stat_get_last_analyze_time(c.oid) IS NULL"
        " FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
        f" WHERE {_USER_RELATIONS} AND c.relkind IN ('r', 'm', 'p') AND c.relispopulated ORDER BY c.oid"
    ).fetchall()
    for schema, name, is_clean, needs_statistics in tables:
        for command in ["VACUUM (FREEZE) {}"] * is_clean + ["ANALYZE {}"] * needs_statistics:
            connection.execute(sql.SQL(command).format(sql.Identifier(schema, name)))
    # Else the first reader of a catalog page would prune it, and look like a writer.
    catalogs = "pg_attribute, pg_class, pg_constraint, pg_depend, pg_index, pg_proc, pg_statistic, pg_type"
    connection.execute(f"VACUUM (FREEZE) {catalogs}")
