"""The meter for --metric: a number that the workload computes and returns in a column."""

import math
from collections.abc import Sequence
from contextlib import suppress

from psycopg.pq.abc import PGresult

from pagelab.lab.load.client import Client, Operation, OperationFailed
from pagelab.lab.meters.meter import Meter
from pagelab.lab.study.measures import Measure


class MetricMeter(Meter):
    def __init__(self, metric: Measure) -> None:
        self.name, self._column = metric.reading, metric.name

    def read(self, client: Client, operation: Operation) -> float:
        return metric_value(self._column, operation.results)


def metric_value(name: str, results: Sequence[PGresult]) -> float:
    """Return the sum of the column `name` in the last result that has it."""
    for result in reversed(results):
        for column in range(result.nfields):
            if result.fname(column) == name.encode():
                cells = [result.get_value(row, column) for row in range(result.ntuples)]
                with suppress(ValueError):
                    if cells and 0 <= (total := sum(float(cell or "") for cell in cells)) < math.inf:
                        return total
                shown = b", ".join(cell or b"NULL" for cell in cells[:3]).decode(errors="replace")
                raise OperationFailed(f'the metric "{name}" must be a number, zero or above, not [{shown}]')
    columns = [(result.fname(c) or b"").decode() for result in results for c in range(result.nfields)]
    raise OperationFailed(f'the workload returns no column "{name}", only: {", ".join(columns) or "nothing"}')
