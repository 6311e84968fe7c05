"""Short bursts of the real pgbench. Both sides of a pair get the same seed, and so the same transactions."""

import os
import re
import subprocess
import time

from pagelab.lab.sides.base import Observation, OperationFailed, Sample, Side, Timed
from pagelab.lab.sides.counters import Counting
from pagelab.lab.sides.session import Session, digest_results
from pagelab.lab.sides.statements import overridden_settings
from pagelab.postgres.processes import clean_environment, dies_with_us
from pagelab.units import format_seconds

_CORES_FOR_EACH_CLIENT_THREAD = 4


class PgbenchSide(Side):
    def launch(self) -> None:
        # With cores to spare, pgbench gets some of its own; with few, it shares them all with the server.
        cores = sorted(os.sched_getaffinity(0))
        self._threads = len(cores) // _CORES_FOR_EACH_CLIENT_THREAD
        self._client_cores = cores[: self._threads] or cores
        self.server.cores = cores[self._threads :]
        super().launch()

    def operate(self, seed: int) -> Sample:
        workload, placement = self.workload, self.placement
        if workload.before:
            session = Session(self.server, placement)
            with session.connection:
                session.run(workload.before)
        scratch = self.server.socket_directory
        script = ["--builtin", workload.builtin, "--protocol=prepared"]
        if workload.run:
            (scratch / "script").write_text(workload.run[0] + "\n", encoding="utf-8")
            script = ["--file=script", f"--scale={max(round(workload.dataset.scale), 1)}"]
        load = [
            f"--client={workload.clients}",
            f"--jobs={max(self._threads, 1)}",
            f"--transactions={workload.transactions}",
        ]
        options = ["--no-vacuum", f"--random-seed={seed}", "--log", "--log-prefix=latency"]
        try:
            done = subprocess.run(
                [
                    placement.client / "pgbench",
                    *script,
                    *load,
                    *options,
                    self.server.conninfo(placement.database),
                ],
                cwd=scratch,
                capture_output=True,
                text=True,
                errors="replace",
                env=clean_environment(),
                timeout=placement.timeout_seconds,
                preexec_fn=dies_with_us(cores=self._client_cores),
            )
        except subprocess.TimeoutExpired:
            limit = format_seconds(placement.timeout_seconds)
            raise OperationFailed(f"pgbench ran past the time limit of {limit} (--timeout)") from None
        rate = re.search(r"tps = ([\d.]+) \(without", done.stdout)
        if done.returncode != 0 or not rate or not float(rate[1]):
            raise OperationFailed(next(iter(done.stderr.splitlines()), "pgbench finished no transaction"))

        latencies, ended = [], 0.0
        for log in scratch.glob("latency.*"):
            for line in log.read_text().splitlines():
                _client, _number, latency, _script, second, microsecond, *_ = line.split()
                if latency.isdigit():  # Else it failed.
                    latencies.append(int(latency) / 1e6)
                    ended = max(ended, int(second) + int(microsecond) / 1e6)
            log.unlink()
        seconds = len(latencies) / float(rate[1])
        self.last_timed = Timed(self.server.pid, ended - seconds, ended)
        return Sample(seconds, len(latencies), latencies)

    def observe(self) -> Observation:
        session = Session(self.server, self.placement)
        with session.connection:
            counting = Counting(session.connection, self.placement.tools, self.placement.directory)
            started = time.perf_counter()
            sample = self.operate(seed=1)
            seconds = time.perf_counter() - started
            counters = counting.finish(sample.work)
            rows, summary = digest_results(session.run(self.workload.check))
            overridden = overridden_settings(session, self.placement.settings)
        writes = bool(self.workload.before or counters["wal_bytes"])
        return Observation(rows, summary, seconds, writes, counters=counters, overridden_settings=overridden)
