"""Tries and rebuilds one database's indexes, each under the settings of the clients that wrote its table."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pagelab.base.units import format_size
from pagelab.convert.finish import trials
from pagelab.convert.finish.client_settings import Client, Clients
from pagelab.convert.finish.failures import blocker_for, require_lasting
from pagelab.convert.finish.jobs import Job
from pagelab.convert.finish.servers import most_session_bytes
from pagelab.convert.finish.sessions import Sessions, sql_name
from pagelab.convert.finish.user_code import called_functions, run_as_client
from pagelab.convert.old_cluster.relations import BTREE, DatabaseSchema, Index
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.plan import Plan
from pagelab.convert.preflight.too_wide import TOO_WIDE, deferral_hint, does_not_fit
from pagelab.convert.results import Finding, described, finding_on
from pagelab.progress import Step, report_progress
from pagelab.server import Session, StatementFailed
from pagelab.storage import Relation
from pagelab.storage.rewrite import is_compressible, may_expand_too_far

_Result = TypeVar("_Result")

_OUT_OF_MEMORY = "53200"
_COMPARED_ROWS = 10_000
_INDEX_WEIGHT = 10  # A byte of index takes far longer to build than a byte of table to scan.


@dataclass
class IndexWork:
    plan: Plan
    schema: DatabaseSchema
    log: RelationLog
    sessions: Sessions
    clients: Clients
    _passed: set[trials.Definition] = field(default_factory=set)

    def prepare(self, rebuilds: list[Job]) -> Iterator[Finding]:
        """Yield a blocker for each index that fails its trials, and add a job for each one to be rebuilt."""
        chosen: list[tuple[Client, Index]] = []
        for index in self.schema.indexes.values():
            if self.log.is_rebuilt(index.relation):
                client = self._choose_client(index)
                if isinstance(client, Finding):
                    yield client
                    continue
                chosen.append((client, index))
            elif self._needs_made_up_rows(index):
                chosen.append((self.clients.anyone, index))
        chosen.sort(key=lambda pair: (pair[0] != self.clients.anyone, pair[0]))
        for client, index in chosen:
            if blocker := self._try(client, index):
                yield blocker
            elif self.log.is_rebuilt(index.relation):
                rebuilds.append(self._rebuilding_job(client, index))

    def calls_users_functions(self, index: Index) -> bool:
        return bool(called_functions(self.sessions.current(self.clients.anyone), index.relation))

    def writers_of(self, index: Index) -> dict[Client, str]:
        if not index.runs_user_code:
            return {self.clients.anyone: ""}
        return self.clients.writers_of(self.sessions.current(self.clients.anyone), self._table(index).oid)

    def as_client(
        self, client: Client, index: Index, work: Callable[[Session], _Result], *, keeps: bool = False
    ) -> _Result:
        server = self.sessions.of(client)
        return run_as_client(server, client, index.relation, lambda: work(server), keeps=keeps)

    def _table(self, index: Index) -> Relation:
        return self.schema.relations[index.relation.table_oid or 0]

    def _choose_client(self, index: Index) -> Client | Finding:
        """Choose whose settings to build the index with. Any writer will do if all compute the same keys."""
        writers = self.writers_of(index)
        by_digest: dict[str, Client] = {}
        for client in writers if len(writers) > 1 else ():
            with suppress(StatementFailed):  # A role for which the functions fail has written no row.
                by_digest.setdefault(
                    self.as_client(client, index, functools.partial(self._digest, index)), client
                )
        if len(by_digest) <= 1:
            return next(iter(by_digest.values()), next(iter(writers)))
        roles = " and ".join(f'"{writers[client]}"' for client in by_digest.values())
        return finding_on(
            index.relation,
            "rebuild",
            "has keys that depend on who writes the table",
            f"It must be rebuilt, and the settings of roles {roles} give different keys for the same rows.",
            f"Give its functions a SET clause, or give those roles the same settings.{deferral_hint(index)}",
        )

    def _digest(self, index: Index, server: Session) -> str:
        definition = trials.read_definition(server, index.relation)
        return trials.digest_of_keys(server, self._table(index), definition, _COMPARED_ROWS)

    def _needs_made_up_rows(self, index: Index) -> bool:
        relation, old, new = index.relation, self.plan.old.directory.geometry, self.plan.pages.geometry
        is_left_out = (
            relation.is_system or not index.is_maintained or relation.path in self.plan.pages.deferred
        )
        if is_left_out or old == new or relation.access_method == "hash":
            return False
        if relation.access_method == "gin":  # Its entries were measured, if it has any.
            return new.block_size < old.block_size and relation.table_oid in self.schema.empty_tables
        if relation.access_method != BTREE:
            return True
        return (
            may_expand_too_far(index.definition.columns, old, new)
            and relation.table_oid in self.schema.empty_tables
        )

    def _needs_widest_rows(self, index: Index) -> bool:
        """Tell whether to try the widest rows. An index that was carried over has been measured already."""
        grows = self.plan.pages.geometry.block_size > self.plan.old.directory.geometry.block_size
        return (
            grows
            and self.log.is_rebuilt(index.relation)
            and sum(map(is_compressible, index.definition.columns)) > 1
        )

    def _try(self, client: Client, index: Index) -> Finding | None:
        table = self._table(index)
        report_progress(Step(f"Trying {described(index.relation)}"))
        try:
            definition = trials.read_definition(self.sessions.of(client), index.relation)
            if self._needs_made_up_rows(index) and definition not in self._passed:
                self.as_client(
                    client, index, lambda server: trials.try_made_up_rows(server, table, definition)
                )
                self._passed.add(definition)
            if self._needs_widest_rows(index):
                self.as_client(
                    client, index, lambda server: trials.try_widest_rows(server, table, definition)
                )
        except StatementFailed as error:
            if _is_out_of_memory(error):
                return self._beyond_memory(index, error)
            if error.is_fatal or trials.shows_a_limit(error):
                return self._too_wide(index, error)
            require_lasting(error, f"try {described(index.relation)}")
        return None

    def _rebuilding_job(self, client: Client, index: Index) -> Job:
        relation, bytes_of = index.relation, self.plan.old.bytes_of
        return Job(
            f"Rebuilding {described(relation)}",
            client,
            bytes_of(self._table(index)) + _INDEX_WEIGHT * bytes_of(relation),
            self.calls_users_functions(index),
            lambda sessions: replace(self, sessions=sessions)._rebuild(client, index),
            table=self._table(index),
        )

    def _rebuild(self, client: Client, index: Index) -> Finding | None:
        try:
            self.as_client(client, index, functools.partial(_reindex, index), keeps=True)
        except StatementFailed as error:
            if error.sqlstate.startswith(trials.LIMIT_EXCEEDED):
                blocker = self._too_wide(index, error)
            elif _is_out_of_memory(error):
                blocker = self._beyond_memory(index, error)
            else:
                hint = (
                    f"Give its functions a SET clause for each setting that they need.{deferral_hint(index)}"
                )
                blocker = blocker_for(
                    error, index.relation, "rebuild", "cannot be rebuilt by the new server", hint
                )
            if index.is_valid or index.enforces_constraint:
                return blocker
            # This index serves no query and enforces nothing. The same error may have made it invalid.
            detail = f"It is left empty, and writes no longer maintain it. {error.detail}"
            hint = "REINDEX it or drop it."
            self.log.warnings.append(finding_on(index.relation, "invalid-index", "is invalid", detail, hint))
        return None

    def _too_wide(self, index: Index, error: StatementFailed) -> Finding:
        hint = f"Drop it, change its definition, or choose another block size.{deferral_hint(index)}"
        return blocker_for(error, index.relation, TOO_WIDE, does_not_fit(self.plan.pages.geometry), hint)

    def _beyond_memory(self, index: Index, error: StatementFailed) -> Finding:
        detail = f"A session may take {format_size(most_session_bytes(self.plan))}. {error.detail}"
        hint = "Raise --work-mem, which raises that bound."
        if index.relation.access_method == "gist":
            hint = (
                "GiST splits pages without end if two of its keys do not fit in one, and so would a later "
                "REINDEX. Shorten its keys, drop it, or choose a larger block size. If its keys are short, "
                "raise --work-mem."
            )
        predicate = "runs out of memory when the new server builds it"
        return finding_on(index.relation, "rebuild", predicate, detail, hint + deferral_hint(index))


def _is_out_of_memory(error: StatementFailed) -> bool:
    return error.sqlstate == _OUT_OF_MEMORY and not error.is_fatal


def _reindex(index: Index, server: Session) -> None:
    """Rebuild an index. An invalid one stays invalid and is not checked for duplicate keys."""
    flags = f"UPDATE pg_index SET {{}} WHERE indexrelid = {index.relation.oid}"
    if not index.is_valid:
        server.run(flags.format("indisunique = false"))
    server.run(f"REINDEX INDEX {sql_name(server, index.relation)}")
    if not index.is_valid:
        server.run(flags.format(f"indisvalid = false, indisunique = {index.definition.is_unique}"))
