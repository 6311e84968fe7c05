"""Measure the user's own queries on converted copies of their cluster."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagelab.advice.candidates import BlockSizes
from pagelab.advice.data_at_size import DataAtSize
from pagelab.advice.time_estimate import require_space, time_notice
from pagelab.base.files import tree_bytes
from pagelab.base.home import cache_directory
from pagelab.base.units import GB, MB, exact_size
from pagelab.build import parse_spec
from pagelab.errors import Refused
from pagelab.lab import SMALLEST_DIRECT_IO_BLOCK, Run, cache_bytes, compare, make_study, resolve_workloads
from pagelab.pgdata.control import Control
from pagelab.pgdata.majors import major_version
from pagelab.progress import Notice, report_progress
from pagelab.registry.clusters import format_pairs

DEFAULT_BUDGET = "2min"

_COPIES = 2  # Each variant has a converted copy, and a working copy of that.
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
    writes: bool

    @classmethod
    def plan(
        cls, directory: Path, control: Control, options: dict[str, Any], memory: str | None
    ) -> "QueryMeasurement":
        options = options | {"from_cluster": directory}
        if not options.get("rounds"):
            options["budget"] = options.get("budget") or DEFAULT_BUDGET
        study = make_study({"variants": ["", ""], **options}, "this advice")
        with contextlib.chdir(study.directory):
            workloads = resolve_workloads(study)
        if unrelated := next((each for each in workloads if not each.dataset.cluster), None):
            raise Refused(
                f'workload "{unrelated.label}" has its own data, so it does not measure this cluster',
                hint="Give your own queries: --workload FILE.sql. `pagelab compare` runs the built-in ones.",
            )
        writes = any(_WRITING.search(" ".join((*each.run, each.builtin))) for each in workloads)
        measurement = cls(directory, control, options, memory, writes)
        measurement._memory_bytes(0)
        return measurement

    def run(
        self, sizes: Sequence[BlockSizes], data_by_size: Mapping[int, DataAtSize], out: str | Path | None
    ) -> tuple[Run, str]:
        """Measure against the first size. Return the run, and a sentence about the cache that it had."""
        present = data_by_size[sizes[0].block_size].total_bytes
        wal_bytes = tree_bytes(self.directory / "pg_wal")
        copied = sum(data_by_size[each.block_size].total_bytes + wal_bytes for each in sizes)
        hint = "Free space, point PAGELAB_CACHE at a larger disk, or name fewer sizes with --candidate."
        needed_bytes = _COPIES * copied + max(tree_bytes(self.directory), present)
        require_space(Path(cache_directory()), needed_bytes, hint)

        settings, remark = self._cache_settings(present, sizes)
        options: dict[str, Any] = self.options | {"set": settings | dict(self.options.get("set") or {})}
        variants = [each.variant(sizes[0]) for each in sizes]
        study = make_study({"variants": variants, **options})
        build = [f"pg={self.control.major}", *format_pairs(self.control.format), study.base]
        loading = len(sizes) * _START_SECONDS + copied / _CONVERSION_BYTES_PER_SECOND
        specs = [parse_spec(*build, each) for each in variants]
        report_progress(Notice(time_notice(specs, loading, study.budget)))
        return compare(*variants, out=out, **options), remark

    def _memory_bytes(self, data_bytes: int) -> int | None:
        return None if self.memory is None else cache_bytes(self.memory, data_bytes)

    def _cache_settings(self, data_bytes: int, sizes: Sequence[BlockSizes]) -> tuple[dict[str, str], str]:
        memory = self._memory_bytes(data_bytes)
        if memory is None:
            return {}, "The copies used the kernel's page cache. If your data exceeds memory, add --memory."
        settings = dict.fromkeys(("shared_buffers", "effective_cache_size"), exact_size(memory))
        remark = f"Each server had {exact_size(memory)} of cache for {data_bytes / MB:,.0f}MB of data"
        has_direct_io = major_version(self.control.major).has_direct_io
        if not has_direct_io or min(sizes).block_size < SMALLEST_DIRECT_IO_BLOCK:
            return settings, f"{remark}, plus the kernel's cache: direct I/O needs PostgreSQL 16 and 4k."
        return settings | {"debug_io_direct": "data"}, f"{remark}, and direct I/O."
