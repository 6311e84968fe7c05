"""Put a side's transactions on its own clock, which stands still between its slices, and sum them up."""

from collections.abc import Sequence

import numpy as np

from pagelab.lab.load.record import LoadRecord, Timeline
from pagelab.lab.load.running_load import Numbers, TransactionLog
from pagelab.lab.rounds.loads.sliced_side import Slice
from pagelab.lab.runs.samples import TIME, Sample

_TIMELINE_STEPS = 150
_FEW_TRANSACTIONS_FOR_EACH_CLIENT = 200


class OwnClock:
    def __init__(self, slices: Sequence[Slice], log: TransactionLog) -> None:
        self._slices = slices
        self._starts = np.array([each.start for each in slices])
        self._lengths = np.array([each.end - each.start for each in slices])
        self._own_starts = np.concatenate([[0], np.cumsum(self._lengths)])
        is_in_time = log.ends <= slices[-1].end
        self._log = log = TransactionLog(*(column[is_in_time] for column in log))
        self._slice_numbers = self._slice_at(log.ends)
        self._ends = self.at(log.ends)
        self._latencies = self._ends - self.at(log.ends - log.latencies)
        self._succeeded = ~np.isnan(log.latencies)

    def at(self, moments: Numbers) -> Numbers:
        """Return the own time at these moments of time.monotonic()."""
        numbers = self._slice_at(moments)
        within = np.clip(moments - self._starts[numbers], 0, self._lengths[numbers])
        return np.asarray(self._own_starts[numbers] + within)

    def measure(
        self, first: int, end: int, *, at_fixed_rate: bool = False, has_whole_transactions: bool = False
    ) -> tuple[list[Sample], LoadRecord]:
        """Return the samples of the slices from `first` up to `end`, and the record of their transactions.

        A sample's time is the slice's length. At a fixed rate that would tell nothing about the server, so
        there it is the sum of the latencies, and the time for each transaction is their mean.
        """
        inside = (self._slice_numbers >= first) & (self._slice_numbers < end)
        counted = inside & self._succeeded
        numbers, latencies = self._slice_numbers[counted] - first, self._latencies[counted]
        work = np.bincount(numbers, minlength=end - first)
        lengths = self._lengths[first:end]
        are_few = 0 < len(numbers) < _FEW_TRANSACTIONS_FOR_EACH_CLIENT * self._client_count()
        if are_few and not (at_fixed_rate or has_whole_transactions):
            lengths = lengths * (len(numbers) / self._rate_by_client(first, inside) / lengths.sum())
        times = np.bincount(numbers, latencies, end - first) if at_fixed_rate else lengths
        samples = [
            Sample(each.readings | {TIME: float(seconds)}, int(count))
            for each, seconds, count in zip(self._slices[first:end], times, work, strict=True)
        ]
        values, counts = np.unique(_three_digits(latencies * 1e6), return_counts=True)
        return samples, LoadRecord(
            seconds=float(lengths.sum()),
            failed=int((inside & ~self._succeeded).sum()),
            retried=int((self._log.retries[inside] > 0).sum()),
            latency_microseconds=values.astype(int).tolist(),
            latency_counts=counts.tolist(),
        )

    def timeline(self, first: int, end: int, checkpoints: Sequence[Sequence[float]]) -> Timeline:
        step = float(self._own_starts[-1]) / _TIMELINE_STEPS
        order = np.argsort(self._ends[self._succeeded])
        ends, latencies = self._ends[self._succeeded][order], self._latencies[self._succeeded][order]
        steps = np.split(latencies, np.searchsorted(ends, step * np.arange(1, _TIMELINE_STEPS)))
        return Timeline(
            step_seconds=step,
            transactions_per_second=[round(len(each) / step, 1) for each in steps],
            median_latency_seconds=[
                round(float(np.median(each)), 6) if len(each) else None for each in steps
            ],
            longest_latency_seconds=[round(float(each.max()), 6) if len(each) else None for each in steps],
            measured=(float(self._own_starts[first]), float(self._own_starts[end])),
            checkpoints=[tuple(self.at(np.array(each)).tolist()) for each in checkpoints],
        )

    def _slice_at(self, moments: Numbers) -> "np.typing.NDArray[np.intp]":
        return np.maximum(np.searchsorted(self._starts, moments, side="right") - 1, 0)

    def _client_count(self) -> int:
        return int(self._log.clients.max()) + 1

    def _rate_by_client(self, first: int, inside: "np.typing.NDArray[np.bool_]") -> float:
        """Time each client from the end of one transaction to the end of another, and add up their rates.

        Counting whole transactions in a fixed time would round each client's share, the same way each round.
        """
        clients, count = self._log.clients.astype(int), self._client_count()
        began, ended = np.zeros(count), np.zeros(count)
        before = self._slice_numbers < first
        np.maximum.at(began, clients[before], self._ends[before])
        np.maximum.at(ended, clients[inside], self._ends[inside])
        work = np.bincount(clients[inside & self._succeeded], minlength=count)
        return float((work[work > 0] / (ended - began)[work > 0]).sum())


def _three_digits(values: Numbers) -> Numbers:
    whole = np.maximum(np.round(values), 1)
    unit = 10.0 ** np.maximum(np.floor(np.log10(whole)) - 2, 0)
    return np.asarray(np.round(whole / unit) * unit)
