"""One side of a load's round. It runs for a slice at a time, and is stopped while the other sides run."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from pagelab.base.units import format_seconds
from pagelab.lab.load.client import Operation, OperationFailed, Span
from pagelab.lab.load.running_load import RunningLoad, TransactionLog
from pagelab.lab.load.side import Side
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.process_table import cpu_seconds
from pagelab.lab.rounds.loads.freezer import Freezer, is_waiting_for_disk
from pagelab.lab.rounds.loads.server_watch import ServerWatch, own_connection
from pagelab.lab.rounds.loads.wal_segments import WalSegments

_WATCHED_SHARE = 0.25  # If the clients get no answer in this last part of a slice, the server is stalled.
_POLL_SECONDS, _SAMPLE_SECONDS = 0.001, 0.01
_LONGEST_CHECKPOINT_WAIT_SECONDS = 5


class Slice(NamedTuple):
    start: float  # This and the end are in seconds of time.monotonic().
    end: float
    readings: dict[str, float]


class SlicedSide:
    def __init__(self, side: Side, stack: ExitStack, scratch: Path, *, writes: bool) -> None:
        """Attach to a running side. `stack` resumes its server and ends its load when it closes."""
        self.side, self._stack = side, stack
        self.watch = ServerWatch(side, stack.enter_context(closing(own_connection(side))))
        self.freezer = stack.enter_context(closing(Freezer(side.server.pid)))
        recycles = writes and self.watch.recycles_wal
        self.wal = WalSegments(side.server, self.watch, scratch) if recycles else None
        self.slices: list[Slice] = []
        self.seconds = 0.0  # This is the side's own clock: the sum of its slices.
        self.after_slice: Callable[[], None] = lambda: None  # It is called before the server is stopped.
        self.sample: Callable[[], None] | None = None  # `keep_running` calls it many times in a slice.
        self.load: RunningLoad
        self._is_running = False

    def start_load(self, seed: int, expected_wal_bytes: float) -> None:
        """Start the clients, and run the first slice, which ends when they have all connected."""
        self.freezer.resume()
        if self.wal:
            self.wal.keep_ahead(self.watch.wal_position(), expected_wal_bytes)
        start = time.monotonic()
        self.load = self._stack.enter_context(closing(self.side.client.start_load(seed)))
        while not self.load.has_started():
            self._wait(_POLL_SECONDS, since=start)
        self._is_running = True
        self._add(Slice(start, time.monotonic(), {}))

    def stop(self) -> None:
        """Stop a side that `start_load` or `keep_running` has left running."""
        end = self._stop_clients()
        self._extend_last_slice(end - self.slices[-1].end + self.freezer.stop())

    def keep_running(self, seconds: float, meters: Sequence[Meter]) -> None:
        """Add a slice to a side that is running, without a break."""
        self._start_meters(meters)
        start = self.slices[-1].end
        end = time.monotonic() + seconds
        while self.sample and end - time.monotonic() > _SAMPLE_SECONDS:
            time.sleep(_SAMPLE_SECONDS)
            self.sample()
        self._wait(max(end - time.monotonic(), 0), since=time.monotonic())
        self._end_slice(start, time.monotonic(), meters)
        if self.wal:
            self.wal.keep_ahead(self.watch.wal_position())

    def take_turn(self, seconds: float, meters: Sequence[Meter]) -> None:
        """Resume the side for a slice, and stop it again. The meters may query the server."""
        self.freezer.resume()
        self._start_meters(meters)
        start = time.monotonic()
        os.kill(self.load.pid, signal.SIGCONT)
        self._is_running = True
        self._run_through_stalls(seconds)
        self._end_turn(start, self._stop_clients(), meters)

    def do_in_a_turn(self, work: Callable[[], None], meters: Sequence[Meter]) -> None:
        """Take a turn that lasts as long as `work`, which is this side's only client."""
        self.freezer.resume()
        self._start_meters(meters)
        start = time.monotonic()
        work()
        self._wait_for_sync()
        self._end_turn(start, time.monotonic(), meters)

    def take_back_wal(self) -> None:
        """Stop the server, and keep its WAL segments for the next round."""
        if self.wal:
            self.side.server.stop(immediate=True)
            self.wal.take_back()

    def _end_turn(self, start: float, end: float, meters: Sequence[Meter]) -> None:
        self._end_slice(start, end, meters)
        position = self.watch.wal_position() if self.wal else 0
        self._extend_last_slice(self.freezer.stop())
        if self.wal:
            self.wal.keep_ahead(position)

    def finish(self) -> TransactionLog:
        """End the load. The server is left running."""
        self.freezer.resume()
        if not self._is_running:
            os.kill(self.load.pid, signal.SIGCONT)
        return self.load.finish()

    def _run_through_stalls(self, seconds: float) -> None:
        """Run for `seconds`, and then for as long as the server is stalled or its checkpoint syncs.

        A disk or a timer does not stop with the processes. The wait would end during another side's turn,
        which would spare this side its cost, and might slow that one.
        """
        watched = seconds * _WATCHED_SHARE
        time.sleep(seconds - watched)
        since, used = time.monotonic(), None
        while used is None or used == cpu_seconds(self.load.pid):
            used = cpu_seconds(self.load.pid)
            self._wait(watched, since=since)
        self._wait_for_sync()

    def _wait_for_sync(self) -> None:
        deadline = time.monotonic() + _LONGEST_CHECKPOINT_WAIT_SECONDS
        while is_waiting_for_disk(self.watch.checkpointer) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _wait(self, seconds: float, *, since: float) -> None:
        limit = self.side.placement.timeout_seconds
        if time.monotonic() - since > limit:
            raise OperationFailed(
                f"a transaction ran past the time limit of {format_seconds(limit)} (--timeout)"
            )
        time.sleep(seconds)
        self.load.check()

    def _stop_clients(self) -> float:
        os.kill(self.load.pid, signal.SIGSTOP)
        self._is_running = False
        return time.monotonic()

    def _start_meters(self, meters: Sequence[Meter]) -> None:
        for meter in meters:
            meter.start(self.side.client)

    def _end_slice(self, start: float, end: float, meters: Sequence[Meter]) -> None:
        # The slice's work is known only when the log is read, so a meter must give its total.
        operation = Operation(reported_span=Span(time.time() - (time.monotonic() - start), end - start))
        readings = {meter.name: meter.read(self.side.client, operation) for meter in reversed(meters)}
        self._add(Slice(start, end, readings))
        self.after_slice()

    def _add(self, added: Slice) -> None:
        self.slices.append(added)
        self.seconds += added.end - added.start

    def _extend_last_slice(self, seconds: float) -> None:
        self.slices[-1] = self.slices[-1]._replace(end=self.slices[-1].end + seconds)
        self.seconds += seconds
