"""The client that replays a statement log, and the rule for when too much of it fails."""

import re
import resource
import time
from collections.abc import Collection
from contextlib import closing

import psycopg.errors

from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.load.answers import Answers
from pagelab.lab.load.client import Client, Operation, OperationFailed, Placement
from pagelab.lab.meters.counters import Counting
from pagelab.lab.runs.facts import Observation
from pagelab.lab.statement_log.player import Outcome, Player
from pagelab.lab.statement_log.script import Login
from pagelab.lab.study.workload import Workload
from pagelab.server import Connection, Server

_MOST_FAILING, _ENOUGH_TO_JUDGE = 0.05, 200
_SURVEY_SECONDS, _MOST_SURVEYED = 0.5, 2000
_ERRORS_NAMED, _LONGEST_NAMED = 3, 120
# A session's advisory lock can outlast a batch, and a session is idle while the other sides have their turns.
_OPTIONS = "-c lock_timeout=5s -c idle_session_timeout=0"
_OWN_OPTIONS = "-c default_transaction_read_only=off -c role=none -c statement_timeout=0"
_DATABASES = """
    SELECT textsend(datname::text), datname::text, pg_encoding_to_char(encoding)::text FROM pg_database
    WHERE datallowconn
"""
_ROLES = "SELECT textsend(rolname::text), rolname::text FROM pg_roles WHERE rolcanlogin"
_STOP_CHECKING_GENERATED_KEYS = """
    UPDATE pg_trigger t SET tgenabled = 'D' FROM pg_constraint c
    WHERE c.oid = t.tgconstraint AND c.contype = 'f'
        AND t.tgfoid IN ('"RI_FKey_check_ins"'::regproc, '"RI_FKey_check_upd"'::regproc)
        AND EXISTS (
            SELECT FROM pg_attribute
            WHERE attrelid = c.confrelid AND attnum = ANY (c.confkey) AND (atthasdef OR attidentity <> '')
        )
"""
_RANDOM_KEYS = """
    SELECT FROM pg_attrdef JOIN pg_index ON indrelid = adrelid AND adnum = ANY (indkey) AND indisunique
    WHERE pg_get_expr(adbin, adrelid) ~* 'uuid|random'
"""


class LogClient(Client):
    def __init__(self, workload: Workload, placement: Placement, server: Server) -> None:
        super().__init__(workload, placement, server)
        assert placement.script
        assert workload.log
        self.script = placement.script
        self.player = Player(placement, self._log_in)
        self.lacks_roles = self.has_unchecked_keys = self._has_random_keys = False
        self._entered: set[str] = set()
        if not workload.log.may_reach_outside:
            server.confined_with = [placement.tools.parent]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (most_files, most_files)
        )  # Each session takes one on each side.

    def connect(self) -> None:
        with self.server.connect(self.placement.database, _OWN_OPTIONS) as connection:
            self._databases = {logged: names for logged, *names in own_query(connection, _DATABASES)}
            self._roles = dict(own_query(connection, _ROLES))

    def disconnect(self) -> None:
        self.player.close()

    def run(self, seed: int) -> Operation:
        raise OperationFailed("a statement log is replayed in batches, and has no single operation")

    def answer(self, tables: Collection[str], seed: float) -> Answers:
        """Return nothing, as concurrent sessions never give the same rows twice. Their number is compared."""
        return {}

    def observe(self) -> Observation:
        script, player = self.script, self.player
        with (
            self.server.connect(self.placement.database, _OWN_OPTIONS) as connection,
            closing(script.reader()) as reader,
        ):
            counting = Counting(connection, self.placement.tools, self.placement.directory)
            wanted, seconds = script.surveyed_count or min(script.transaction_count, _MOST_SURVEYED), 0.0
            deadline = time.monotonic() + _SURVEY_SECONDS
            while (done := len(player.transactions)) < wanted and (
                script.surveyed_count or time.monotonic() < deadline
            ):
                batch = reader.take(min(wanted - done, done + 1))
                player.prepare(batch)
                started = time.monotonic()
                player.play(batch)
                seconds += time.monotonic() - started
            script.surveyed_count = done
            player.close()
            if done >= _ENOUGH_TO_JUDGE:
                self.check(player.outcome, done)
            counters = counting.finish(done)
            _, of_database = self.later_settings(connection)
        return Observation(
            seconds=seconds,
            writes=script.tally.writes or bool(counters["wal_bytes"]),
            latency_seconds=seconds / done,
            counters=counters,
            overridden_settings=sorted(script.tally.settings & set(self.placement.asked_settings)),
            database_settings=of_database,
        )

    def check(self, outcome: Outcome, transactions: int) -> None:
        """Give no verdict if much of the log is not replayed, since the rest would be another load."""
        tally, failed = self.script.tally, outcome.errors.total()
        left_out = tally.left_out.total()
        missed = outcome.empty_writes if self._has_random_keys else 0
        share = failed / transactions + left_out / (left_out + tally.replayable) + missed / outcome.statements
        if share <= _MOST_FAILING:
            return
        causes = [
            f"{count:,} of its statements are left out: {reason}." for reason, count in tally.left_out.items()
        ]
        causes += [f"{failed:,} of {transactions:,} replayed transactions failed."] if failed else []
        causes += [
            f"{count:,} with {condition_of(code)} in: {shape[:_LONGEST_NAMED]}"
            for (code, shape), count in outcome.errors.most_common(_ERRORS_NAMED)
        ]
        causes += (
            ["Check that the data is from the same cluster, as it was when the log began."] if failed else []
        )
        if missed:
            causes.append(
                f"{missed:,} of {outcome.statements:,} statements found no row to change. The log "
                "names keys that "
                "the original server generated at random, and a replay generates others."
            )
        headline = f"more than {_MOST_FAILING:.0%} of the log cannot be replayed, so there is no verdict."
        raise OperationFailed("\n".join([headline, *causes]))

    def _log_in(self, login: Login) -> "Connection | None":
        """Connect as the session did. A dump's database may have another name, and lack the roles."""
        own = self._databases[self.placement.database.encode()]
        is_named = login.database and self.workload.dataset.cluster
        if not (found := self._databases.get(login.database, None if is_named else own)):
            return None
        database, encoding = found
        if self.script.tally.learns_keys and database not in self._entered:
            self._entered.add(database)
            with self.server.connect(database, _OWN_OPTIONS) as connection:
                connection.execute("SET search_path = pg_catalog, pg_temp")
                self.has_unchecked_keys |= connection.execute(_STOP_CHECKING_GENERATED_KEYS).rowcount > 0
                self._has_random_keys |= connection.execute(_RANDOM_KEYS).rowcount > 0
        self.lacks_roles |= login.user not in self._roles
        user = self._roles.get(login.user, self.server.superuser)
        options = f"{_OPTIONS} {self.client_options}"
        return self.server.connect(database, options, user=user, client_encoding=encoding)


def condition_of(sqlstate: str) -> str:
    """Name an error by its condition, such as unique_violation. Its message could hold private values."""
    if sqlstate == psycopg.errors.OutOfMemory.sqlstate:  # The C library reports any failure of popen() so.
        return "out_of_memory, or a program was refused"
    try:
        name = psycopg.errors.lookup(sqlstate).__name__
    except KeyError:
        return f"SQLSTATE {sqlstate}"
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower().rstrip("_")
