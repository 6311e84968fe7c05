"""Ask a server under load for checkpoints, and learn from its log when any ran."""

import math
import re
import time
from contextlib import ExitStack

from pagelab.lab.load.running_load import GrowingFile
from pagelab.lab.load.side import Side
from pagelab.lab.rounds.loads.server_watch import own_connection

_CHECKPOINT = re.compile(rb"(?m)^([\d.]+) LOG:  (?:00000: )?checkpoint (starting|complete)")


class Checkpoints:
    def __init__(self, side: Side, stack: ExitStack) -> None:
        self._requests = own_connection(side)
        stack.callback(self.close)
        if side.client.workload.steady:  # This also restarts the server's timer for the next.
            self._requests.execute("CHECKPOINT")
        self._log = GrowingFile(side.server.log_path)
        self._log.new_lines()
        self.spans: list[list[float]] = []  # Each has its start and its end, in time.monotonic().

    @property
    def is_running(self) -> bool:
        return bool(self.spans) and self.spans[-1][1] == math.inf

    def read_log(self) -> bool:
        """Return whether a checkpoint has started since the last call."""
        count, shift = len(self.spans), time.time() - time.monotonic()
        for moment, event in _CHECKPOINT.findall(self._log.new_lines()):
            if event == b"starting":
                self.spans.append([float(moment) - shift, math.inf])
            elif self.spans:
                self.spans[-1][1] = float(moment) - shift
        return len(self.spans) > count

    def request(self) -> bool:
        """Send CHECKPOINT without waiting for it. Return False if the last one has not been answered yet."""
        connection = self._requests.pgconn
        connection.consume_input()
        while not connection.is_busy():
            if connection.get_result() is None:
                connection.send_query(b"CHECKPOINT")
                return True
        return False

    def wait(self) -> None:
        """Wait for the end of the checkpoint that was requested last."""
        while self._requests.pgconn.get_result() is not None:
            pass

    def close(self) -> None:
        self._requests.close()
