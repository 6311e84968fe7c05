"""Expand each workload into one workload for each point of the sweeps. All are measured in every round."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace

from pagelab.base.units import KB, exact_size, parse_size
from pagelab.build import Spec
from pagelab.errors import Refused, did_you_mean
from pagelab.forecast import DEFAULT_WORK_MEM_KB, SortForecast, forecast_sort
from pagelab.geometry import DEFAULT_BLOCK_SIZE
from pagelab.lab.analysis.result_types import Axis
from pagelab.lab.study.model import Study
from pagelab.lab.study.sweep_values import Unit, expand, in_order, quantities, range_ends
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Point, Workload
from pagelab.lab.study.workload_cases import WorkloadCase
from pagelab.lab.study.workload_files import choose_workloads

MAX_CASES = 1024
_SORT_MEMORY = "work_mem"


class Sweep:
    """A study's workloads at each of its points. Without a sweep there is one point, which is empty."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._values = {name: expand(name, items) for name, items in study.sweep.items()}
        cases = choose_workloads(study)
        self._parameters = {name for case in cases for name in case.values}
        self._settings = {name for name in self._values if not _is_parameter(name, cases, study)}
        self._cases = self._without_duplicates(cases)
        count = len(self._cases) * math.prod(map(len, self._values.values()))
        if count > MAX_CASES:
            raise Refused(
                f"the run has {count:,} cases of workloads, counting each point of a sweep",
                hint=f"Give at most {MAX_CASES:,} in one run.",
            )
        self.workloads = [self._at(case, point) for case in self._cases for point in _grid(self._values)]
        self._check_effect()

    def check_variants(self, specs: dict[str, Spec]) -> None:
        for label, spec in specs.items():
            for name in self._settings.intersection(spec.settings):
                raise Refused(f'{name} is swept, and also set for variant "{label}"', hint="Give just one.")

    def check_settings(self, known: Collection[str]) -> None:
        for name in self._settings:
            if name not in known and "." not in name:
                raise Refused(
                    f'cannot sweep "{name}": it is neither a setting nor a parameter of the workloads',
                    detail=f"The workloads' parameters are {', '.join(sorted(self._parameters))}.",
                    hint=did_you_mean(name, [*self._parameters, *known])
                    + "To vary the build, such as its block size, give several variants.",
                )

    def with_forecast_points(self, variants: list[Variant]) -> list[Workload]:
        """Return the workloads, with points added around each work_mem at which a sort gains a merge pass."""
        workloads = []
        for case in self._cases:
            asked = list(_grid(self._values))
            added = [near for point in asked for near in self._threshold_points(case, point, variants)]
            points = asked + added
            for point in _grid({name: in_order(each[name] for each in points) for name in self._values}):
                if point in points:
                    workloads.append(replace(self._at(case, point), is_forecast_point=point not in asked))
        return workloads

    def axes(self, workloads: list[Workload]) -> list[Axis]:
        axes = []
        for name in self._values:
            values = in_order(workload.point[name] for workload in workloads)
            scale = quantities(values)
            positions = tuple(each.amount for each in scale)
            unit: Unit = next((each.unit for each in scale if each.amount), "")
            axes.append(Axis(name, tuple(values), positions, unit, name in self._settings))
        return axes

    def _at(self, case: WorkloadCase, point: Point) -> Workload:
        workload = case.workload({name: value for name, value in point.items() if name in case.values})
        settings = {name: value for name, value in point.items() if name in self._settings}
        return replace(workload, point=point, settings=workload.settings | settings)

    def _without_duplicates(self, cases: list[WorkloadCase]) -> list[WorkloadCase]:
        """Merge cases that differ only in a swept value, as those of `sort` differ only in work_mem."""
        if not self._values:
            return cases
        kept: list[WorkloadCase] = []
        for case in cases:
            alike = [each for each in cases if each.is_like(case, but_for=self._values)]
            if len(alike) <= 1:
                kept.append(case)
            elif case is alike[0]:
                parts = [each.case.split(",") for each in alike]
                shared = [part for part in parts[0] if all(part in each for each in parts)]
                is_all = len(alike) == sum(each.name == case.name for each in cases)
                kept.append(replace(case, case=",".join(shared)) if is_all else case)
        return kept

    def _check_effect(self) -> None:
        for case, name in itertools.product(self._cases, self._values):
            first = next(_grid(self._values))
            work = [asdict(self._at(case, first | {name: value})) for value in self._values[name]]
            if len(work) > 1 and all(each | {"point": {}} == work[0] | {"point": {}} for each in work):
                raise Refused(
                    f'sweeping {name} changes nothing in workload "{case.label}"',
                    hint=f"Use {{{{{name}}}}} in its SQL, or leave that workload out.",
                )

    def _threshold_points(self, case: WorkloadCase, point: Point, variants: list[Variant]) -> Iterator[Point]:
        """Yield the points on both sides of each forecast threshold. Only ranges get them, not lists."""
        if _SORT_MEMORY not in self._settings or point[_SORT_MEMORY] != self._values[_SORT_MEMORY][0]:
            return
        ranges = [range_ends(_SORT_MEMORY, item) for item in self._study.sweep[_SORT_MEMORY]]
        for low, high in filter(None, ranges):
            low_kb, high_kb = (end.amount / KB if end.unit else end.amount for end in (low, high))
            for variant in variants:
                workload = self._at(case, point)
                forecast = _forecast(workload, variant, _block_size(variant), DEFAULT_WORK_MEM_KB)
                for threshold in forecast.thresholds[1:] if forecast else ():
                    if low_kb < threshold.work_mem_kb <= high_kb:
                        for kb in (threshold.work_mem_kb - 1, threshold.work_mem_kb):
                            yield point | {_SORT_MEMORY: exact_size(kb * KB) if low.unit else str(kb)}


def forecast_counters(workload: Workload, variant: Variant, settings: dict[str, str]) -> dict[str, float]:
    """Return the counters that are forecast for a workload's sort. `settings` are in effect, with units."""
    work_mem_kb = parse_size(settings.get(_SORT_MEMORY, f"{DEFAULT_WORK_MEM_KB}kB")) // KB
    if not (found := _forecast(workload, variant, int(settings["block_size"]), work_mem_kb)):
        return {}
    return {"sort_runs": found.runs, "merge_passes": found.merge_passes, "temp_bytes": found.temp_bytes}


def _forecast(workload: Workload, variant: Variant, block_size: int, work_mem_kb: int) -> SortForecast | None:
    if workload.sort_rows:
        with suppress(Refused):  # The forecast does not model every release.
            return forecast_sort(
                workload.sort_rows,
                tuple_bytes=workload.sort_tuple_bytes,
                work_mem_kb=work_mem_kb,
                major=variant.install.major,
                block_size=block_size,
            )
    return None


def _block_size(variant: Variant) -> int:
    if variant.install.build:
        return variant.install.build.format.block_size
    chosen = re.search(r"--with-blocksize=(\d+)", variant.install.configured("--configure"))
    return int(chosen[1]) * KB if chosen else DEFAULT_BLOCK_SIZE


def _grid(values: dict[str, list[str]]) -> Iterator[Point]:
    return (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))


def _is_parameter(name: str, cases: Iterable[WorkloadCase], study: Study) -> bool:
    """Tell a workload parameter from a setting. One that only feeds the setting of its name is a setting."""
    for case in cases:
        if name in case.overridden or (name == "scale" and study.scale):
            raise Refused(
                f'{name} is swept, and also given for workload "{case.label}"', hint="Give just one."
            )
    if not any(name in case.values and name not in case.file.settings for case in cases):
        return False
    if lacking := [case.label for case in cases if name not in case.values]:
        raise Refused(
            f'not every workload has the parameter "{name}"',
            detail=f"These lack it: {', '.join(lacking)}.",
            hint="Name the workloads to sweep with --workload.",
        )
    return True
