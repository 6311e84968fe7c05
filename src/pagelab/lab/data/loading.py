"""Fill a cluster with a workload's data, and leave it ready to be copied for each round."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psycopg
from psycopg import sql

from pagelab.base.files import remove_tree
from pagelab.base.processes import last_lines, run_program
from pagelab.errors import Refused, ServerFailed, did_you_mean
from pagelab.lab.data.setup.errors import failure_of
from pagelab.lab.data.setup.file import SetupFile
from pagelab.lab.data.setup.prerequisites import Prerequisites, demote_roles
from pagelab.lab.data.setup.run import SEED, rehearse_dump, run_setup_file
from pagelab.lab.load.sql_errors import run_setup_statements
from pagelab.lab.study.settings import QUIET, SUPERUSER
from pagelab.lab.study.tpch import load_tables
from pagelab.lab.study.workload import Dataset
from pagelab.server import Connection, Server
from pagelab.storage import FIRST_USER_OID

_WHILE_LOADING = {
    "allow_in_place_tablespaces": "on",
    "fsync": "off",
    "lc_messages": "C",
    "wal_recycle": "off",
}
# A client's options override what ALTER DATABASE and ALTER ROLE have set.
_UNRESTRICTED_OPTIONS = (
    "-c default_transaction_read_only=off -c statement_timeout=0 -c idle_session_timeout=0 -c role=none"
)
_SECURE_OPTIONS = f"{_UNRESTRICTED_OPTIONS} -c search_path="
_EXIT_SECONDS, _POLL_SECONDS = 5, 0.005
_USER_RELATIONS = f"c.oid >= {FIRST_USER_OID} AND c.relpersistence <> 't'"
# This also runs in a workload's session, whose search_path is the user's, so every name is qualified.
_OTHER_SESSIONS = """
    SELECT pg_catalog.count(*) FROM pg_catalog.pg_stat_activity
    WHERE backend_type OPERATOR(pg_catalog.=) 'client backend'
        AND pid OPERATOR(pg_catalog.<>) pg_catalog.pg_backend_pid()
"""
_CATALOG_DIGEST = """
    SELECT md5(string_agg(part, ',' ORDER BY part)) FROM (
        SELECT oid || prosrc FROM pg_proc WHERE oid < 10000
        UNION ALL SELECT attrelid || attname || atttypid FROM pg_attribute WHERE attrelid < 10000
    ) parts (part)
"""


@dataclass(frozen=True)
class Setup:
    """A setup file, with the prerequisites that attempts to load it have revealed."""

    file: SetupFile
    prerequisites: Prerequisites = field(default_factory=Prerequisites)


@dataclass(frozen=True)
class Contents:
    database: str
    catalog_digest: str
    relation_files: list[str]


def load_dataset(
    dataset: Dataset,
    bindir: Path,
    directory: Path,
    settings: dict[str, str],
    setup: Setup | None,
    make_cluster: Callable[[Path], None],
) -> Contents:
    """Load the data into the cluster that `make_cluster` creates in `directory`, anew for each attempt."""
    server = Server(bindir, directory, QUIET | settings | _WHILE_LOADING, superuser=SUPERUSER)
    try:
        contents = None
        while contents is None:
            remove_tree(directory)
            make_cluster(directory)
            with server:
                contents = _load(dataset, server, setup)
        if dataset.then_crash_after:
            with server, server.connect(contents.database) as connection:
                run_setup_statements(connection, dataset.then_crash_after)
                # This flushes the WAL, whatever synchronous_commit says.
                connection.execute("SELECT pg_catalog.pg_switch_wal()")
                server.stop(immediate=True)
    except psycopg.Error as error:
        message, _, rest = str(error).partition("\n")
        # Only the log can tell why a connection was lost. Otherwise it would repeat the error.
        detail = rest if error.sqlstate else last_lines(server.log(), 6)
        raise ServerFailed(f"the setup failed: {message}", detail=detail) from None
    return contents


def wait_until_alone(connection: Connection) -> None:
    """Wait for other sessions to exit and report their statistics, shortly after their clients do."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while connection.execute(_OTHER_SESSIONS).fetchone() != (0,) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _connect_safely(
    server: Server, database: str = "template1", options: str = _SECURE_OPTIONS
) -> Connection:
    """Connect so that nothing the user loaded, such as an operator or a database's settings, takes effect."""
    return server.connect(database, options)


def _load(dataset: Dataset, server: Server, setup: Setup | None) -> Contents | None:
    """Load the data, or return None if a new prerequisite was found and a new cluster is needed."""
    database = _choose_database(server, dataset.database) if dataset.cluster else "postgres"
    with server.connect(database) as connection:
        if dataset.generator == "pgbench":
            scale = str(max(round(dataset.scale), 1))
            run_program([server.bindir / "pgbench", "-iq", "-s", scale, server.conninfo()], server.account)
        elif dataset.generator == "tpch":
            load_tables(connection, dataset.scale)
        connection.execute(SEED)
        run_setup_statements(connection, dataset.setup)
    if setup:
        # A schema-only pass spoils its cluster, and copying the user's cluster again can take long.
        if not _attempt(setup, server, database, may_rehearse=not dataset.cluster):
            return None
        database = database if dataset.cluster else _choose_database(server, dataset.database)

    if dataset.settle and (setup or not dataset.cluster):
        _vacuum_and_analyze(server, database)
    with _connect_safely(server, database) as connection:
        files = connection.execute(
            f"SELECT pg_relation_filepath(c.oid) FROM pg_class c WHERE {_USER_RELATIONS} AND relfilenode <> 0"
            " ORDER BY c.oid"
        ).fetchall()
        [(digest,)] = connection.execute(_CATALOG_DIGEST).fetchall()
    return Contents(database, digest, [path for (path,) in files])


def _attempt(setup: Setup, server: Server, database: str, *, may_rehearse: bool) -> bool:
    """Return whether the file is loaded. A False means that a new prerequisite was found, so retries end."""
    file, prerequisites = setup.file, setup.prerequisites
    with _connect_safely(server) as connection:
        temporary_superusers = prerequisites.provide(connection, file)
    if file.is_dump and may_rehearse and not prerequisites.is_rehearsed:
        errors = rehearse_dump(file, server, database)
        # While a role is missing, an object may be absent only because the statement that makes it failed.
        if not prerequisites.learn_objects(errors, file):
            prerequisites.learn_skips(errors, file)
            prerequisites.is_rehearsed = True
        return False
    if errors := run_setup_file(file, server, database, prerequisites.skipped):
        if prerequisites.learn_objects(errors, file) or prerequisites.learn_skips(errors, file):
            return False
        raise failure_of(prerequisites.root_cause(errors[0]), file)
    with _connect_safely(server) as connection:
        demote_roles(connection, temporary_superusers)
    return True


def _choose_database(server: Server, wanted: str) -> str:
    with _connect_safely(server) as connection:
        query = "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate ORDER BY 1"
        names = [name for (name,) in connection.execute(query)]
    candidates = [wanted] if wanted else [name for name in names if name != "postgres"] or names
    if len(candidates) != 1 or candidates[0] not in names:
        raise Refused(
            f'the data has no database "{wanted}"' if wanted else "it is not clear which database to measure",
            detail=f"Its databases are: {', '.join(names)}.",
            hint=did_you_mean(wanted, names) + "Choose one with --database.",
        )
    return str(candidates[0])


def _vacuum_and_analyze(server: Server, database: str) -> None:
    """Do autovacuum's work, but keep dead tuples: a workload may exist to measure them."""
    with _connect_safely(server, database) as connection:
        wait_until_alone(connection)
        tables = connection.execute(
            "SELECT n.nspname, c.relname, pg_stat_get_dead_tuples(c.oid) = 0,"
            " pg_stat_get_last_analyze_time(c.oid) IS NULL"
            " FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
            f" WHERE {_USER_RELATIONS} AND c.relkind IN ('r', 'm', 'p') AND c.relispopulated ORDER BY c.oid"
        ).fetchall()
    # These commands look nothing up by search_path, but before 17 the functions in a user's indexes may.
    with _connect_safely(server, database, _UNRESTRICTED_OPTIONS) as connection:
        for schema, name, has_no_dead_tuples, needs_statistics in tables:
            if has_no_dead_tuples:
                connection.execute(sql.SQL("VACUUM (FREEZE) {}").format(sql.Identifier(schema, name)))
            if needs_statistics:
                connection.execute(sql.SQL("ANALYZE {}").format(sql.Identifier(schema, name)))
    # Otherwise the first reader of a catalog page would prune it, and look like a writer.
    catalogs = "pg_attribute, pg_class, pg_constraint, pg_depend, pg_index, pg_proc, pg_statistic, pg_type"
    with _connect_safely(server, database) as connection:
        connection.execute(f"VACUUM (FREEZE) {catalogs}")
