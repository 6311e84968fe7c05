"""Chooses the rows for a rehearsal, and writes tables that hold only those.

A small table goes in whole. Of a large one, the sample takes pages from all over it, the pages of its widest
rows, and the pages of the rows that have the longest entries in its old indexes.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from pagelab.base.units import GB, MB
from pagelab.convert.old_cluster.relations import BTREE, DatabaseSchema, Index, OldCluster, TableGroup
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.pages.table_rewriter import TableRewriter
from pagelab.progress import Step, report_progress
from pagelab.storage import (
    FIRST_USER_OID,
    OFFSET_BITS,
    Extent,
    Integers,
    PageReader,
    Records,
    Relation,
    can_list_entries,
    decode_name,
    read_entries,
)
from pagelab.storage import value_sizes as sizes
from pagelab.storage.rewrite import (
    VALUE_ID,
    Chunks,
    HeapRewrite,
    RewriteContext,
    RewrittenHeap,
    RowEdit,
    Runner,
    btree_builder,
)

TABLE_BYTES = 16 * MB
_TOTAL_BYTES = 256 * MB  # One such budget is for tables with rebuilt indexes, and one for the rest.
_LOOKUP_BYTES = GB  # A table that an index's function names is copied whole up to this size.
_WIDEST_ROWS = 16
_SPREAD_PLACES = 64


@dataclass
class Sample:
    """The tables and blocks to rehearse on, by path. A table in neither collection gets no files."""

    survey: RelationLog
    whole: set[str | None] = field(default_factory=set)
    blocks: dict[str | None, list[int]] = field(default_factory=dict)

    def includes(self, group: TableGroup) -> bool:
        return group.table.path in self.whole or group.table.path in self.blocks


def choose_sample(old: OldCluster, survey: RelationLog, altered: Collection[str | None]) -> Sample:
    """Choose the rows to rehearse on. `altered` has the paths of the tables that the server will alter."""
    sample, spare_bytes = Sample(survey), _TOTAL_BYTES
    blockers = {(one.database, one.schema, one.relation): one.kind for one in survey.blockers}
    indexed = [group for group in old.groups if _judged_indexes(group, survey)]
    table_bytes = min(TABLE_BYTES, _TOTAL_BYTES // max(len(indexed), 1))
    for schema in old.schemas:
        # An index's function may read any table of its database.
        needs_all = any(
            one.runs_user_code and survey.is_rebuilt(one.relation) for one in schema.indexes.values()
        )
        looked_up = _names_in_immutable_functions(schema) if needs_all else set()
        for group in sorted(schema.groups, key=old.total_bytes):
            table, size, indexes = group.table, old.total_bytes(group), _judged_indexes(group, survey)
            kinds = [blockers.get((schema.database.name, one.schema, one.name)) for one in group.relations()]
            is_looked_up = table.name.lower() in looked_up and size <= _LOOKUP_BYTES
            is_spare = size <= min(TABLE_BYTES, spare_bytes) or table.kind == "sequence"
            if table.is_system and not group.is_catalog("pg_largeobject"):
                sample.whole.add(table.path)
            elif kinds[0] or "damage" in kinds or table.is_system or not table.is_heap:
                sample.blocks[table.path] = []
            elif not any(kinds) and ((indexes and size <= table_bytes) or is_looked_up):
                sample.whole.add(table.path)
            elif indexes:
                report_progress(Step(f'Choosing rows of "{table.name}"'))
                sample.blocks[table.path] = _chosen_blocks(old, group, indexes, table_bytes)
            elif needs_all and is_spare and not any(kinds):
                sample.whole.add(table.path)
                spare_bytes -= size
            elif needs_all or table.path in altered:
                sample.blocks[table.path] = []
    return sample


def _names_in_immutable_functions(schema: DatabaseSchema) -> set[str]:
    functions = schema.rows.select("pg_proc", "provolatile", "prosrc", least_oid=FIRST_USER_OID)
    sources = (
        decode_name(source, schema.database.encoding)
        for volatility, source in functions
        if volatility == ord("i")
    )
    return {word for source in sources for word in re.findall(r"\w+", source.lower())}


def _judged_indexes(group: TableGroup, survey: RelationLog) -> list[Index]:
    return [index for index in group.indexes if survey.is_rebuilt(index.relation)]


def _chosen_blocks(old: OldCluster, group: TableGroup, indexes: list[Index], table_bytes: int) -> list[int]:
    directory, reader = old.directory, PageReader(old.directory)
    total = old.bytes_of(group.table) // directory.geometry.block_size
    wanted = max(min(total * table_bytes // old.total_bytes(group), total), 1)
    places = min(wanted, _SPREAD_PLACES)
    chosen = {total * place // places + step for place in range(places) for step in range(wanted // places)}
    kinds = (sizes.STORED_BYTES, sizes.EXPANDED_BYTES)
    widest_by_index = [{kind: _Largest() for kind in kinds} for _ in indexes]
    for batch in sizes.live_batches(directory, reader, group.table):
        for index, by_kind in zip(indexes, widest_by_index, strict=True):
            found = sizes.value_sizes(batch, group.columns, index.table_columns)
            for kind, largest in by_kind.items():
                largest.add(found[:, kind], found[:, sizes.BLOCK])
    widest = [largest for by_kind in widest_by_index for largest in by_kind.values()]
    for index in indexes:
        widest.append(longest := _Largest())
        for entries in (
            read_entries(directory, reader, index.relation) if can_list_entries(index.relation) else ()
        ):
            longest.add(entries.key_lengths, entries.tids >> OFFSET_BITS)
    chosen.update(block for largest in widest for block in largest.blocks.tolist())
    return sorted(block for block in chosen if block < total)


class _Largest:
    """Keeps the blocks of the largest items that it has been shown."""

    def __init__(self) -> None:
        self._sizes, self.blocks = np.empty((2, 0), np.int64)

    def add(self, item_sizes: Integers, blocks: Integers) -> None:
        item_sizes, blocks = np.concatenate([self._sizes, item_sizes]), np.concatenate([self.blocks, blocks])
        if len(blocks) > _WIDEST_ROWS:
            kept = np.argpartition(item_sizes, -_WIDEST_ROWS)[-_WIDEST_ROWS:]
            item_sizes, blocks = item_sizes[kept], blocks[kept]
        self._sizes, self.blocks = item_sizes, blocks


@dataclass(frozen=True)
class SampleRewriter(TableRewriter):
    sample: Sample

    def _is_ordinary(self, group: TableGroup) -> bool:
        return group.table.path in self.sample.whole and super()._is_ordinary(group)

    def rewrite_table(
        self, group: TableGroup, runner: Runner, work_mem_bytes: int, edit: RowEdit | None
    ) -> RewrittenHeap | None:
        table = group.table
        if table.path in self.sample.whole:
            return super().rewrite_table(group, runner, work_mem_bytes, edit)
        context = _SampledContext(
            self.context.source,
            self.context.geometry,
            self.context.destination,
            self.context.tick,
            blocks={table.path: self.sample.blocks[table.path]},
        )
        with ExitStack() as sorts:
            toast = None
            if group.toast:
                chunks = _SampledChunks(self.context, group.toast.table, work_mem_bytes, str(self.new))
                toast = sorts.enter_context(closing(chunks))
            heap = HeapRewrite(context, table, group.columns, self._path(table), toast).run(runner)
            self._record(table, *heap.size)
            if group.toast and toast:
                toast.read_wanted(runner)
                self._write_chunks(group.toast, toast)
        for index in group.indexes:
            if self.sample.survey.is_rebuilt(index.relation):
                self._leave_to_server(index, "")
            elif table.is_system and index.relation.access_method == BTREE:
                path = self._path(index.relation)
                self._record_size(
                    index, btree_builder(context, index.definition, path, all_equal_image=True).finish()
                )
            else:
                self._write_placeholder(index)
        return None


@dataclass(frozen=True)
class _SampledContext(RewriteContext):
    blocks: Mapping[str | None, list[int]] = field(default_factory=dict)

    def batches_of(self, relation: Relation) -> Iterator[Extent]:
        fork = self.source.forks.find(str(relation.path))
        return filter(None, map(fork.extent_of, self.blocks[relation.path]))


class _SampledChunks(Chunks):
    """Keeps only the TOAST values that the sampled rows point at."""

    _wanted: tuple[Integers, ...] = ()
    _is_reading = False

    def add(self, records: Records) -> None:
        if not self._is_reading:
            places = records.bounds[:-1, None] + VALUE_ID + np.arange(4)
            with self._lock:
                self._wanted += (records.data[places].view("<u4").ravel().astype(np.int64),)
        super().add(records)

    def read_wanted(self, runner: Runner) -> None:
        self._is_reading = True
        if self._wanted:
            self.read(runner, np.concatenate(self._wanted))
