"""What is stored about one side of a load's round, besides the samples of its slices."""

from dataclasses import dataclass

from pydantic import BaseModel


@dataclass(frozen=True)
class Timeline:
    """A side's whole round in equal steps. All times are on its own clock, which stands while it waits."""

    step_seconds: float
    transactions_per_second: list[float]
    median_latency_seconds: list[float | None]  # A step in which no transaction ended has None.
    longest_latency_seconds: list[float | None]
    measured: tuple[float, float]  # When the warm-up ended, and when the last whole cycle did.
    checkpoints: list[tuple[float, float]]  # The start and the end of each.


class ReplayRecord(BaseModel):
    """What a statement log adds. The first four count the whole log's statements."""

    replayable: int
    held_by_backup: int
    failed_in_log: int
    left_out: dict[str, int]  # The key is the reason.
    gap_seconds: float  # From the backup to the start of a log that writes.
    lacks_roles: bool
    has_unchecked_keys: bool
    share_of_log: float  # The share of the log's transactions that the round replayed.
    log_seconds: float  # How long those had taken in the log.
    rows: int
    share_of_empty_writes: float  # Of all statements, the UPDATEs and DELETEs that found no row.
    seconds: float  # The sum of the statements' latencies.
    shapes: dict[str, tuple[int, float]]  # The calls and seconds of the heaviest.
    errors: list[tuple[str, str, int]]  # Each has a condition, a shape and a count.


class StandbyRecord(BaseModel):
    """What a standby adds. Its mean lag and its time for each transaction are in the samples."""

    longest_lag_seconds: float
    lag_bytes: float  # The mean.
    replayed_bytes: int  # This and the next are of the timed backlogs.
    replay_seconds: float


class LoadRecord(BaseModel):
    """The field names are part of run format 2. A new field needs a default."""

    seconds: float
    failed: int
    retried: int
    # A histogram of the transactions that succeeded. The latencies ascend, with three significant digits.
    latency_microseconds: list[int]
    latency_counts: list[int]
    totals: dict[str, float] = {}  # What the server did during the measured seconds.
    read_bytes: float = 0  # For each transaction, warm-up included, from outside shared_buffers.
    timeline: Timeline | None = None
    checkpoint_kind: str = ""  # Under --steady, "spread" or "immediate" if the load writes.
    warnings: list[str] = []
    replay: ReplayRecord | None = None
    standby: StandbyRecord | None = None
