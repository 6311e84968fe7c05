"""Add the rate of a workload's COPY statements to the result for its time."""

from dataclasses import replace

from pagelab.lab.analysis.result_types import Measured, Result
from pagelab.lab.runs.samples import TIME


def with_copy_rates(result: Result) -> Result:
    if result.measure != TIME or result.is_metric:
        return result
    return replace(
        result, on_baseline=_with_rates(result.on_baseline), on_variant=_with_rates(result.on_variant)
    )


def _with_rates(side: Measured) -> Measured:
    if "copy_bytes" not in side.counters:
        return side
    rates = {f"{unit}_per_second": side.counters[f"copy_{unit}"] / side.value for unit in ("rows", "bytes")}
    return replace(side, copy=rates)
