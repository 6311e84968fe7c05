"""Compares the published tables of a database.

A subscription cannot be stopped at a given commit. So it is stopped anywhere, for a moment, and both sides
take a snapshot. The few commits by which the leader's is ahead are read from the slot, and their effect is
added to the follower's digests. Nothing on the leader waits.
"""

from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from pagelab.errors import ServerFailed
from pagelab.move.carry.lookalikes import tables_with_lookalikes
from pagelab.move.comparison.on_paper import effect_of
from pagelab.move.comparison.pending import Change, UnusablePoint, pending_changes
from pagelab.move.replication import subscription
from pagelab.move.replication.lag import catch_up, write_mark
from pagelab.move.sides import Sides, wait_for
from pagelab.move.snapshots import Digest, Snapshot, StoredTable, snapshot_in, stored_tables
from pagelab.progress import Step, report_progress

_ATTEMPTS = 10
_SMALL_LAG_SECONDS = 1


@dataclass
class Comparison:
    rows: int = 0
    equal_tables: list[int] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # It has a sentence for each table.


def compare_rows(sides: Sides, database: str, patience_seconds: float) -> Comparison:
    leader, result = sides.leader.session(database), Comparison()
    waiting = {table.oid for table in stored_tables(leader) if table.is_published}
    mendable = {table.oid for table in tables_with_lookalikes(leader)}
    for _ in range(_ATTEMPTS):
        if not waiting:
            break
        catch_up(sides, _SMALL_LAG_SECONDS, patience_seconds, [database])
        with suppress(UnusablePoint), closing(_digests(sides, database, waiting)) as digests:
            for table, wanted, found in digests:
                waiting.remove(table.oid)
                result.rows += wanted.rows
                where = f'Table {table.name} in database "{database}"'
                if found == wanted:
                    result.equal_tables.append(table.oid)
                elif found.rows != wanted.rows:
                    result.differences.append(
                        f"{where} has a row count of {found.rows:,}, not {wanted.rows:,}."
                    )
                elif table.oid not in mendable:
                    result.differences.append(f"{where} has other values.")
    if waiting:
        name = leader.value("SELECT %s::oid::regclass::text", min(waiting))
        raise ServerFailed(
            f'table {name} in database "{database}" could not be compared',
            detail=f"In each of {_ATTEMPTS} attempts, a TRUNCATE or a very large transaction came between.",
            hint="Try again at a quieter time, or pass --skip-comparison.",
        )
    return result


def _digests(
    sides: Sides, database: str, oids: set[int]
) -> Generator[tuple[StoredTable, Digest, Digest], None, None]:
    """Yield the leader's and the follower's digest of each table that has kept its file meanwhile."""
    with ExitStack() as stack:
        ours, theirs, pending = _common_point(sides, database, stack)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        tables = [table for table in stored_tables(ours.session) if table.oid in oids]
        for done, table in enumerate(tables):
            report_progress(Step(f'Comparing the rows of "{database}"', done, len(tables)))
            of_follower = pool.submit(theirs.digest, table)
            try:
                wanted, found = ours.digest(table), of_follower.result()
            except BaseException:
                theirs.session.cut()
                raise
            found = found.plus(effect_of(pending[table.oid], table, theirs))
            if found == wanted or not (ours.was_rewritten(table) or theirs.was_rewritten(table)):
                yield table, wanted, found


def _common_point(
    sides: Sides, database: str, stack: ExitStack
) -> tuple[Snapshot, Snapshot, dict[int, list[Change]]]:
    leader, follower = sides.leader.session(database), sides.follower.session(database)
    readers = [
        stack.enter_context(closing(side.another_session(database)))
        for side in (sides.leader, sides.follower)
    ]
    slot, pending = sides.move.slot_name(database), defaultdict(list)
    subscription.disable(follower)
    try:
        subscription.wait_until_stopped(follower)
        is_idle = "SELECT NOT active FROM pg_replication_slots WHERE slot_name = %s"
        wait_for(lambda: leader.value(is_idle, slot), f'replication slot "{slot}" stays in use')
        ours, theirs = (stack.enter_context(snapshot_in(reader)) for reader in readers)
        write_mark(leader)
        for change in pending_changes(leader, slot, ours.text, subscription.applied_position(follower)):
            pending[change.table].append(change)
    finally:
        subscription.enable(follower, sides.move.position)
    return ours, theirs, pending
