"""Rewrites one table with all that belongs to it, and records what came of each relation."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pagelab.convert.results import Blocked, Finding, RelationSize, finding_on
from pagelab.convert.schema import BTREE, Family, Index, OldCluster
from pagelab.errors import Corrupt
from pagelab.storage.forks import INIT_FORK
from pagelab.storage.relation import Relation
from pagelab.storage.rewrite.btree_builder import TreeSize
from pagelab.storage.rewrite.btree_limits import is_compressible
from pagelab.storage.rewrite.btree_reader import OldTree
from pagelab.storage.rewrite.btree_rewrite import RewrittenTree, rewrite_tree
from pagelab.storage.rewrite.chunk_rewrite import Chunks, ObjectTooLong
from pagelab.storage.rewrite.heap_rewrite import HeapRewrite, RewrittenHeap, RowEdit, Unfit
from pagelab.storage.rewrite.sequence import rewrite_sequence
from pagelab.storage.rewrite.workshop import Runner, Workshop
from pagelab.units import exact_size

_LONGEST_SHORT_VALUE = 130  # With a full header, the longest value that an index stores with a short one.


@dataclass
class Ledger:
    """Filled by all threads. Relations go by their old path: every database lists the shared ones."""

    sizes: dict[str | None, RelationSize] = field(default_factory=dict)
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    unready: set[str | None] = field(default_factory=set)  # Indexes left empty: invalid, or to be rebuilt.
    last_value_ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class FamilyRewriter:
    old: OldCluster
    shop: Workshop
    new: Path | None  # None when nothing is written.
    ledger: Ledger

    def rewrite_table(
        self, family: Family, runner: Runner, work_mem_bytes: int, edit: RowEdit | None
    ) -> RewrittenHeap | None:
        """With its TOAST table. Returns what its indexes need, unless they are done with too."""
        table = family.table
        with self._blaming(table), ExitStack() as sorts:

            def chunks_of(owner: Family) -> Chunks:
                temporary = None if self.new is None else str(self.new)
                return sorts.enter_context(closing(Chunks(self.shop, owner.table, work_mem_bytes, temporary)))

            if table.kind == "sequence":
                rewrite_sequence(self.shop, table, self._path(table))
                self._record(table, blocks=1, rows=1)
            elif family.is_catalog("pg_largeobject") and self._changes_size:
                self._rewrite_chunks(family, chunks_of(family), runner)
            elif table.is_heap:
                toast = chunks_of(family.toast) if family.toast else None
                heap = HeapRewrite(self.shop, table, family.columns, self._path(table), toast, edit).run(
                    runner
                )
                self._record_heap(family, heap)
                if family.toast and toast:
                    self._rewrite_chunks(family.toast, toast, runner)
                return heap
        return None

    def rewrite_index(self, index: Index, heap: RewrittenHeap) -> None:
        relation = index.relation
        with self._blaming(relation):
            if not index.is_valid:
                self._leave_empty(index)
            elif relation.access_method != BTREE:
                self._leave_to_server(index, f"It is a {relation.access_method} index.")
            elif not (old := OldTree(self.shop, relation)).orders_by_address:
                self._leave_to_server(index, "It was built before PostgreSQL 12.")
            else:
                self._record_tree(index, rewrite_tree(self.shop, index.tree, old, self._path(relation), heap))
                return
            self.shop.tick(self.old.bytes_of(relation))

    @property
    def _changes_size(self) -> bool:
        return self.shop.geometry != self.shop.source.geometry

    def _path(self, relation: Relation) -> str:
        return f"{self.new}{str(relation.path).removeprefix(str(self.shop.source.path))}"

    def _rewrite_chunks(self, family: Family, chunks: Chunks, runner: Runner) -> None:
        valid = [index for index in family.indexes if index.is_valid]
        builders = [index.tree.builder(self.shop, self._path(index.relation), True) for index in valid]
        size = chunks.rewrite(self._path(family.table), builders, runner)
        self._record(family.table, *size)
        for index, builder in zip(valid, builders, strict=True):
            self._record_size(index, builder.finish())
        for index in family.indexes:
            self.shop.tick(self.old.bytes_of(index.relation))
            if not index.is_valid:
                self._leave_empty(index)
        if chunks.value_ids.last is not None:
            self.ledger.last_value_ids.append(chunks.value_ids.last)

    def _record_heap(self, family: Family, heap: RewrittenHeap) -> None:
        table, found = family.table, heap.oddities
        counts = {name: getattr(found, name) for name in ("moved_values", "inline_rows", "inline_bytes")}
        self._record(table, *heap.size, **counts)
        if found.unfit:
            hint = "Split or shorten the rows, or choose a larger block size."
            if not family.toast and not table.is_system and any(map(is_compressible, family.columns)):
                hint = "Give it a TOAST table, by adding a text column and dropping it again. " + hint
            self._block(self._unfit(table, found.unfit, "Row", self.shop.geometry.max_row_bytes, hint))
        if found.has_lz4 and self.shop.seeks_lz4:
            hint = "Install the lz4 library and its headers, and build again."
            self._block(
                finding_on(table, "feature", "has values in lz4, which the new build lacks", hint=hint)
            )

    def _record_tree(self, index: Index, tree: RewrittenTree) -> None:
        geometry = self.shop.geometry
        self._record_size(index, tree.size)
        if tree.unfit:
            hint = "Index a hash or a prefix of the column, or choose a larger block size."
            self._block(
                self._unfit(
                    index.relation, tree.unfit, "The entry for row", geometry.max_index_entry_bytes, hint
                )
            )
        elif not tree.is_complete:
            self._leave_to_server(index, "Some entries fit only if the server can compress them.")
        elif (
            geometry.index_compression_bytes < min(_LONGEST_SHORT_VALUE, tree.longest_key)
            and geometry.block_size < self.shop.source.geometry.block_size
            and any(map(is_compressible, index.tree.columns))
        ):
            self._leave_to_server(
                index, "At this size the server compresses short keys, and amcheck expects that."
            )

    def _unfit(self, relation: Relation, unfit: Unfit, subject: str, most_bytes: int, hint: str) -> Finding:
        detail = "{} ({},{}) takes".format(subject, *unfit.address)
        detail += f" {unfit.length:,} bytes; the limit is {most_bytes:,}."
        detail += f" {unfit.number:,} in all are too long." * (unfit.number > 1)
        predicate = f"does not fit {exact_size(self.shop.geometry.block_size)} blocks"
        return finding_on(relation, "too-wide", predicate, detail, hint)

    def _leave_to_server(self, index: Index, why: str) -> None:
        self._write_placeholder(index)
        hint = "Only the rebuild can tell whether its entries fit. If it fails, there is no new cluster."
        self.ledger.warnings.append(
            finding_on(index.relation, "rebuild", "is rebuilt by the new server", why, hint)
        )
        blocks = -(-self.old.bytes_of(index.relation) // self.shop.geometry.block_size)
        self._record(index.relation, blocks, 0, is_rebuilt=True)

    def _leave_empty(self, index: Index) -> None:
        self._record(index.relation, self._write_placeholder(index), 0)
        detail, hint = "It stays invalid, is left empty, and takes no new entries.", "REINDEX it or drop it."
        self.ledger.warnings.append(finding_on(index.relation, "invalid-index", "is invalid", detail, hint))

    def _write_placeholder(self, index: Index) -> int:
        """Returns its blocks."""
        relation, path, destination = index.relation, self._path(index.relation), self.shop.destination
        self.ledger.unready.add(relation.path)
        destination.remove(path)
        if relation.access_method == BTREE:
            return index.tree.builder(self.shop, path, False).finish().blocks
        for fork in ["", INIT_FORK][: 1 + (relation.persistence == "unlogged")]:
            destination.write(path + fork, 0, self.shop.buffers.new_pages[:0])
        return 0

    def _record_size(self, index: Index, size: TreeSize) -> None:
        self._record(index.relation, size.blocks, size.entries, depth=size.depth)

    def _record(self, relation: Relation, blocks: int, rows: int, **more: Any) -> None:
        self.ledger.sizes[relation.path] = RelationSize(
            relation.database.name if relation.database else None,
            relation.schema,
            relation.name,
            relation.kind,
            relation.access_method,
            relation.is_system,
            self.old.bytes_of(relation),
            blocks * self.shop.geometry.block_size,
            rows,
            **more,
        )

    def _block(self, blocker: Finding) -> None:
        """A check goes on to find the others."""
        self.ledger.blockers.append(blocker)
        if self.new is not None:
            self.shop.source.require_unchanged()
            raise Blocked([blocker])

    @contextmanager
    def _blaming(self, relation: Relation) -> Iterator[None]:
        try:
            yield
        except Corrupt as error:
            self._block(damage_in(relation, error))
        except ObjectTooLong as error:
            self._block(
                finding_on(relation, "too-wide", f"does not fit: {error.message}", error.detail, error.hint)
            )


def damage_in(relation: Relation, error: Corrupt) -> Finding:
    hint = "REINDEX it in the old cluster." if relation.kind == "index" else error.hint
    return finding_on(relation, "damage", f"is damaged: {error.message}", error.detail, hint)
