"""The client that runs SQL statements on one connection."""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from psycopg.pq.abc import PGresult

from pagelab.base.debug_log import log_statement
from pagelab.lab.load.answers import Answers
from pagelab.lab.load.client import Client, Operation, OperationFailed, seed_statement
from pagelab.lab.load.session import Session, StatementFailed
from pagelab.lab.load.tables import TableWatch
from pagelab.lab.meters.counters import Counting, counts_in_messages, lsn_bytes, wal_position
from pagelab.lab.meters.metric import metric_value
from pagelab.lab.runs.facts import Observation
from pagelab.lab.study.measures import metrics_of
from pagelab.text.sql_scripts import is_explainable

_TOO_LONG_TO_REPEAT_SECONDS = 2
_LEAST_SHARE_OF_WAL_AGAIN = 0.25  # Below this, the first run used up the work, as a VACUUM does.


class StatementClient(Client):
    _session: Session | None = None

    @property
    def session(self) -> Session:
        assert self._session is not None
        return self._session

    def connect(self) -> None:
        self._session = Session(self)
        # Only the backend is pinned. Parallel workers come from the postmaster, and may use every core.
        with suppress(PermissionError):
            os.sched_setaffinity(self.session.connection.info.backend_pid, {self.placement.core})
        self.session.run([seed_statement(0)])

    def prepare(self) -> None:
        self.session.run(self.workload.before)
        for statement in self.workload.run:  # They are logged now, so that logging is not timed.
            log_statement(statement)

    def run(self, seed: int) -> Operation:
        return Operation(self.session.run_unlogged(self.workload.run))

    def observe(self) -> Observation:
        session, workload = self.session, self.workload
        started = time.perf_counter()
        session.run(workload.before)
        preparation_seconds = time.perf_counter() - started

        messages: list[str] = []
        session.connection.add_notice_handler(lambda notice: messages.append(notice.message_primary or ""))
        counting = Counting(session.connection, self.placement.tools, self.placement.directory)
        session.run(["SET trace_sort = on", "SET client_min_messages = log"])
        session.copied_rows = session.copied_bytes = 0
        started = time.perf_counter()
        results = session.run(workload.run)
        seconds = preparation_seconds + time.perf_counter() - started
        if session.is_in_transaction:
            raise OperationFailed("the workload leaves a transaction open; end it with COMMIT or ROLLBACK")
        for metric in metrics_of(workload):
            metric_value(metric.name, results)
        counters = counts_in_messages(messages, counting.major)
        if session.copied_bytes:
            counters |= {"copy_rows": session.copied_rows, "copy_bytes": session.copied_bytes}
        session.run(["RESET trace_sort", "RESET client_min_messages"])
        counters |= counting.finish()
        overridden, of_database = self.later_settings(session.connection)

        writes = bool(workload.before or counters["wal_bytes"])
        started = time.perf_counter()
        is_skippable = not writes and len(workload.run) == 1 and seconds > _TOO_LONG_TO_REPEAT_SECONDS
        plan, is_repeatable, wal_bytes_again = self._explain_and_repeat(None if is_skippable else results)
        is_repeatable &= wal_bytes_again >= _LEAST_SHARE_OF_WAL_AGAIN * _deliberate_wal_bytes(
            counters, results
        )
        if is_repeatable and not is_skippable:
            seconds = min(seconds, time.perf_counter() - started)
        return Observation(
            seconds=seconds,
            writes=writes,
            is_repeatable=is_repeatable,
            plan=plan,
            counters=counters,
            overridden_settings=overridden,
            database_settings=of_database,
        )

    def answer(self, tables: Collection[str], seed: float) -> Answers:
        watch = TableWatch(self.session.connection)
        self.session.run([seed_statement(seed), *self.workload.before])
        answers = self.session.answers([*self.workload.run, *self.workload.check])
        # A function that measures itself may keep its figures in a table.
        return answers if self.workload.metrics else answers | watch.answers(tables)

    def disconnect(self) -> None:
        if self._session is not None:
            self._session.connection.close()

    def _explain_and_repeat(self, first: list[PGresult] | None) -> tuple[str, bool, int]:
        """Run the workload again. Return its plan, whether it repeated the `first` run, and its WAL bytes.

        Each statement is explained just before it runs, since it may depend on those before it. A second run
        that fails, or changes a different number of rows, does not count as a repeat.
        """
        plans, is_repeatable, wal_bytes = [], True, 0
        try:
            self.session.run(self.workload.before)
            start = wal_position(self.session.connection)
            for position, statement in enumerate(self.workload.run):
                if is_explainable(statement):
                    [explained] = self.session.run([f"EXPLAIN (FORMAT JSON, COSTS OFF) {statement}"])
                    plans += [
                        _shape(item["Plan"])
                        for item in json.loads(explained.get_value(0, 0) or "[]")
                        if "Plan" in item
                    ]
                if first is not None:
                    [again] = self.session.run([statement])
                    only_reads = (again.command_status or b"").startswith(b"SELECT")
                    is_repeatable &= only_reads or again.command_status == first[position].command_status
            wal_bytes = lsn_bytes(wal_position(self.session.connection)) - lsn_bytes(start)
        except StatementFailed:
            is_repeatable = False
        return "; ".join(plans), is_repeatable, wal_bytes


def _deliberate_wal_bytes(counters: dict[str, float], results: list[PGresult]) -> float:
    """Return the WAL bytes without full-page images, and without the pruning that a mere reader causes."""
    vacuums = any(result.command_status == b"VACUUM" for result in results)
    if not (vacuums or "wal_records.Transaction" in counters):
        return 0
    return counters["wal_bytes"] - counters.get("wal_image_bytes", 0)


def _shape(node: dict[str, Any]) -> str:
    name = str(node["Node Type"])
    if node.get("Strategy") == "Hashed":
        name = f"Hash{name}"
    if node.get("Parallel Aware"):
        name = f"Parallel {name}"
    if subject := node.get("Index Name") or node.get("Relation Name"):
        name += f" on {subject}"
    children = ", ".join(map(_shape, node.get("Plans", [])))
    return f"{name}({children})" if children else name
