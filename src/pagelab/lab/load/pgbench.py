"""The client that runs pgbench: without an end for a timed round, and otherwise in bursts.

A burst has a fixed number of transactions, which are the same on all sides for the same seed.
"""

import itertools
import os
import re
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, closing, nullcontext

from psycopg.conninfo import make_conninfo

from pagelab.base.processes import Command, clean_environment, start_process
from pagelab.base.units import format_seconds
from pagelab.lab.load.answers import Answers
from pagelab.lab.load.client import Client, Operation, OperationFailed, Placement, Span
from pagelab.lab.load.pgbench_errors import SCRIPT_NAME, all_failed, failure_of
from pagelab.lab.load.pgbench_process import PgbenchProcess
from pagelab.lab.load.relay import Relay
from pagelab.lab.load.running_load import RunningLoad
from pagelab.lab.load.session import Session
from pagelab.lab.load.tables import TableWatch
from pagelab.lab.meters.counters import Counting, wal_position
from pagelab.lab.runs.facts import Observation
from pagelab.lab.study.workload import Workload
from pagelab.server import Server

_CORES_FOR_EACH_CLIENT_THREAD = 4
_SURVEY_SEED = 1
_ENDLESS_SECONDS = 10**8
_RELAY_PORT = 1  # It only names the relay's socket file, which lies beside the server's.


class PgbenchClient(Client):
    def __init__(self, workload: Workload, placement: Placement, server: Server) -> None:
        super().__init__(workload, placement, server)
        # With cores to spare, pgbench gets some of its own; with few, it shares them all with the server.
        cores = sorted(os.sched_getaffinity(0))
        self._threads = len(cores) // _CORES_FOR_EACH_CLIENT_THREAD
        self._client_cores = cores[: self._threads] or cores
        self.server_cores = cores[self._threads :]

    def start_load(self, seed: int) -> RunningLoad:
        rate = [f"--rate={self.workload.rate}"] if self.workload.rate else []
        command = self._command(
            [*self._load_options, f"--time={_ENDLESS_SECONDS}", *rate], seed, self._conninfo
        )
        return PgbenchProcess(self, command, self._jobs, self._client_cores)

    def run_transactions(self, count: int, seed: int) -> None:
        self._run_pgbench(
            self._command([*self._load_options, f"--transactions={count}"], seed, self._conninfo)
        )

    def run_without_waiting(self, count: int, seed: int) -> None:
        conninfo = make_conninfo(self._conninfo, options=f"{self.client_options} --synchronous_commit=off")
        self._run_pgbench(self._command([*self._load_options, f"--transactions={count}"], seed, conninfo))

    def run_alone(self, count: int, seed: int) -> None:
        """Run one client, whose work then depends on the seed and on no other client."""
        connect = ["--connect"] if self.workload.connect else []
        self._run_pgbench(self._command([*connect, f"--transactions={count}"], seed, self._conninfo))

    def run(self, seed: int) -> Operation:
        """Run one burst, and read its duration and latencies from pgbench's output and log."""
        options = [*self._load_options, self._burst_option, "--log", "--log-prefix=latency"]
        printed = self._run_pgbench(self._command(options, seed, self._conninfo))
        latencies, ended = [], 0.0
        for log in self.server.socket_directory.glob("latency.*"):
            for line in log.read_text().splitlines():
                _client, _number, latency, _script, second, microsecond, *_ = line.split()
                ended = max(ended, int(second) + int(microsecond) / 1e6)
                if latency.isdigit():  # A failed transaction has a word here.
                    latencies.append(int(latency) / 1e6)
            log.unlink()
        rate = re.search(r"tps = ([\d.]+) \((?:without|including)", printed)
        if not (latencies and rate):
            raise all_failed(self.server.log())
        seconds = len(latencies) / float(rate[1])
        return Operation(
            work=len(latencies), latencies=latencies, reported_span=Span(ended - seconds, seconds)
        )

    def observe(self) -> Observation:
        session = Session(self)
        with session.connection:
            counting = Counting(session.connection, self.placement.tools, self.placement.directory)
            started = time.perf_counter()
            self.prepare()
            operation = self.run(_SURVEY_SEED)
            seconds = time.perf_counter() - started
            counters = counting.finish(operation.work)
            overridden, of_database = self.later_settings(session.connection)
            writes = bool(self.workload.before or counters["wal_bytes"]) or self._rare_script_writes(session)
        assert operation.reported_span is not None
        return Observation(
            seconds=seconds,
            writes=writes,
            latency_seconds=self.workload.clients * operation.reported_span.seconds / operation.work,
            counters=counters,
            overridden_settings=overridden,
            database_settings=of_database,
        )

    def answer(self, tables: Collection[str], seed: float) -> Answers:
        """Run one pgbench client at a time, because only then does a seed give the same result every time."""
        session, sockets = Session(self), self.server.socket_directory
        server_socket = sockets / f".s.PGSQL.{session.connection.info.port}"
        through_relay = make_conninfo(self._conninfo, port=_RELAY_PORT)
        clients = self.workload.clients if any(":client_id" in script for script in self.workload.run) else 1
        answers: Answers = {}
        with session.connection:
            watch = TableWatch(session.connection)
            self.prepare()
            for script, client in itertools.product(self._each_script_alone(), range(clients)):
                # Each client has seeds of its own, or they would all insert the same random keys.
                relay = Relay(server_socket, sockets / f".s.PGSQL.{_RELAY_PORT}", seed + client / clients / 2)
                with closing(relay):
                    options = ["--client=1", f"--define=client_id={client}", self._burst_option]
                    own_seed = _SURVEY_SEED + client + clients * (script or 0)
                    self._run_pgbench(
                        self._command(options, own_seed, through_relay, script), relay.serving()
                    )
                whose = "" if script is None else f" in {self.workload.run[script].origin.file}"
                whose += f" in client {client}" if clients > 1 else ""
                answers |= {name + whose: answer for name, answer in relay.answers.items()}
            return answers | session.answers(self.workload.check) | watch.answers(tables)

    def _each_script_alone(self) -> Sequence[int | None]:
        """Return the positions of a mix's scripts, of which a burst may miss the rare ones, or else None."""
        return range(len(self.workload.run)) if len(self.workload.run) > 1 else [None]

    def _rare_script_writes(self, session: Session) -> bool:
        if len(self.workload.run) < 2:
            return False
        before = wal_position(session.connection)
        for script in self._each_script_alone():
            self._run_pgbench(self._command([self._burst_option], _SURVEY_SEED + 1, self._conninfo, script))
        return wal_position(session.connection) != before

    @property
    def _jobs(self) -> int:
        return min(max(self._threads, 1), self.workload.clients)

    @property
    def _load_options(self) -> list[str]:
        connect = ["--connect"] if self.workload.connect else []
        return [f"--client={self.workload.clients}", f"--jobs={self._jobs}", *connect]

    @property
    def _burst_option(self) -> str:
        return f"--transactions={self.workload.transactions}"

    @property
    def _conninfo(self) -> str:
        return make_conninfo(self.server.conninfo(self.placement.database), options=self.client_options)

    def prepare(self) -> None:
        if self.workload.before:
            session = Session(self)
            with session.connection:
                session.run(self.workload.before)

    def _run_pgbench(self, command: Command, meanwhile: AbstractContextManager[None] | None = None) -> str:
        """Return pgbench's output. `meanwhile` is entered after the fork, so it may start threads."""
        placement = self.placement
        with (
            start_process(
                command,
                cwd=self.server.socket_directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                env=clean_environment(),
                cores=self._client_cores,
            ) as process,
            meanwhile or nullcontext(),
        ):
            try:
                printed, stderr = process.communicate(timeout=placement.timeout_seconds)
            except subprocess.TimeoutExpired:
                limit = format_seconds(placement.timeout_seconds)
                raise OperationFailed(f"pgbench ran past the time limit of {limit} (--timeout)") from None
            finally:
                process.kill()
        if process.returncode != 0:
            raise failure_of(stderr, self.workload.run)
        return str(printed)

    def _command(self, options: list[str], seed: int, conninfo: str, only: int | None = None) -> Command:
        """Return pgbench's command line. With `only`, the other scripts of a mix get no weight."""
        workload = self.workload
        fixed = ["--no-vacuum", f"--protocol={workload.protocol}", f"--random-seed={seed}"]
        fixed += [f"--max-tries={workload.max_tries}"] if workload.max_tries > 1 else []
        variables = [f"--define={name}={value}".encode() for name, value in workload.variables.items()]
        program = self.placement.baseline_tools / "pgbench"
        return [program, *self._script_options(only), *fixed, *variables, *options, conninfo.encode()]

    def _script_options(self, only: int | None) -> list[str]:
        workload = self.workload
        if not workload.run:
            return ["--builtin", workload.builtin]
        options = [f"--scale={max(round(workload.dataset.scale), 1)}"]
        for position, (script, weight) in enumerate(zip(workload.run, workload.weights or [1], strict=True)):
            name = f"{SCRIPT_NAME}{position}"
            (self.server.socket_directory / name).write_text(script + "\n", encoding="utf-8")
            options.append(f"--file={name}@{weight if only in (None, position) else 0}")
        return options
