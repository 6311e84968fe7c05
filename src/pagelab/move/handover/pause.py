"""The work of a handover: all that can be done beforehand, and the little that must wait for the pause."""

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for_futures
from contextlib import ExitStack, closing

from pagelab.base.units import format_seconds
from pagelab.errors import Refused, ServerFailed
from pagelab.move.carry.large_objects import LargeObjectCarrier
from pagelab.move.carry.lookalikes import LookalikeMender
from pagelab.move.carry.origins import carry_origins
from pagelab.move.carry.roles import carry_roles, drop_roles
from pagelab.move.carry.sequences import SequenceCarrier
from pagelab.move.carry.tables import TableCarrier
from pagelab.move.handover import definitions, fence
from pagelab.move.handover.pooler import Pooler
from pagelab.move.handover.settling import open_leader
from pagelab.move.replication import subscription, triggers
from pagelab.move.replication.lag import drain, flushed_position
from pagelab.move.sides import Sides
from pagelab.move.snapshots import stored_tables
from pagelab.move.state import Phase

SCHEMA_CHANGES, CONFIGURATION_CHANGES = "schema-changes", "configuration-changes"

_MOST_NAMED = 20
_MOST_THREADS = 8


class Handover:
    def __init__(self, sides: Sides, accepted: Collection[str]) -> None:
        self._sides, self._leader, self._follower, self._accepted = (
            sides,
            sides.leader,
            sides.follower,
            accepted,
        )
        self._saved = sides.move.saved_definitions(sides.move.leader)
        self._carriers = {
            leader.database: [
                kind(leader, follower) for kind in (SequenceCarrier, LargeObjectCarrier, TableCarrier)
            ]
            for leader, follower in zip(self._leader.sessions(), self._follower.sessions(), strict=True)
        }
        self.menders = {
            name: LookalikeMender(self._leader.session(name), self._follower.session(name))
            for name in self._leader.databases
        }
        self._doing = ""

    def require_same_definitions(self, found: dict[str, str] | None = None) -> None:
        """Refuse if the leader has changed in a way that the follower has not."""
        leader = self._leader
        changes = definitions.differences(self._saved, found or definitions.of_side(leader, leader))
        refused = {
            name: kind for name in changes if (kind := _kind(name, changes[name])) not in self._accepted
        }
        if not refused:
            return
        lines = [f"{name[:1].upper()}{name[1:]} {changes[name]}." for name in refused]
        rest = [f"So have {len(lines) - _MOST_NAMED:,} more."] if len(lines) > _MOST_NAMED else []
        kinds = ",".join(sorted(set(refused.values())))
        instead = f", or make the same change on {self._follower.title} and pass --accept {kinds}"
        raise Refused(
            f"{leader.title} has changed in ways that are not carried over",
            detail="\n".join([*lines[:_MOST_NAMED], *rest]),
            hint=f"Undo that{instead if all(refused.values()) else ', or abort the move and start again'}.",
        )

    def require_same_tables(self) -> None:
        """A change that the user has accepted may still be missing from the follower."""
        for database in self._leader.databases:
            wanted, present = (
                {
                    table.name: set(zip(table.columns, table.types, strict=True))
                    for table in stored_tables(side.session(database))
                }
                for side in (self._leader, self._follower)
            )
            if names := [name for name in wanted if wanted[name] != present.get(name)]:
                raise Refused(
                    f'{self._follower.title} lacks tables or columns of database "{database}"',
                    detail=f"The tables are {', '.join(names[:_MOST_NAMED])}.",
                    hint="Make the same change there. `pagelab move status --json` shows how to enter it.",
                )

    def require_no_prepared_transactions(self, least_age_seconds: float = 0) -> None:
        names = self._leader.control.column(
            "SELECT quote_literal(gid) FROM pg_prepared_xacts"
            " WHERE %s = 0 OR prepared < clock_timestamp() - make_interval(secs => %s)",
            least_age_seconds,
            least_age_seconds,
        )
        if names:
            raise Refused(
                f"{self._leader.title} has open prepared transactions",
                detail=f"They could not be committed after the switch: {', '.join(names[:_MOST_NAMED])}.",
                hint="Commit them or roll them back, and run the command again.",
            )

    def carry_ahead(self) -> None:
        self._carry_roles()
        for carriers in self._carriers.values():
            for carrier in carriers:
                carrier.run()

    def run(self, phase: Phase, max_pause_seconds: float, has_way_back: bool) -> None:
        """Make the follower the leader. After an error the record still names the old one: settle it."""
        move = self._sides.move
        with ExitStack() as stack:
            pooler = stack.enter_context(closing(Pooler(move))) if move.pooler else None
            pool = stack.enter_context(ThreadPoolExecutor(1))
            started = time.monotonic()
            work = pool.submit(self._close_and_drain, pooler)
            try:
                if wait_for_futures([work], max_pause_seconds).not_done:
                    raise ServerFailed(
                        f"the switch could not finish within {format_seconds(max_pause_seconds)}",
                        detail=f"It was still {self._doing}.",
                        hint="Try again at a quieter moment, or with a longer --max-pause.",
                    )
                position = work.result()
            except BaseException:
                self._leader.cut()
                self._follower.cut()
                if pooler:
                    pooler.cut()
                raise
        move.record(leader=move.follower, phase=phase, position=position, has_way_back=has_way_back)
        open_leader(self._sides)
        move.record(pause_seconds=time.monotonic() - started)

    def _carry_roles(self) -> None:
        carry_roles(self._leader.control, self._follower.control, self._sides.move.role_oids)

    def _close_and_drain(self, pooler: Pooler | None) -> str:
        """Return the follower's own LSN from which it will have writes that the old leader lacks."""
        leader, follower = self._leader, self._follower
        if pooler:
            self._doing = "waiting for PgBouncer's clients to end their transactions or sessions"
            pooler.pause()
        self._doing = f"ending the sessions on {leader.title}"
        fence.close(leader)
        self.require_no_prepared_transactions()
        self._doing = "carrying the roles"
        self._carry_roles()
        found = definitions.of_cluster(leader)
        with ThreadPoolExecutor(_MOST_THREADS) as pool:
            for of_database in pool.map(self._finish_database, leader.databases):
                found |= of_database
        self.require_same_definitions(found)
        drop_roles(leader.control, follower.control)
        carry_origins(leader.control, follower.control)
        return flushed_position(follower.control)

    def _finish_database(self, database: str) -> dict[str, str]:
        leader, follower = self._leader.session(database), self._follower.session(database)
        modes = triggers.unusual_triggers(leader)
        self._doing = f'reading the definitions of database "{database}"'
        found = definitions.of_database(leader, modes)
        self._doing = f'applying the last changes to database "{database}"'
        drain(leader, follower)
        self._doing = f'copying the sequences, large objects and unlogged tables of database "{database}"'
        for carrier in self._carriers[database]:
            carrier.run()
        self._doing = f'comparing the tables without a key in database "{database}"'
        self.menders[database].run()
        with follower.transaction():
            subscription.disable(follower)
            triggers.restore(follower, modes)
        return found


def _kind(name: str, change: str) -> str:
    """Return the word with which a change can be accepted. Nothing replicates a new database."""
    if name.startswith(definitions.CONFIGURATION):
        return CONFIGURATION_CHANGES
    return "" if name.startswith("database ") and change == "is new" else SCHEMA_CHANGES
