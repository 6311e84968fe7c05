"""Measure the user's own queries on converted copies of their cluster, beside the cheap alternatives."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagelab.advice.alternatives import alternatives_for
from pagelab.advice.cache_settings import cache_settings
from pagelab.advice.candidates import BlockSizes
from pagelab.advice.data_at_size import DataAtSize
from pagelab.advice.decision import Decision, decide
from pagelab.advice.time_estimate import require_space, time_notice
from pagelab.base.files import tree_bytes
from pagelab.base.home import cache_directory
from pagelab.base.scratch import work_place
from pagelab.base.units import GB
from pagelab.build import parse_spec
from pagelab.errors import Refused
from pagelab.lab import (
    Run,
    Workload,
    cache_bytes,
    compare,
    configured_settings,
    make_study,
    resolve_workloads,
)
from pagelab.pgdata.control import Control
from pagelab.progress import Notice, report_progress
from pagelab.registry.clusters import format_pairs

_BUDGET, _BUDGET_IN_STEADY_STATE = "2min", "5min"
_CONVERSION_BYTES_PER_SECOND = GB / 10
_START_SECONDS = 10
_WRITING = re.compile(r"(?i)\b(insert|update|delete|merge|copy|call|do|refresh|create)\b")


@dataclass(frozen=True)
class QueryMeasurement:
    """A planned measurement. `plan` refuses bad options before the cluster's data is read."""

    directory: Path
    control: Control
    options: dict[str, Any]
    memory: str | None
    out: str | Path | None
    writes: bool

    @classmethod
    def plan(cls, directory: Path, control: Control, options: dict[str, Any]) -> "QueryMeasurement":
        options = options | {"from_cluster": directory}
        memory, out = options.pop("memory"), options.pop("out")
        study = make_study({"variants": ["", ""], **options}, "this advice")
        with contextlib.chdir(study.directory):
            workloads = resolve_workloads(study)
        if unrelated := next((each for each in workloads if not each.dataset.cluster), None):
            raise Refused(
                f'workload "{unrelated.label}" has its own data, so it does not measure this cluster',
                hint="Give your own queries: --workload FILE.sql. `pagelab compare` runs the built-in ones.",
            )
        writing = [each for each in workloads if _writes(each)]
        options["steady"] = study.steady or any(each.is_continuous for each in writing)
        if not options.get("rounds"):
            options["budget"] = options.get("budget") or (
                _BUDGET_IN_STEADY_STATE if options["steady"] else _BUDGET
            )
        if memory:
            cache_bytes(memory, data_bytes=0)
        return cls(directory, control, options, memory, out, bool(writing))

    def run(
        self, present: BlockSizes, candidates: Sequence[BlockSizes], data_by_size: Mapping[int, DataAtSize]
    ) -> tuple[Run, Decision]:
        sizes, asked = [present, *candidates], dict(self.options.get("set") or {})
        own = configured_settings(self.directory) | {name: str(value) for name, value in asked.items()}
        # The lab can space one side's checkpoints further only while it spaces them itself.
        is_spaced_by_lab = (
            self.options["steady"] and not {"checkpoint_timeout", "max_wal_size"} & asked.keys()
        )
        alternatives = alternatives_for(own, is_steady=is_spaced_by_lab) if self.writes else []
        variants = [each.variant(present) for each in sizes]
        variants += [f"{present.spec},{each.variant}" for each in alternatives]

        data_bytes, wal_bytes = (
            data_by_size[present.block_size].total_bytes,
            tree_bytes(self.directory / "pg_wal"),
        )
        converted = sum(data_by_size[each.block_size].total_bytes + wal_bytes for each in sizes)
        working = converted + len(alternatives) * (data_bytes + wal_bytes)
        aged = working if self.options["steady"] else 0
        hint = "Free space, point PAGELAB_CACHE at a larger disk, or name fewer sizes with --candidate."
        require_space(
            Path(cache_directory()),
            converted + working + aged + max(tree_bytes(self.directory), data_bytes),
            hint,
        )

        settings, remark = cache_settings(self.control, own, self.memory, data_bytes, sizes, len(variants))
        options: dict[str, Any] = self.options | {"set": settings | asked}
        study = make_study({"variants": variants, **options})
        build = [f"pg={self.control.major}", *format_pairs(self.control.format), study.base]
        loading = len(variants) * _START_SECONDS + converted / _CONVERSION_BYTES_PER_SECOND
        specs = [parse_spec(*build, each) for each in variants[: len(sizes)]]
        copies = f"Copies of your data lie in {work_place()} meanwhile, and are removed at the end."
        report_progress(Notice(f"{time_notice(specs, loading, study.budget)} {copies}"))
        run = compare(*variants, out=self.out, **options)
        decision = decide(run, present, candidates, alternatives)
        return run, replace(decision, reasons=(*decision.reasons, remark))


def _writes(workload: Workload) -> bool:
    return (
        workload.log.writes
        if workload.log
        else bool(_WRITING.search(" ".join((*workload.run, workload.builtin))))
    )
