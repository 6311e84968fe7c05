"""A pgbench that runs until it is told to finish, and its log of transactions."""

import io
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pagelab.base.processes import Command, clean_environment, start_process
from pagelab.base.units import MB, format_seconds
from pagelab.lab.load.client import Client, OperationFailed
from pagelab.lab.load.pgbench_errors import failure_of
from pagelab.lab.load.running_load import GrowingFile, Numbers, RunningLoad, TransactionLog

_LOG_PREFIX = "transactions"
_LINES_IN_A_BUFFER = 150  # Each of pgbench's threads writes its log 4 kB at a time.
_CHUNK_BYTES = 16 * MB
# These are the client, the latency, the second and the microsecond of the end, and the last column.
_LOG_COLUMNS = (0, 2, 4, 5, -1)
_ERROR = re.compile(rb"(?m)^pgbench: (error|fatal):")


class PgbenchProcess(RunningLoad):
    def __init__(self, client: Client, command: Command, threads: int, cores: Sequence[int]) -> None:
        self._client, self._threads = client, threads
        self._directory = client.server.socket_directory
        self._messages_path = self._directory / "pgbench-messages"
        self._messages = GrowingFile(self._messages_path)
        self._logs: dict[Path, GrowingFile] = {}
        self._logged = 0
        self.unlogged_transactions = threads * _LINES_IN_A_BUFFER
        # pgbench logs the monotonic time plus this difference, which it also takes as it starts.
        self._epoch_shift = time.time() - time.monotonic()
        with self._messages_path.open("wb") as messages:
            self._process = start_process(
                [command[0], "--log", f"--log-prefix={_LOG_PREFIX}", *command[1:]],
                cwd=self._directory,
                stdout=subprocess.DEVNULL,
                stderr=messages,
                env=clean_environment(),
                cores=cores,
                start_new_session=True,  # Otherwise a shell's `fg` would resume it out of turn.
            )
        self.pid = self._process.pid

    def has_started(self) -> bool:
        self._logs = {path: GrowingFile(path) for path in self._directory.glob(f"{_LOG_PREFIX}.*")}
        if len(self._logs) < self._threads:
            return False
        # A thread opens its log just before it connects its clients.
        workload = self._client.workload
        return workload.connect or _open_sockets(self.pid) >= workload.clients

    def check(self) -> None:
        # When one client aborts, pgbench goes on with the others.
        if self._process.poll() is not None or _ERROR.search(self._messages.new_lines()):
            self._end()
            raise self._failure()

    def transactions_so_far(self) -> int:
        self._logged += sum(log.new_lines().count(b"\n") for log in self._logs.values())
        return self._logged

    def finish(self) -> TransactionLog:
        if self._end() != 0:
            raise self._failure()
        chunks = [chunk for path in self._logs for chunk in _read_log(path)]
        rows = np.concatenate(chunks) if chunks else np.empty((0, len(_LOG_COLUMNS)))
        clients, latencies, seconds, microseconds, last = rows.T
        ends = seconds - self._epoch_shift + microseconds / 1e6
        retries = last if self._client.workload.max_tries > 1 else np.zeros_like(last)
        return TransactionLog(clients, ends, latencies / 1e6, retries)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _end(self) -> int:
        """Send the signal by which --time ends a run, so that pgbench writes out the rest of its log."""
        self._process.send_signal(signal.SIGALRM)
        limit = self._client.placement.timeout_seconds
        try:
            return self._process.wait(limit)
        except subprocess.TimeoutExpired:
            raise OperationFailed(
                f"a transaction ran past the time limit of {format_seconds(limit)} (--timeout)"
            ) from None

    def _failure(self) -> OperationFailed:
        printed = self._messages_path.read_text(encoding="utf-8", errors="replace")
        return failure_of(printed, self._client.workload.run)


def _read_log(path: Path) -> Iterator[Numbers]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline():
            yield np.loadtxt(io.BytesIO(chunk.replace(b"failed", b"nan")), usecols=_LOG_COLUMNS, ndmin=2)


def _open_sockets(pid: int) -> int:
    try:
        return sum(str(entry.readlink()).startswith("socket:") for entry in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:  # A file was closed meanwhile, or the process has ended.
        return 0
