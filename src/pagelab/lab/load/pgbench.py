"""The client that runs pgbench in short bursts. In a turn, all sides run the same transactions."""

import os
import re
import subprocess
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, closing, nullcontext

from psycopg.conninfo import make_conninfo

from pagelab.base.processes import clean_environment, start_process
from pagelab.base.units import format_seconds
from pagelab.lab.load.answers import Answers
from pagelab.lab.load.client import Client, ConnectionLost, Operation, OperationFailed, Placement, Span
from pagelab.lab.load.pgbench_errors import SCRIPT_NAME, cause_of_failure
from pagelab.lab.load.relay import Relay
from pagelab.lab.load.session import Session
from pagelab.lab.load.tables import TableWatch
from pagelab.lab.meters.counters import Counting
from pagelab.lab.runs.facts import Observation
from pagelab.lab.study.workload import Workload
from pagelab.server import Server

_CORES_FOR_EACH_CLIENT_THREAD = 4
_SURVEY_SEED = 1
_SET_COMMAND = re.compile(r"(?im)(?:^|;)\s*SET\s+(?:SESSION\s+)?([\w.]+)")
_RELAY_PORT = 1  # It only names the relay's socket file, which lies beside the server's.


class PgbenchClient(Client):
    def __init__(self, workload: Workload, placement: Placement, server: Server) -> None:
        super().__init__(workload, placement, server)
        # With cores to spare, pgbench gets some of its own; with few, it shares them all with the server.
        cores = sorted(os.sched_getaffinity(0))
        self._threads = len(cores) // _CORES_FOR_EACH_CLIENT_THREAD
        self._client_cores = cores[: self._threads] or cores
        self.server_cores = cores[self._threads :]

    def run(self, seed: int) -> Operation:
        """Run one burst, and read its duration and latencies from pgbench's output and log."""
        load = [f"--client={self.workload.clients}", f"--jobs={max(self._threads, 1)}"]
        printed = self._run_pgbench(
            [*load, "--log", "--log-prefix=latency"], seed, self._conninfo, nullcontext()
        )
        latencies, ended = [], 0.0
        for log in self.server.socket_directory.glob("latency.*"):
            for line in log.read_text().splitlines():
                _client, _number, latency, _script, second, microsecond, *_ = line.split()
                ended = max(ended, int(second) + int(microsecond) / 1e6)
                if latency.isdigit():  # A failed transaction has a word here.
                    latencies.append(int(latency) / 1e6)
            log.unlink()
        rate = re.search(r"tps = ([\d.]+) \(without", printed)
        if not (latencies and rate):
            errors = re.findall(r"ERROR: +(.*)", self.server.log()) or ["see the server's log"]
            raise OperationFailed(f"every transaction failed: ERROR: {errors[-1]}")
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
            _, of_database = self.later_settings(session.connection)
        writes = bool(self.workload.before or counters["wal_bytes"])
        # pgbench's sessions cannot be asked what they have set, so the script itself is read.
        named = {name.lower() for script in self.workload.run for name in _SET_COMMAND.findall(script)}
        overridden = sorted(named & self.placement.settings.keys())
        return Observation(
            seconds=seconds,
            writes=writes,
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
            for client in range(clients):
                # Each client has seeds of its own, or they would all insert the same random keys.
                relay = Relay(server_socket, sockets / f".s.PGSQL.{_RELAY_PORT}", seed + client / clients / 2)
                with closing(relay):
                    options = ["--client=1", f"--define=client_id={client}"]
                    self._run_pgbench(options, _SURVEY_SEED + client, through_relay, relay.serving())
                whose = f" in client {client}" if clients > 1 else ""
                answers |= {name + whose: answer for name, answer in relay.answers.items()}
            return answers | session.answers(self.workload.check) | watch.answers(tables)

    @property
    def _conninfo(self) -> str:
        return make_conninfo(self.server.conninfo(self.placement.database), options=self.client_options)

    def prepare(self) -> None:
        if self.workload.before:
            session = Session(self)
            with session.connection:
                session.run(self.workload.before)

    def _run_pgbench(
        self, options: list[str], seed: int, conninfo: str, meanwhile: AbstractContextManager[None]
    ) -> str:
        """Return pgbench's output. `meanwhile` is entered after the fork, so it may start threads."""
        workload, placement = self.workload, self.placement
        fixed = ["--no-vacuum", f"--transactions={workload.transactions}", f"--random-seed={seed}"]
        with (
            start_process(
                [
                    placement.baseline_tools / "pgbench",
                    *self._script_options(),
                    *fixed,
                    *options,
                    conninfo.encode(),
                ],
                cwd=self.server.socket_directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                env=clean_environment(),
                cores=self._client_cores,
            ) as process,
            meanwhile,
        ):
            try:
                printed, stderr = process.communicate(timeout=placement.timeout_seconds)
            except subprocess.TimeoutExpired:
                limit = format_seconds(placement.timeout_seconds)
                raise OperationFailed(f"pgbench ran past the time limit of {limit} (--timeout)") from None
            finally:
                process.kill()
        if process.returncode != 0:
            failure = ConnectionLost if "the backend died" in stderr else OperationFailed
            raise failure(cause_of_failure(stderr, workload.run[0] if workload.run else None))
        return str(printed)

    def _script_options(self) -> list[str]:
        if not self.workload.run:
            return ["--builtin", self.workload.builtin, "--protocol=prepared"]
        [script] = self.workload.run
        (self.server.socket_directory / SCRIPT_NAME).write_text(script + "\n", encoding="utf-8")
        # pgbench's usual protocol cannot run a pipeline.
        protocol = "extended" if re.search(r"(?m)^\s*\\startpipeline\b", script) else "simple"
        scale = max(round(self.workload.dataset.scale), 1)
        return [f"--file={SCRIPT_NAME}", f"--scale={scale}", f"--protocol={protocol}"]
