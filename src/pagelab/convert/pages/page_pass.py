"""One pass over the old cluster's pages on all threads, to write the new pages or only to count them."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.convert.old_cluster.relations import Index, OldCluster, TableGroup
from pagelab.convert.pages.catalog_edits import EDITED_LAST, CatalogEdits
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.pages.sample import Sample, SampleRewriter
from pagelab.convert.pages.schedule import Task, rewrite_all
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.convert.pages.worker_pool import WorkerPool
from pagelab.convert.preflight.declared_widths import may_have_unfit_entries, may_have_unfit_rows
from pagelab.errors import Corrupt
from pagelab.geometry import Geometry
from pagelab.storage import MOST_BLOCKS, thread_count
from pagelab.storage.rewrite import CARRIED_KINDS, Destination, RewriteContext

MOST_LIKELY_GROWTH = 3  # With free space of this many times the old size, pages are not counted first.


@dataclass(frozen=True)
class PagePass:
    old: OldCluster
    geometry: Geometry
    jobs: int | None
    work_mem_bytes: int
    seeks_lz4: bool = False
    accepted: frozenset[str] = frozenset()
    deferred: frozenset[str | None] = frozenset()

    def measure(self, groups: list[TableGroup] | None = None) -> RelationLog:
        """Do all the work on these tables, or on every table, except for the writing."""
        chosen = self.old.groups if groups is None else groups
        with self._workers("Checking pages", sum(map(self.old.total_bytes, chosen))) as workers:
            rewriter = self._rewriter(workers, Destination(), None)
            rewrite_all(workers, rewriter, [(group, None) for group in chosen], self.work_mem_bytes)
        self.old.directory.require_unchanged()
        return rewriter.log

    def write(self, destination: Destination, new: Path, log: RelationLog, sample: Sample | None) -> None:
        """Write every relation, or only a sample of them."""
        whole = (one for one in self.old.groups if sample is None or one.table.path in sample.whole)
        label = "Writing a sample to rehearse on" if sample else "Rewriting pages"
        with self._workers(label, sum(map(self.old.total_bytes, whole))) as workers:
            writer = replace(self._rewriter(workers, destination, new), log=log)
            if sample:
                writer = SampleRewriter(**vars(writer), sample=sample)
            stages: dict[str, list[Task]] = {name: [] for name in ("", *EDITED_LAST)}
            for schema in self.old.schemas:
                edits = CatalogEdits(schema, self.old.directory.control, writer.log, self.geometry.block_size)
                for group in filter(sample.includes, schema.groups) if sample else schema.groups:
                    stages[next(filter(group.is_catalog, EDITED_LAST), "")].append(
                        (group, edits.edit_for(group))
                    )
            for name, tasks in stages.items():
                if name == "pg_class":  # pg_class holds its own size, so measure it before writing.
                    context = replace(
                        writer.context, destination=Destination(), tick=lambda _: workers.tick(0)
                    )
                    rewrite_all(
                        workers,
                        replace(writer, context=context),
                        [(group, None) for group, _ in tasks],
                        self.work_mem_bytes,
                    )
                rewrite_all(workers, writer, tasks, self.work_mem_bytes)

    def tables_that_may_not_fit(self) -> list[TableGroup]:
        """Most tables can be ruled out from their column types, without reading them."""
        if self.seeks_lz4:
            return self.old.groups
        if self.geometry.block_size >= self.old.directory.geometry.block_size:
            return []
        groups = [group for group in self.old.groups if group.table.is_heap]
        doubtful = {
            id(group)
            for group in groups
            if may_have_unfit_rows(group, self.geometry) or self._may_overflow(group)
        }
        indexes = [
            (group, index)
            for group in groups
            for index in group.indexes
            if index.is_maintained
            and index.relation.path not in self.deferred
            and index.relation.access_method in CARRIED_KINDS
            and may_have_unfit_entries(index, self.geometry)
        ]
        with self._workers(
            "Checking keys", sum(self.old.bytes_of(index.relation) for _, index in indexes)
        ) as workers:
            context = self._rewriter(workers, Destination(), None).context
            jobs = (functools.partial(_has_long_key, context, index) for _, index in indexes)
            doubtful |= {
                id(group)
                for (group, _), is_long in zip(indexes, workers.in_order(jobs), strict=True)
                if is_long
            }
        return [group for group in groups if id(group) in doubtful]

    def _may_overflow(self, group: TableGroup) -> bool:
        """Tell whether a relation may need more blocks than there are block numbers."""
        largest = max(map(self.old.bytes_of, group.relations()))
        return MOST_LIKELY_GROWTH * largest > MOST_BLOCKS * self.geometry.block_size

    def _workers(self, label: str, total_bytes: int) -> WorkerPool:
        return WorkerPool(thread_count(self.jobs), label, total_bytes, self.old.directory.require_unchanged)

    def _rewriter(self, workers: WorkerPool, destination: Destination, new: Path | None) -> TableRewriter:
        sort_bytes = self.work_mem_bytes // thread_count(self.jobs)
        context = RewriteContext(
            self.old.directory, self.geometry, destination, workers.tick, self.seeks_lz4, sort_bytes
        )
        return TableRewriter(self.old, context, new, RelationLog(), self.accepted, self.deferred)


def _has_long_key(context: RewriteContext, index: Index) -> bool:
    may_not_fit = CARRIED_KINDS[index.relation.access_method].may_not_fit
    try:
        return may_not_fit is not None and may_not_fit(context, index.definition)
    except Corrupt:
        return True  # Measuring the index will say what is wrong, if the tree leads to that page at all.
