"""The meters of a timed round. To add one, subclass `Meter` in a module beside this one and list it here.

A meter's readings are stored with each sample, and study/measures.py says which of them get a verdict. The
counters that are shown beside a verdict are taken off the clock, by counters.py.
"""

from pagelab.lab.meters.clock import Clock
from pagelab.lab.meters.cpu import CpuMeter
from pagelab.lab.meters.memory import MemoryMeter
from pagelab.lab.meters.meter import Meter
from pagelab.lab.meters.metric import MetricMeter
from pagelab.lab.meters.wal import WalMeter
from pagelab.lab.study.measures import measures_of, metrics_of
from pagelab.lab.study.workload import Workload


def meters_for(workload: Workload) -> list[Meter]:
    """Keep the clock last. A later meter starts later and is read sooner, so it measures no earlier one."""
    wanted = {measure.reading for measure in measures_of(workload)}
    wal = WalMeter()
    optional = [wal, MemoryMeter(wal.backend_pids), CpuMeter()]
    metrics = map(MetricMeter, metrics_of(workload))
    return [*metrics, *(meter for meter in optional if meter.name in wanted), Clock()]
