"""The new server's steps, in order. It works alone, in single-user mode, on one database after another."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from pagelab.base.units import KB
from pagelab.convert.finish import catalogs
from pagelab.convert.finish.client_settings import Clients, without_owned
from pagelab.convert.finish.failures import FinishingFailed, blocker_for, require_lasting
from pagelab.convert.finish.indexes import IndexWork
from pagelab.convert.finish.sessions import Sessions
from pagelab.convert.finish.verify import verify_database
from pagelab.convert.new_cluster.staging import Staging
from pagelab.convert.old_cluster.relations import DatabaseSchema
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.plan import Plan
from pagelab.convert.results import Finding
from pagelab.errors import ServerFailed
from pagelab.pgdata.config_files import settings_text
from pagelab.progress import Step, report_progress
from pagelab.server import StatementFailed, wal_room

_Steps = Callable[[IndexWork], Iterable[Finding]]

_MOST_SETTING_KB = 2**31 - 1
_WITHOUT_STANDBYS = {"wal_level": "minimal", "max_wal_senders": 0}  # Rebuilds then write no WAL.
_RECORDED_IN_CONTROL = ("wal_level", "max_wal_senders", "wal_log_hints")


def finish_cluster(plan: Plan, staging: Staging, log: RelationLog) -> Iterator[Finding]:
    """Yield a blocker for each step that fails. Even with nothing to do, the server opens each database."""
    configured, control = plan.configuration.settings_in(staging.path), plan.old.directory.control
    config_file = staging.path / "finishing.conf"  # A setting may hold a secret, so none is an argument.
    staging.ownership.write(config_file, os.fsencode(settings_text(without_owned(configured))))
    options: dict[str, object] = {
        "config_file": config_file,
        "shared_buffers": "32MB",
        "maintenance_work_mem": f"{min(plan.request.work_mem_bytes // KB, _MOST_SETTING_KB)}kB",
        "track_commit_timestamp": control.has_commit_timestamps,  # Off would delete the timestamps.
        **wal_room(control),
    }

    def in_database(schema: DatabaseSchema, wal: Mapping[str, object], steps: _Steps) -> Iterator[Finding]:
        name, bindir = schema.database.name, plan.new_server.install.bindir
        try:
            with Sessions(bindir, staging.path, schema.database, {**options, **wal}) as sessions:
                yield from steps(IndexWork(plan, schema, log, sessions, Clients(schema, configured)))
        except FinishingFailed:
            raise
        except ServerFailed as error:
            require_lasting(error, f'finish database "{name}"')
            hint = "Mend the cause on the old server, or in the new build."
            yield Finding(
                "database", f'the new server cannot work in database "{name}"', error.detail, hint, name
            )

    for schema in plan.old.schemas:
        report_progress(Step(f'Finishing database "{schema.database.name}"'))
        yield from in_database(schema, _WITHOUT_STANDBYS, _finish_database)
    # The last start leaves its WAL settings in pg_control, where a standby made from a cold copy reads them.
    as_configured = {name: configured[name] for name in _RECORDED_IN_CONTROL if name in configured}
    yield from in_database(plan.old.schemas[0], as_configured, _finish_shared_catalogs)
    config_file.unlink()


def _finish_database(work: IndexWork) -> Iterator[Finding]:
    server = work.sessions.of(work.clients.anyone)
    catalogs.adjust_function_settings(server, work.schema, work.plan.units)
    for table, options in catalogs.tables_to_alter(work.plan, work.schema):
        try:
            catalogs.alter_table(server, table, options)
        except StatementFailed as error:
            hint = "Mend its definition on the old server."
            yield blocker_for(error, table, "definition", "cannot be adapted to the new block size", hint)
    has_failed = False
    for blocker in work.run():
        has_failed = True
        yield blocker
    if work.plan.request.verify and not has_failed:
        verify_database(work)


def _finish_shared_catalogs(work: IndexWork) -> list[Finding]:
    catalogs.adjust_shared_catalogs(work.sessions.of(work.clients.anyone), work.schema, work.plan.units)
    return []
