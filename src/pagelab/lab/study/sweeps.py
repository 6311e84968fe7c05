"""Sweeps: each workload becomes one workload for each point, and all of them share the rounds."""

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
from pagelab.lab.study.workload_files import WorkloadCase, choose_workloads

MAX_CASES = 1024
_SORT_MEMORY = "work_mem"


class Sweep:
    """A study's workloads at each of its points. Without a sweep there is one point, which is empty."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._values = {name: expand(name, items) for name, items in study.sweep.items()}
        choices = choose_workloads(study)
        self._parameters = {name for choice in choices for name in choice.values}
        self._settings = {name for name in self._values if not _is_parameter(name, choices, study)}
        self._choices = self._without_duplicates(choices)
        count = len(self._choices) * math.prod(map(len, self._values.values()))
        if count > MAX_CASES:
            raise Refused(
                f"the run has {count:,} cases of workloads, counting each point of a sweep",
                hint=f"Give at most {MAX_CASES:,} in one run.",
            )
        self.workloads = [
            self._at(choice, point) for choice in self._choices for point in _grid(self._values)
        ]
        self._check_effect()

    def check_variants(self, specs: dict[str, Spec]) -> None:
        for label, spec in specs.items():
            for name in self._settings.intersection(spec.settings):
                raise Refused(
                    f'{name} is swept, and also set for variant "{label}"', hint="Leave one of the two out."
                )

    def check_settings(self, known: Collection[str]) -> None:
        for name in self._settings:
            if name not in known and "." not in name:
                raise Refused(
                    f'cannot sweep "{name}": it is neither a setting nor a parameter of the workloads',
                    detail=f"Their parameters are {', '.join(sorted(self._parameters))}.",
                    hint=did_you_mean(name, [*self._parameters, *known])
                    + "What needs another build, such as the block size, goes in the variants.",
                )

    def with_forecast_points(self, variants: list[Variant]) -> list[Workload]:
        """Also both sides of each work_mem at which a variant is expected to gain a merge pass."""
        workloads = []
        for choice in self._choices:
            asked = list(_grid(self._values))
            added = [near for point in asked for near in self._points_at_thresholds(choice, point, variants)]
            points = asked + added
            for point in _grid({name: in_order(each[name] for each in points) for name in self._values}):
                if point in points:
                    workloads.append(replace(self._at(choice, point), is_forecast_point=point not in asked))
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

    def _at(self, choice: WorkloadCase, point: Point) -> Workload:
        workload = choice.workload({name: value for name, value in point.items() if name in choice.values})
        settings = {name: value for name, value in point.items() if name in self._settings}
        return replace(workload, point=point, settings=workload.settings | settings)

    def _without_duplicates(self, choices: list[WorkloadCase]) -> list[WorkloadCase]:
        """Cases that differ only in what is swept, as those of `sort` do in work_mem, are one workload."""
        if not self._values:
            return choices
        kept: list[WorkloadCase] = []
        for choice in choices:
            alike = [each for each in choices if each.is_like(choice, but_for=self._values)]
            if len(alike) <= 1:
                kept.append(choice)
            elif choice is alike[0]:
                shared = [
                    part
                    for part in choice.case.split(",")
                    if all(part in each.case.split(",") for each in alike)
                ]
                is_all = len(alike) == sum(each.name == choice.name for each in choices)
                kept.append(replace(choice, case=",".join(shared)) if is_all else choice)
        return kept

    def _check_effect(self) -> None:
        for choice, name in itertools.product(self._choices, self._values):
            first = next(_grid(self._values))
            work = [asdict(self._at(choice, first | {name: value})) for value in self._values[name]]
            if len(work) > 1 and all(each | {"point": {}} == work[0] | {"point": {}} for each in work):
                raise Refused(
                    f'sweeping {name} changes nothing in workload "{choice.label}"',
                    hint=f"Use {{{{{name}}}}} in its SQL, or leave that workload out.",
                )

    def _points_at_thresholds(
        self, choice: WorkloadCase, point: Point, variants: list[Variant]
    ) -> Iterator[Point]:
        """Only within ranges: a list is measured as it stands."""
        if _SORT_MEMORY not in self._settings or point[_SORT_MEMORY] != self._values[_SORT_MEMORY][0]:
            return
        ranges = [range_ends(_SORT_MEMORY, item) for item in self._study.sweep[_SORT_MEMORY]]
        for low, high in filter(None, ranges):
            low_kb, high_kb = (end.amount / KB if end.unit else end.amount for end in (low, high))
            for variant in variants:
                forecast = _forecast(
                    self._at(choice, point), variant, _block_size(variant), DEFAULT_WORK_MEM_KB
                )
                for threshold in forecast.thresholds[1:] if forecast else ():
                    if low_kb < threshold.work_mem_kb <= high_kb:
                        for kb in (threshold.work_mem_kb - 1, threshold.work_mem_kb):
                            yield point | {_SORT_MEMORY: exact_size(kb * KB) if low.unit else str(kb)}


def forecast_counters(workload: Workload, variant: Variant, settings: dict[str, str]) -> dict[str, float]:
    """`settings` are those in effect, with units."""
    work_mem_kb = (
        parse_size(settings[_SORT_MEMORY]) // KB if _SORT_MEMORY in settings else DEFAULT_WORK_MEM_KB
    )
    if not (found := _forecast(workload, variant, int(settings["block_size"]), work_mem_kb)):
        return {}
    return {"sort_runs": found.runs, "merge_passes": found.merge_passes, "temp_bytes": found.temp_bytes}


def _forecast(workload: Workload, variant: Variant, block_size: int, work_mem_kb: int) -> SortForecast | None:
    if workload.sort_rows:
        with suppress(Refused):  # A release that the forecast does not model.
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


def _is_parameter(name: str, choices: Iterable[WorkloadCase], study: Study) -> bool:
    """A parameter that only passes its value on to the setting of its name counts as that setting."""
    for choice in choices:
        if name in choice.overridden or (name == "scale" and study.scale):
            raise Refused(
                f'{name} is swept, and also given for workload "{choice.label}"',
                hint="Leave one of the two out.",
            )
    if not any(name in choice.values and name not in choice.file.settings for choice in choices):
        return False
    if lacking := [choice.label for choice in choices if name not in choice.values]:
        raise Refused(
            f'not every workload has the parameter "{name}"',
            detail=f"These lack it: {', '.join(lacking)}.",
            hint="Name the workloads to sweep with --workload.",
        )
    return True
