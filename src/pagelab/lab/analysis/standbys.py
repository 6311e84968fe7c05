"""Sum up what the rounds recorded of one side's standby, besides the measures that get a verdict."""

import statistics
from collections.abc import Sequence

from pagelab.lab.load.record import LoadRecord


def standby_figures(records: Sequence[LoadRecord]) -> dict[str, float]:
    if not (rounds := [record.standby for record in records if record.standby]):
        return {}
    replayed_bytes = sum(each.replayed_bytes for each in rounds)
    return {
        "replay_bytes_per_second": replayed_bytes / sum(each.replay_seconds for each in rounds),
        "lag_bytes": statistics.fmean(each.lag_bytes for each in rounds),
        "longest_lag_seconds": max(each.longest_lag_seconds for each in rounds),
    }
