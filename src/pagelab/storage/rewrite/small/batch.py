"""Describes a batch of small tables to the kernels, and writes the files that they make."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pagelab.geometry import Geometry
from pagelab.storage.files.forks import VISIBILITY_FORK, Fork
from pagelab.storage.files.small_files import packed_paths, read_files
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.btree.entry_limits import may_expand_too_far
from pagelab.storage.rewrite.btree.new_tree import leaf_fillfactor, may_merge_entries
from pagelab.storage.rewrite.btree.rewrite import compresses_short_keys, key_layout
from pagelab.storage.rewrite.carried_index import IndexDefinition, IndexSize
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.heap.new_heap import reserved_bytes, write_free_space_map
from pagelab.storage.rewrite.small import workspace as column
from pagelab.storage.rewrite.small.heap import rewrite_small_heap
from pagelab.storage.rewrite.small.tree import rewrite_small_tree
from pagelab.storage.rewrite.small.workspace import BATCH_BYTES, DECLINED, SMALL_BYTES, Workspace
from pagelab.storage.visibility.slru import Logs
from pagelab.storage.visibility.transaction_status import History

_UNUSED_FOR_A_TABLE = (0,) * 4
_RESULTS = (0,) * 4


class SmallHeap(NamedTuple):
    table: Relation
    indexes: Sequence[IndexDefinition]


class SmallBatch:
    """Takes families of heaps, such as a table and its TOAST table. Each is written whole or declined."""

    def __init__(self, context: RewriteContext, new_directory: str) -> None:
        self._context, self._new_directory = context, new_directory
        self._old_blocks = 0
        self._old_paths: list[str] = []
        self._old_spans: list[tuple[int, int]] = []
        self._relations: list[Relation] = []
        self._described: list[tuple[int, ...]] = []
        self._family_ends: list[int] = []
        self._key_layouts = [np.empty((0, 3), np.int64)]
        self._key_columns = 0

    @property
    def is_full(self) -> bool:
        return self._old_blocks * self._context.source.geometry.block_size >= BATCH_BYTES

    def add(self, family: Sequence[SmallHeap]) -> bool:
        """Add a family, unless its catalog rows or the sizes of its files rule the shortcut out."""
        if not self._may_take(family):
            return False
        for table, indexes in family:
            heap, marks = self._fork(table), self._visibility_map(table)
            place = self._place(heap), heap.blocks, marks.blocks
            self._place(marks)
            self._relations.append(table)
            geometry = self._context.geometry
            rules = reserved_bytes(table, geometry), geometry.toast_threshold_bytes
            self._described.append((False, *place, *rules, *_UNUSED_FOR_A_TABLE, *_RESULTS))
            for index in indexes:
                self._add_index(index)
        self._family_ends.append(len(self._relations))
        return True

    def rewrite(self) -> list[list[tuple[Relation, IndexSize]] | None]:
        """Return for each family the new size of each relation, or None if it is declined."""
        context, source = self._context, self._context.source
        space, spans = context.buffers.small, np.array(self._old_spans, np.int64).reshape(-1, 2)
        if not self._relations or not read_files(packed_paths(self._old_paths), spans, space.old_pages):
            return [None] * len(self._family_ends)
        described, layouts = np.array(self._described, np.int64), np.concatenate(self._key_layouts)
        geometries, has_checksums = (source.geometry, context.geometry), source.control.checksum_version != 0
        _rewrite_all(
            space, described, layouts, source.history, source.log_cache.logs, *geometries, has_checksums
        )
        results = list(zip(self._relations, described[:, column.NEW_FIRST :].tolist(), strict=True))
        families = [
            results[start:end] for start, end in zip([0, *self._family_ends], self._family_ends, strict=False)
        ]
        taken = [all(blocks != DECLINED for _, (_, blocks, _, _) in family) for family in families]
        if context.destination.keeps_pages:
            self._write(
                [one for family, is_taken in zip(families, taken, strict=True) if is_taken for one in family]
            )
        return [
            [(relation, IndexSize(*size)) for relation, (_, *size) in family] if is_taken else None
            for family, is_taken in zip(families, taken, strict=True)
        ]

    def _may_take(self, family: Sequence[SmallHeap]) -> bool:
        old, new, blocks = self._context.source.geometry, self._context.geometry, 0
        for table, indexes in family:
            forks = [
                self._fork(table),
                self._visibility_map(table),
                *(self._fork(one.relation) for one in indexes),
            ]
            blocks += sum(fork.blocks for fork in forks)
            if (
                table.persistence != "permanent"
                or table.recorded_blocks > forks[0].blocks
                or any(fork.damage or len(fork.extents) > 1 for fork in forks)
                or not all(fork.extents for fork in forks[2:])
                or not all(index.relation.has_every_row for index in indexes)
                or any(may_expand_too_far(index.columns, old, new) for index in indexes)
            ):
                return False
        return blocks * old.block_size <= SMALL_BYTES

    def _add_index(self, index: IndexDefinition) -> None:
        relation, geometry = index.relation, self._context.geometry
        fork, layout = self._fork(relation), key_layout(index)
        is_compressed = compresses_short_keys(self._context, index)
        rules = (
            geometry.index_compression_bytes if is_compressed else geometry.max_index_entry_bytes,
            leaf_fillfactor(relation),
            may_merge_entries(relation, is_unique=index.is_unique),
        )
        self._relations.append(relation)
        self._described.append(
            (True, self._place(fork), fork.blocks, 0, 0, *rules, self._key_columns, len(layout), *_RESULTS)
        )
        self._key_layouts.append(layout)
        self._key_columns += len(layout)

    def _fork(self, relation: Relation) -> Fork:
        return self._context.source.forks.find(str(relation.path))

    def _visibility_map(self, table: Relation) -> Fork:
        return self._context.source.forks.find(f"{table.path}{VISIBILITY_FORK}", required=False)

    def _place(self, fork: Fork) -> int:
        """Give a fork its place among the old pages."""
        first, blocks = self._old_blocks, fork.blocks
        if blocks:
            self._old_paths.append(fork.path)
            self._old_spans.append((first, blocks))
            self._old_blocks += blocks
        return first

    def _write(self, results: list[tuple[Relation, list[int]]]) -> None:
        context, old_directory = self._context, str(self._context.source.path)
        space, paths, spans = context.buffers.small, [], []
        for relation, (first, blocks, _, _) in results:
            path = self._new_directory + str(relation.path).removeprefix(old_directory)
            paths.append(path)
            spans.append((first, blocks))
            if relation.is_heap and blocks:
                paths.append(path + VISIBILITY_FORK)
                spans.append((first + blocks, 1))
                write_free_space_map(context, path, space.categories[first : first + blocks])
        context.destination.write_whole(paths, np.array(spans, np.int64).reshape(-1, 2), space.new_pages)


@kernel
def _rewrite_all(
    space: Workspace,
    relations: Integers,
    key_layouts: Integers,
    history: History,
    logs: Logs,
    old: Geometry,
    new: Geometry,
    has_checksums: bool,
) -> None:
    used_pages, table = 0, relations[0]
    for number in range(len(relations)):
        relation = relations[number]
        relation[column.NEW_FIRST] = used_pages
        if not relation[column.IS_INDEX]:
            table = relation
            blocks = rewrite_small_heap(space, table, history, logs, old, new, has_checksums)
            used_pages += blocks + 1 if blocks > 0 else 0
        elif table[column.NEW_BLOCKS] == DECLINED:
            blocks = DECLINED
        else:
            blocks = rewrite_small_tree(space, relation, table, key_layouts, old, has_checksums)
            used_pages += max(blocks, 0)
        relation[column.NEW_BLOCKS] = blocks
