"""The meters of a timed round. To add one, subclass `Meter` in a module beside this one and list it here.

A meter's readings are stored with each sample. Reports show only that of the clock, or of --metric, by way
of analysis/run_summary.py. Exact counts such as WAL bytes are taken off the clock, by counters.py.
"""

from pagelab.lab.meters.clock import Clock
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.metric import MetricMeter
from pagelab.lab.study.workload import Workload


def meters_for(workload: Workload) -> list[Meter]:
    """Keep the clock last. The last meter starts last and is read first, so it times no other meter."""
    return [MetricMeter(), Clock()] if workload.metric else [Clock()]
