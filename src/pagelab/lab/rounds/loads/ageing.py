"""Age a load's data before its rounds under --steady.

Freshly loaded pages are full, so the first update on each moves a row and writes to every index. That ends
only when the load has been over the table a few times, which takes far longer than a round can warm up. So
the load runs once beforehand, untimed and without waiting for the disk, and every round starts from the
result. All sides run the same number of transactions.
"""

import random
import time
from dataclasses import replace
from typing import NamedTuple

from pagelab.lab.load.side import Side
from pagelab.lab.meters.counters import flush_statistics
from pagelab.lab.rounds.loads.server_watch import own_connection
from pagelab.lab.rounds.server_group import Job, ServerGroup, failures_of
from pagelab.lab.runs.facts import Survey
from pagelab.progress import Step, report_progress
from pagelab.storage import FIRST_USER_OID

_CHANGES_FOR_EACH_PAGE = 3  # Random updates have then reached 95% of the pages.
_FIRST_SEED = 1 << 32  # No round has such a seed, so none repeats these transactions.
_WHILE_AGEING = {"fsync": "off", "full_page_writes": "off", "wal_recycle": "off"}
# Of the tables that take a notable share of the updates and deletes, this finds the least worn.
_LEAST_CHANGES_FOR_EACH_PAGE = f"""
    WITH tables AS (
        SELECT oid,
            pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid) - coalesce(before, 0) AS changes
        FROM pg_class LEFT JOIN unnest(%s::oid[], %s::int8[]) AS earlier (oid, before) USING (oid)
        WHERE oid >= {FIRST_USER_OID} AND relkind = 'r'
    )
    SELECT min(changes / greatest(pg_relation_size(oid) / current_setting('block_size')::float8, 1))
    FROM tables WHERE changes > (SELECT 0.05 * sum(changes) FROM tables)
"""
_CHANGES_SO_FAR = f"""
    SELECT array_agg(oid), array_agg(pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid))
    FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind = 'r'
"""


class AgedJob(NamedTuple):
    job: Job
    warnings: list[str]


def age_data(servers: ServerGroup, job: Job, survey: Survey, limit_seconds: float) -> AgedJob:
    """Return the job with aged data. Sides that can share their data share the baseline's aged copy.

    If each aged its own, a chance difference between the copies would be in every round, and look certain.
    """
    quick = [
        {name: value for name, value in settings.items() if name != "debug_io_direct"} | _WHILE_AGEING
        for settings in job.settings
    ]
    only = 0 if survey.can_rotate else None
    with servers.running(replace(job, settings=quick), random.Random(0), writes=False, only=only) as sides:
        transactions, share = _run_until_worn(sides, limit_seconds)
    templates = [
        replace(template, directory=servers.keep_copy(side))
        for side, template in zip(sides, job.templates, strict=False)
    ]
    warning = (
        f"There was time to age the data by only {transactions:,} transactions, {share:.0%} of what its size "
        "needs. Many updates are then the first on their page, which costs more than later ones."
    )
    aged = replace(job, templates=templates * len(job.templates) if survey.can_rotate else templates)
    return AgedJob(aged, [warning] if share < 1 else [])


def _run_until_worn(sides: list[Side], limit_seconds: float) -> tuple[int, float]:
    """Return how many transactions each side ran, and what share of the wanted wear they caused."""
    workload = sides[0].client.workload
    before = [_query(side, _CHANGES_SO_FAR) for side in sides]
    started, done, step, share = time.monotonic(), 0, workload.transactions, 0.0
    while share < 1 and step > 0:
        report_progress(Step(f"Ageing the data of {workload.label}", share, 1))
        step_started = time.monotonic()
        for side in sides:
            with failures_of(side):
                side.client.run_transactions(step, _FIRST_SEED + done)
        done += step
        wear = [
            _query(side, _LEAST_CHANGES_FOR_EACH_PAGE, earlier)[0]
            for side, earlier in zip(sides, before, strict=True)
        ]
        share = min((each / _CHANGES_FOR_EACH_PAGE for each in wear if each is not None), default=1)
        seconds_left = limit_seconds - (time.monotonic() - started)
        affordable = int(step * seconds_left / (time.monotonic() - step_started))
        step = min(4 * done, affordable, round(done * (1.05 / share - 1)) + 1)
    return done * workload.clients, share


def _query(side: Side, query: str, values: tuple[object, ...] | None = None) -> tuple[float | None, ...]:
    with failures_of(side), own_connection(side) as connection:
        flush_statistics(connection)
        return connection.execute(query, values).fetchall()[0]
