"""Runs the new server on the new cluster so that nothing but pagelab's own statements happens in it.

Single-user mode gives that by itself, and needs no login. Several jobs at once need a postmaster, which is
held to the same: its socket is private, its settings allow no background job, and the catalogs are changed
for as long as it runs, so that a login works as in single-user mode and no event trigger fires.

Binary-upgrade mode would not do: it leaves event triggers on, and changes how REINDEX works.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pagelab.base.processes import memory_limiter
from pagelab.base.units import GB, KB, MB
from pagelab.convert.finish.client_settings import without_owned
from pagelab.convert.finish.jobs import Job, run_in_turn, run_side_by_side
from pagelab.convert.finish.sessions import Sessions
from pagelab.convert.new_cluster.staging import Staging
from pagelab.convert.old_cluster.relations import ALL
from pagelab.convert.plan import Plan
from pagelab.convert.results import Finding
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.majors import major_version
from pagelab.server import SESSION_SETTINGS, Server, Session, SingleUser, from_hex, hex_of, wal_room
from pagelab.storage import Database, encode_name, thread_count

RunJobs = Callable[[list[Job]], Iterator[Finding]]

_FIRST_SUPERUSER = 10
_MOST_SETTING_KB = 2**31 - 1
_LEAST_WORK_MEM_BYTES = MB
_BUFFERS_MB, _MOST_BUFFERS_MB = 32, 128
_RECORDED_IN_CONTROL = ("wal_level", "max_wal_senders", "wal_log_hints")
_WITHOUT_STANDBYS = {"wal_level": "minimal", "max_wal_senders": 0}  # Rebuilds then write no WAL.
# Even with autovacuum off, a postmaster starts it for a database that is older than these settings allow.
_MOST_FREEZE_AGE = 2_000_000_000
_FREEZE_AGE_MARGIN = 100_000_000  # The jobs take transaction ids too.
_WITHOUT_BACKGROUND_JOBS = {
    "archive_mode": "off",
    "autovacuum": "off",
    "autovacuum_freeze_max_age": _MOST_FREEZE_AGE,
    "autovacuum_multixact_freeze_max_age": _MOST_FREEZE_AGE,
    "max_logical_replication_workers": 0,
    "max_worker_processes": 0,
    "restart_after_crash": "off",
}
_DEFAULT_CONNECTIONS = 100  # The size of the lock table follows from this.
_BYTES_BEYOND_WORK_MEM = GB
_CACHED_BYTES_PER_RELATION = 64 * KB


def most_session_bytes(plan: Plan) -> int:
    """Return the bound on a session's memory. Without one, an endless GiST split takes all the machine's."""
    caches = _CACHED_BYTES_PER_RELATION * max(len(schema.relations) for schema in plan.old.schemas)
    return 2 * plan.request.work_mem_bytes + _BYTES_BEYOND_WORK_MEM + caches


def worker_count(plan: Plan, jobs: int) -> int:
    """Return how many sessions work at once. They share --work-mem."""
    control = plan.old.directory.control
    # Only a cluster with commit timestamps keeps its old horizon.
    age = (control.next_full_xid - control.oldest_xid) % 2**32 if control.has_commit_timestamps else 0
    if age > _MOST_FREEZE_AGE - _FREEZE_AGE_MARGIN:
        return 1
    most = min(thread_count(plan.request.jobs), plan.request.work_mem_bytes // _LEAST_WORK_MEM_BYTES)
    return max(min(most, jobs), 1)


class Servers:
    """Starts the new server in either way. Call `clean_up` after its last start."""

    def __init__(self, plan: Plan, staging: Staging, configured: Mapping[str, str]) -> None:
        self._plan, self._directory, self._bindir = plan, staging.path, plan.new_server.install.bindir
        # A setting may hold a secret, so none is an argument.
        self._config_file = staging.path / "finishing.conf"
        staging.ownership.write(self._config_file, os.fsencode(settings_text(without_owned(configured))))
        # The last start leaves these in pg_control, where a standby made from a cold copy reads them.
        self._own_wal = {name: configured[name] for name in _RECORDED_IN_CONTROL if name in configured}
        self._limiter = memory_limiter(most_session_bytes(plan))

    def clean_up(self) -> None:
        self._config_file.unlink()
        Path(self._directory, "postmaster.opts").unlink(missing_ok=True)

    def alone(self) -> Sessions:
        """Return single-user sessions that leave the cluster's own WAL settings in pg_control."""
        return Sessions(functools.partial(self._single_user, self._own_wal))

    @contextmanager
    def running_jobs(self, workers: int, databases: Collection[Database]) -> Iterator[RunJobs]:
        """Yield a function that runs jobs in these databases. After an error, the cluster is of no use."""
        last = self._plan.old.schemas[0].database
        if workers == 1:
            with Sessions(functools.partial(self._single_user, _WITHOUT_STANDBYS)) as sessions:
                yield functools.partial(run_in_turn, sessions)
            undo: list[str] = []
        else:
            with self._single_user(self._own_wal, last) as session:
                superuser, undo = _allow_logins(session, databases)
            with self._postmaster(workers, superuser, databases) as run:
                yield run
        with self._single_user(self._own_wal, last) as session:
            for statement in undo:
                session.run(statement)

    @contextmanager
    def _postmaster(self, workers: int, superuser: str, databases: Collection[Database]) -> Iterator[RunJobs]:
        from pagelab.server import SocketSession  # It loads psycopg, which most conversions do not need.

        settings = {**self._settings(workers), **_WITHOUT_STANDBYS, **_WITHOUT_BACKGROUND_JOBS}
        # A session that was closed can hold its place for a moment.
        settings |= {"max_connections": _DEFAULT_CONNECTIONS + 2 * workers, **SESSION_SETTINGS}
        if major_version(self._plan.new_server.install.major).has_login_triggers:
            settings["event_triggers"] = "off"
        server = Server(self._bindir, self._directory, settings)
        server.wrapper = self._limiter

        def connect(database: Database) -> SocketSession:
            return SocketSession(server, superuser, _name_of(database))

        # After an error or Ctrl-C the server stops first. That ends the statements that the threads wait for.
        with ExitStack() as sessions, ThreadPoolExecutor(workers, "pagelab-finish") as threads, server:
            undo = {}
            for database in filter(self._has_event_triggers, databases):
                with connect(database) as session:
                    undo[database] = _disable_event_triggers(session)
            pool = [sessions.enter_context(Sessions(connect)) for _ in range(workers)]
            yield functools.partial(run_side_by_side, threads, pool)
            sessions.close()
            for database, statements in undo.items():
                with connect(database) as session:
                    for statement in statements:
                        session.run(statement)

    def _has_event_triggers(self, database: Database) -> bool:
        [schema] = (one for one in self._plan.old.schemas if one.database == database)
        return any(schema.rows.select("pg_event_trigger", "oid"))

    def _single_user(self, wal: Mapping[str, object], database: Database) -> SingleUser:
        settings = {**self._settings(1), **wal}
        return SingleUser(self._bindir, self._directory, _name_of(database), settings, wrapper=self._limiter)

    def _settings(self, workers: int) -> dict[str, object]:
        control, work_mem_bytes = self._plan.old.directory.control, self._plan.request.work_mem_bytes
        return {
            "config_file": self._config_file,
            "shared_buffers": f"{min(_BUFFERS_MB * workers, _MOST_BUFFERS_MB)}MB",
            "maintenance_work_mem": f"{min(work_mem_bytes // workers // KB, _MOST_SETTING_KB)}kB",
            "track_commit_timestamp": control.has_commit_timestamps,  # Off would delete the timestamps.
            **wal_room(control),
        }


def _allow_logins(session: Session, databases: Collection[Database]) -> tuple[str, list[str]]:
    """Let the first superuser log in as in single-user mode. Return its name, and SQL that undoes it.

    Connection limits do not apply to a superuser.
    """
    of_role, undo = f"WHERE oid = {_FIRST_SUPERUSER}", []
    [[name]] = session.run(f"SELECT {hex_of('rolname')} FROM pg_authid {of_role}")
    for flag in ("rolcanlogin", "rolsuper"):
        if session.run(f"UPDATE pg_authid SET {flag} = true {of_role} AND NOT {flag} RETURNING 1"):
            undo.append(f"UPDATE pg_authid SET {flag} = false {of_role}")
    oids = ", ".join(f"'{database.oid}'" for database in databases)
    for [oid] in session.run(
        f"UPDATE pg_database SET datallowconn = true WHERE oid IN ({oids}) AND NOT datallowconn RETURNING oid"
    ):
        undo.append(f"UPDATE pg_database SET datallowconn = false WHERE oid = '{oid}'")
    # The login must get no stored settings, so they are filed under OIDs that no role can have.
    for role in (ALL, _FIRST_SUPERUSER):
        move = "UPDATE pg_db_role_setting SET setrole = {} WHERE setrole = {}"
        session.run(move.format(role + 1, role))
        undo.append(move.format(role, role + 1))
    return from_hex(name), undo


def _disable_event_triggers(session: Session) -> list[str]:
    """Return the statements that enable them again. Before PostgreSQL 17 no setting turns them all off."""
    states = session.run("SELECT oid, evtenabled FROM pg_event_trigger")
    session.run("UPDATE pg_event_trigger SET evtenabled = 'D'")
    return [f"UPDATE pg_event_trigger SET evtenabled = '{was}' WHERE oid = '{oid}'" for oid, was in states]


def _name_of(database: Database) -> str:
    return os.fsdecode(encode_name(database.name))
