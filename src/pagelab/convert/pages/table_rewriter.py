"""Rewrites one table with its TOAST table and indexes, and records what came of each relation."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagelab.convert.old_cluster.relations import BTREE, Index, OldCluster, TableGroup
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.preflight.too_wide import TOO_WIDE, unfit_entries, unfit_rows
from pagelab.convert.request import POSSIBLE_LOSS
from pagelab.convert.results import Blocked, Finding, RelationSize, finding_on
from pagelab.errors import Corrupt
from pagelab.storage import (
    INIT_FORK,
    LinePointers,
    Relation,
    RowsLost,
    can_list_entries,
    count_unclaimed_values,
    proves_loss,
    weak_sign_of_loss,
)
from pagelab.storage.rewrite import (
    CARRIED_KINDS,
    Chunks,
    HeapRewrite,
    IndexSize,
    RewriteContext,
    RewrittenHeap,
    RewrittenIndex,
    RowEdit,
    Runner,
    SmallBatch,
    SmallHeap,
    TooLarge,
    btree_builder,
    rewrite_sequence,
)


@dataclass(frozen=True)
class TableRewriter:
    old: OldCluster
    context: RewriteContext
    new: Path | None  # None when nothing is written.
    log: RelationLog
    accepted: frozenset[str]
    deferred: frozenset[str | None]  # The paths of the indexes that --defer-index names.

    def rewrite_table(
        self, group: TableGroup, runner: Runner, work_mem_bytes: int, edit: RowEdit | None
    ) -> RewrittenHeap | None:
        """Rewrite a table and its TOAST table. Return what its indexes need, unless they are done too."""
        table = group.table
        with self._blaming(table), ExitStack() as sorts:

            def chunks_of(owner: TableGroup) -> Chunks:
                temporary = None if self.new is None else str(self.new)
                return sorts.enter_context(
                    closing(Chunks(self.context, owner.table, work_mem_bytes, temporary))
                )

            if table.kind == "sequence":
                rewrite_sequence(self.context, table, self._path(table))
                self._record(table, blocks=1, rows=1)
            elif group.is_catalog("pg_largeobject") and self.context.geometry != self.context.source.geometry:
                self._rewrite_chunks(group, chunks_of(group), runner)
            elif table.is_heap:
                toast = chunks_of(group.toast) if group.toast else None
                rewrite = HeapRewrite(self.context, table, group.columns, self._path(table), toast, edit)
                heap = rewrite.run(runner)
                self._record_heap(group, heap)
                if group.toast and toast:
                    self._rewrite_chunks(group.toast, toast, runner)
                self._look_for_lost_rows(group, heap.line_pointers, toast)
                return heap
        return None

    def rewrite_small_tables(self, groups: list[TableGroup]) -> list[TableGroup]:
        """Rewrite many small tables at once, with their indexes. Return those that need the general way."""
        left, waiting = list[TableGroup](), deque(groups)
        while waiting:
            batch, added = SmallBatch(self.context, str(self.new)), list[TableGroup]()
            while waiting and not batch.is_full:
                group = waiting.popleft()
                is_added = self._is_ordinary(group) and batch.add(_heaps_of(group))
                (added if is_added else left).append(group)
            for group, sizes in zip(added, batch.rewrite(), strict=True):
                if sizes is None:
                    left.append(group)
                    continue
                for relation, size in sizes:
                    self._record(relation, size.blocks, size.entries, depth=size.depth)
                self.context.tick(self.old.total_bytes(group))
        return left

    def _is_ordinary(self, group: TableGroup) -> bool:
        return (
            group.table.is_heap
            and group.table.kind != "sequence"
            and not self.context.seeks_lz4
            and not group.is_catalog("pg_largeobject")
            and not (group.toast and self.old.bytes_of(group.toast.table))
            and not any(index.relation.path in self.deferred for index in group.indexes)
        )

    def rewrite_index(self, index: Index, heap: RewrittenHeap) -> None:
        """Carry an index over, or leave it to the new server."""
        relation = index.relation
        with self._blaming(relation):
            if not index.is_maintained or relation.path in self.deferred:
                self._leave_empty(index)
            elif kind := CARRIED_KINDS.get(relation.access_method):
                rewritten = kind.rewrite(self.context, index.definition, self._path(relation), heap)
                if rewritten.possible_loss:
                    self._suspect_loss(heap.line_pointers.table, rewritten.possible_loss.reason)
                self._record_index(index, rewritten)
                return
            else:
                self._leave_to_server(index, f"It is a {relation.access_method} index.")
            self._hold_against_table(relation, heap.line_pointers)
            self.context.tick(self.old.bytes_of(relation))

    def _path(self, relation: Relation) -> str:
        return f"{self.new}{str(relation.path).removeprefix(str(self.context.source.path))}"

    def _rewrite_chunks(self, group: TableGroup, chunks: Chunks, runner: Runner) -> None:
        chunks.read(runner)
        pointers = chunks.line_pointers
        pointers.require_whole(pointers.loss_shown_by_visibility_map(self.context.buffers.reader))
        for index in group.indexes:
            self._hold_against_table(index.relation, pointers)
        self._write_chunks(group, chunks)

    def _write_chunks(self, group: TableGroup, chunks: Chunks) -> None:
        maintained = [index for index in group.indexes if index.is_maintained]
        builders = [
            btree_builder(self.context, index.definition, self._path(index.relation), all_equal_image=True)
            for index in maintained
        ]
        self._record(group.table, *chunks.write(self._path(group.table), builders))
        for index, builder in zip(maintained, builders, strict=True):
            self._record_size(index, builder.finish())
        for index in group.indexes:
            self.context.tick(self.old.bytes_of(index.relation))
            if not index.is_maintained:
                self._leave_empty(index)
        if chunks.value_ids.last is not None:
            self.log.last_value_ids.append(chunks.value_ids.last)

    def _look_for_lost_rows(self, group: TableGroup, pointers: LinePointers, toast: Chunks | None) -> None:
        """Look for signs of lost rows that need no index, such as TOAST values that no row points at."""

        def count_unclaimed() -> int:
            if not toast or not toast.has_unclaimed_chunks:
                return 0
            # The values of dropped columns may have become unclaimed only just now, so count again.
            return count_unclaimed_values(self.context.source, group.table, group.columns, toast.relation)

        pointers.require_whole(pointers.loss_shown_by_visibility_map(self.context.buffers.reader))
        if sign := weak_sign_of_loss(pointers, (one.relation for one in group.indexes), count_unclaimed):
            self._suspect_loss(group.table, sign)

    def _hold_against_table(self, index: Relation, pointers: LinePointers) -> None:
        """Read an index that is not carried over, to check that its entries lead to rows of its table."""
        has_entries = self.old.bytes_of(index) > self.context.source.geometry.block_size
        if index.is_ready and can_list_entries(index) and (has_entries or index.access_method != BTREE):
            damage = pointers.loss_shown_by_whole(index, self.context.buffers.reader)
            if proves_loss(damage):
                pointers.require_whole(damage)
            elif damage:
                self._suspect_loss(pointers.table, damage.reason)

    def _suspect_loss(self, table: Relation, sign: str) -> None:
        hint = f"Compare it with a backup. If no row is missing, pass --accept {POSSIBLE_LOSS}."
        finding = finding_on(table, POSSIBLE_LOSS, "may have lost rows", sign, hint)
        if POSSIBLE_LOSS in self.accepted:
            self.log.warnings.append(replace(finding, hint=""))
        else:
            self._block(finding)

    def _record_heap(self, group: TableGroup, heap: RewrittenHeap) -> None:
        table, found = group.table, heap.findings
        counts = {name: getattr(found, name) for name in ("moved_values", "inline_rows", "inline_bytes")}
        self._record(table, *heap.size, **counts)
        if found.unfit:
            self._block(*unfit_rows(self.old, group, found, self.context.geometry))
        if found.has_lz4 and self.context.seeks_lz4:
            hint = "Install the lz4 library and its headers, and build again."
            self._block(
                finding_on(table, "feature", "has values in lz4, which the new build lacks", hint=hint)
            )

    def _record_index(self, index: Index, rewritten: RewrittenIndex) -> None:
        self._record_size(index, rewritten.size)
        if rewritten.unfit or rewritten.unfit_if_inserted:
            self._block(unfit_entries(index, rewritten, self.context.geometry))
        elif rewritten.why_rebuilt:
            self._leave_to_server(index, rewritten.why_rebuilt)

    def _leave_to_server(self, index: Index, why: str) -> None:
        self._write_placeholder(index)
        self.log.warnings.append(finding_on(index.relation, "rebuild", "is rebuilt by the new server", why))
        blocks = -(-self.old.bytes_of(index.relation) // self.context.geometry.block_size)
        self._record(index.relation, blocks, 0, is_rebuilt=True)

    def _leave_empty(self, index: Index) -> None:
        self._record(index.relation, self._write_placeholder(index), 0)
        if index.relation.path in self.deferred:
            kind, predicate, hint = "deferred-index", "is deferred", "REINDEX it in the new cluster."
            detail = "It is invalid and empty: queries do not use it, and writes do not maintain it."
        else:
            kind, predicate, hint = "invalid-index", "is invalid", "REINDEX it or drop it."
            detail = "As before, queries do not use it and writes do not maintain it. It is left empty."
        self.log.warnings.append(finding_on(index.relation, kind, predicate, detail, hint))

    def _write_placeholder(self, index: Index) -> int:
        """Write an empty stand-in for the index, and return its number of blocks."""
        relation, path, destination = index.relation, self._path(index.relation), self.context.destination
        self.log.unready.add(relation.path)
        destination.remove(path)
        if relation.access_method == BTREE:
            return btree_builder(self.context, index.definition, path, all_equal_image=False).finish().blocks
        for fork in ["", INIT_FORK] if relation.persistence == "unlogged" else [""]:
            destination.write(path + fork, 0, self.context.buffers.new_pages[:0])
        return 0

    def _record_size(self, index: Index, size: IndexSize) -> None:
        self._record(index.relation, size.blocks, size.entries, depth=size.depth)

    def _record(self, relation: Relation, blocks: int, rows: int, **more: Any) -> None:
        self.log.sizes[relation.path] = RelationSize(
            relation.database.name if relation.database else None,
            relation.schema,
            relation.name,
            relation.kind,
            relation.access_method,
            relation.is_system,
            self.old.bytes_of(relation),
            blocks * self.context.geometry.block_size,
            rows,
            **more,
        )

    def _block(self, *blockers: Finding) -> None:
        """Record blockers. A conversion stops here, while a check goes on to find the others."""
        self.log.blockers += blockers
        if self.new is not None:
            self.context.source.require_unchanged()
            raise Blocked(blockers)

    @contextmanager
    def _blaming(self, relation: Relation) -> Iterator[None]:
        try:
            yield
        except RowsLost as error:
            self._block(damage_in(self.old.owner_of(error.table), error))
        except Corrupt as error:
            self._block(damage_in(relation, error))
        except TooLarge as error:
            self._block(
                finding_on(relation, TOO_WIDE, f"does not fit: {error.message}", error.detail, error.hint)
            )


def _heaps_of(group: TableGroup) -> list[SmallHeap]:
    heaps = [group, group.toast] if group.toast else [group]
    return [SmallHeap(one.table, [index.definition for index in one.indexes]) for one in heaps]


def damage_in(relation: Relation, error: Corrupt) -> Finding:
    hint = "REINDEX it in the old cluster." if relation.kind == "index" else error.hint
    return finding_on(relation, "damage", f"is damaged: {error.message}", error.detail, hint)
