"""The new server's steps, in order: the quick ones in each database, then the rebuilds, then the checks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pagelab.convert.finish import catalogs
from pagelab.convert.finish.client_settings import Clients
from pagelab.convert.finish.failures import FinishingFailed, blocker_for, blocker_in, failure_to
from pagelab.convert.finish.indexes import IndexWork
from pagelab.convert.finish.jobs import Job
from pagelab.convert.finish.servers import Servers, worker_count
from pagelab.convert.finish.verify import verification_jobs
from pagelab.convert.new_cluster.staging import Staging
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.plan import Plan
from pagelab.convert.results import Finding
from pagelab.errors import ServerFailed
from pagelab.progress import Step, report_progress
from pagelab.server import StatementFailed
from pagelab.storage import Database


@dataclass
class Finishing:
    """The jobs that the quick steps have left, and where the time went."""

    rebuilds: list[Job] = field(default_factory=list)
    checks: list[Job] = field(default_factory=list)
    failed: set[Database] = field(default_factory=set)
    seconds_outside_jobs: float = 0


def finish_cluster(plan: Plan, staging: Staging, log: RelationLog, finishing: Finishing) -> Iterator[Finding]:
    """Yield a blocker for each step that fails. Even with nothing to do, the server opens each database."""
    configured, started = plan.configuration.settings_in(staging.path), time.monotonic()
    servers = Servers(plan, staging, configured)
    for schema in plan.old.schemas:
        report_progress(Step(f'Finishing database "{schema.database.name}"'))
        try:
            with servers.alone() as sessions:
                work = IndexWork(plan, schema, log, sessions, Clients(schema, configured))
                yield from _quick_steps(work, finishing)
        except ServerFailed as error:
            finishing.failed.add(schema.database)
            yield blocker_in(schema.database, error)
    try:
        yield from _long_steps(plan, servers, finishing)
    except FinishingFailed:
        raise
    except ServerFailed as error:
        raise failure_to("rebuild or verify", error) from None
    servers.clean_up()
    finishing.seconds_outside_jobs += time.monotonic() - started


def _quick_steps(work: IndexWork, finishing: Finishing) -> Iterator[Finding]:
    plan, schema, server = work.plan, work.schema, work.sessions.of(work.clients.anyone)
    if schema is plan.old.schemas[0]:
        catalogs.adjust_shared_catalogs(server, schema, plan.units)
    catalogs.adjust_function_settings(server, schema, plan.units)
    catalogs.scale_brin_ranges(server, plan, schema)
    for table, options in catalogs.tables_to_alter(plan, schema):
        try:
            catalogs.alter_table(server, table, options)
        except StatementFailed as error:
            hint = "Mend its definition on the old server."
            yield blocker_for(error, table, "definition", "cannot be adapted to the new block size", hint)
    rebuilds: list[Job] = []
    blockers = 0
    for blocker in work.prepare(rebuilds):
        blockers += 1
        yield blocker
    if plan.request.verify and not blockers:
        finishing.checks += verification_jobs(work)
    finishing.rebuilds += rebuilds


def _long_steps(plan: Plan, servers: Servers, finishing: Finishing) -> Iterator[Finding]:
    rebuilds, checks = (
        [job for job in jobs if job.client.database not in finishing.failed]
        for jobs in (finishing.rebuilds, finishing.checks)
    )
    if not (databases := {job.client.database for job in [*rebuilds, *checks]}):
        return
    with servers.running_jobs(worker_count(plan, max(len(rebuilds), len(checks))), databases) as run:
        started, blocked = time.monotonic(), set()
        for blocker in run(rebuilds):
            blocked.add(blocker.database)
            yield blocker
        yield from run([job for job in checks if job.client.database.name not in blocked])
        finishing.seconds_outside_jobs -= time.monotonic() - started
