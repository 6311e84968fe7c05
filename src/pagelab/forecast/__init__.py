"""PostgreSQL's sort and vacuum memory, predicted. docs/forecast.md is the manual.

The vacuum forecast is imported when it is first used: it needs Numba, and the sort forecast must not wait.
"""

import importlib
from typing import TYPE_CHECKING

from pagelab.forecast.sort.forecast import PassThreshold, SortForecast, forecast_sort

if TYPE_CHECKING:
    from pagelab.forecast.vacuum.dead_stores import StoreForecast
    from pagelab.forecast.vacuum.described_table import forecast_vacuum_of_rows
    from pagelab.forecast.vacuum.forecast import VacuumForecast
    from pagelab.forecast.vacuum.real_table import forecast_vacuum

__all__ = [
    "PassThreshold",
    "SortForecast",
    "StoreForecast",
    "VacuumForecast",
    "forecast_sort",
    "forecast_vacuum",
    "forecast_vacuum_of_rows",
]

_LATE_MODULES = {
    "StoreForecast": "dead_stores",
    "VacuumForecast": "vacuum",
    "forecast_vacuum": "real_table",
    "forecast_vacuum_of_rows": "described_table",
}


def __getattr__(name: str) -> object:
    if name not in _LATE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE_MODULES[name]}"), name)
