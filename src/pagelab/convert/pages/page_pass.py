"""One pass over the old cluster's pages, on all threads: to write the new ones, or only to count them."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.convert.old_cluster.schema import BTREE, OldCluster, TableWithIndexes
from pagelab.convert.pages.catalog_edits import EDITED_LAST, CatalogEdits
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.pages.sample import Sample, SampleRewriter
from pagelab.convert.pages.schedule import Task, rewrite_all
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.convert.pages.worker_pool import WorkerPool
from pagelab.convert.preflight.declared_widths import may_have_unfit_entries, may_have_unfit_rows
from pagelab.errors import Corrupt
from pagelab.geometry import Geometry
from pagelab.storage import MOST_BLOCKS, Relation, thread_count
from pagelab.storage.rewrite import Destination, OldTree, RewriteContext

MOST_LIKELY_GROWTH = 3  # With room for this many times the old size, a real run does not count pages first.


@dataclass(frozen=True)
class PagePass:
    old: OldCluster
    geometry: Geometry
    jobs: int | None
    work_mem_bytes: int
    seeks_lz4: bool = False
    accepted: frozenset[str] = frozenset()
    deferred: frozenset[str | None] = frozenset()

    def survey(self, families: list[TableWithIndexes] | None = None) -> RelationLog:
        """All the work but the writing."""
        chosen = self.old.families if families is None else families
        with self._workers("Checking pages", sum(map(self.old.total_bytes, chosen))) as workers:
            rewriter = self._rewriter(workers, Destination(), None)
            rewrite_all(workers, rewriter, [(family, None) for family in chosen], self.work_mem_bytes)
        self.old.directory.require_unchanged()
        return rewriter.relation_log

    def write(
        self, destination: Destination, new: Path, relation_log: RelationLog, sample: Sample | None
    ) -> None:
        """Write every relation, or only a sample of them."""
        whole = (one for one in self.old.families if sample is None or one.table.path in sample.whole)
        label = "Writing a sample to rehearse on" if sample else "Rewriting pages"
        with self._workers(label, sum(map(self.old.total_bytes, whole))) as workers:
            writer = replace(self._rewriter(workers, destination, new), relation_log=relation_log)
            if sample:
                writer = SampleRewriter(**vars(writer), sample=sample)
            stages: dict[str, list[Task]] = {name: [] for name in ("", *EDITED_LAST)}
            for schema in self.old.schemas:
                edits = CatalogEdits(
                    schema, self.old.directory.control, writer.relation_log, self.geometry.block_size
                )
                for family in filter(sample.includes, schema.families) if sample else schema.families:
                    stages[next(filter(family.is_catalog, EDITED_LAST), "")].append(
                        (family, edits.edit_for(family))
                    )
            for name, tasks in stages.items():
                if name == "pg_class":  # It holds its own size too, so that is counted first.
                    context = replace(
                        writer.context, destination=Destination(), tick=lambda _: workers.tick(0)
                    )
                    rewrite_all(
                        workers,
                        replace(writer, context=context),
                        [(family, None) for family, _ in tasks],
                        self.work_mem_bytes,
                    )
                rewrite_all(workers, writer, tasks, self.work_mem_bytes)

    def suspects(self) -> list[TableWithIndexes]:
        """List the tables in which something may not fit. Column types rule out most without reading."""
        if self.seeks_lz4:
            return self.old.families
        if self.geometry.block_size >= self.old.directory.geometry.block_size:
            return []
        families = [family for family in self.old.families if family.table.is_heap]
        guilty = {
            id(family)
            for family in families
            if may_have_unfit_rows(family, self.geometry) or self._may_overflow(family)
        }
        indexes = [
            (family, index.relation)
            for family in families
            for index in family.indexes
            if index.is_maintained
            and index.relation.path not in self.deferred
            and index.relation.access_method == BTREE
            and may_have_unfit_entries(index, self.geometry)
        ]
        with self._workers("Checking keys", sum(self.old.bytes_of(index) for _, index in indexes)) as workers:
            context = self._rewriter(workers, Destination(), None).context
            jobs = (functools.partial(_has_long_key, context, index) for _, index in indexes)
            guilty |= {
                id(family)
                for (family, _), is_long in zip(indexes, workers.in_order(jobs), strict=True)
                if is_long
            }
        return [family for family in families if id(family) in guilty]

    def _may_overflow(self, family: TableWithIndexes) -> bool:
        """Tell whether a relation may need more blocks than there are block numbers."""
        largest = max(map(self.old.bytes_of, family.relations()))
        return MOST_LIKELY_GROWTH * largest > MOST_BLOCKS * self.geometry.block_size

    def _workers(self, label: str, total_bytes: int) -> WorkerPool:
        return WorkerPool(thread_count(self.jobs), label, total_bytes, self.old.directory.require_unchanged)

    def _rewriter(self, workers: WorkerPool, destination: Destination, new: Path | None) -> TableRewriter:
        context = RewriteContext(self.old.directory, self.geometry, destination, workers.tick, self.seeks_lz4)
        return TableRewriter(self.old, context, new, RelationLog(), self.accepted, self.deferred)


def _has_long_key(context: RewriteContext, index: Relation) -> bool:
    try:
        return OldTree(context, index).longest_key() > context.geometry.max_index_entry_bytes
    except Corrupt:
        return True  # The survey will say what is wrong, if the tree leads to that page at all.
