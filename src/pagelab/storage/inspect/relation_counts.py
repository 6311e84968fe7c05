"""Reads every fork of some relations, and adds up what it finds. Damage does not stop it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from pagelab.geometry import Geometry
from pagelab.progress import Step, report_progress
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.forks import FORKS, INIT_FORK, MAIN_FORK, VISIBILITY_FORK, Extent, Fork, split
from pagelab.storage.files.page_reader import Batch, HeapRules, PageReader
from pagelab.storage.files.reader_threads import JOB_BYTES, run_jobs
from pagelab.storage.format import faults
from pagelab.storage.format.btree import BTM_ROOT, SPECIAL_BYTES
from pagelab.storage.format.faults import Damage, DamagedBlock, fault_kind
from pagelab.storage.format.visibility_map import count_map_bits
from pagelab.storage.inspect.vacuum_horizon import heap_rules
from pagelab.storage.relations.index_entries import can_list_entries, entries_of_batch
from pagelab.storage.relations.lost_rows import LinePointers, proves_loss, stronger_evidence
from pagelab.storage.relations.relation import Database, Relation
from pagelab.storage.visibility.heap_scan import COUNT_COLUMNS, LIVE_ROWS, Counts

MOST_DAMAGE_LISTED = 20  # The limit applies to each relation.


@dataclass
class Tally:
    blocks: int = 0  # This counts the main fork only.
    size_bytes: int = 0  # This counts all forks.
    counts: Counts = field(default_factory=lambda: np.zeros(COUNT_COLUMNS, np.int64))
    all_visible_blocks: int = 0
    all_frozen_blocks: int = 0
    checksum_failures: int = 0
    damaged_blocks: int = 0
    damage: list[Damage] = field(default_factory=list)
    line_pointers: LinePointers | None = None  # Only tables get these, after a clean shutdown.
    lost_rows: Damage | None = None  # An index notes here a lost row that it reveals.
    entries: int = 0  # Only indexes count these, after a clean shutdown.
    highest_link: int = 0  # This is the highest block that a B-tree page links to, after a clean shutdown.

    def note(self, damage: Damage) -> None:
        self.add(Tally(damaged_blocks=1, damage=[damage]))

    def add(self, part: "Tally") -> None:
        self.counts += part.counts
        self.lost_rows = stronger_evidence(self.lost_rows, part.lost_rows)
        self.entries += part.entries
        self.highest_link = max(self.highest_link, part.highest_link)
        self.all_visible_blocks += part.all_visible_blocks
        self.all_frozen_blocks += part.all_frozen_blocks
        self.checksum_failures += part.checksum_failures
        self.damaged_blocks += part.damaged_blocks
        self.damage += part.damage[: MOST_DAMAGE_LISTED - len(self.damage)]


class _Job(NamedTuple):
    position: int  # The position of its relation in the list.
    relation: Relation
    extent: Extent
    heap: HeapRules | None
    mapped_blocks: int | None  # For a visibility map, this is the number of blocks in its heap.
    line_pointers: LinePointers | None  # A table fills these in, and its indexes are checked against them.


def tally_relations(directory: DataDirectory, relations: Sequence[Relation], threads: int) -> list[Tally]:
    geometry = directory.geometry
    forks = [_find_forks(directory, relation) for relation in relations]
    tallies = [_measure(its_forks, geometry) for its_forks in forks]

    tables: dict[tuple[Database | None, int | None], Tally] = {}
    for relation, its_forks, tally in zip(relations, forks, tallies, strict=True):
        is_table = relation.is_heap and relation.kind != "sequence"
        if is_table and directory.is_exact and not its_forks[MAIN_FORK].damage:
            tally.line_pointers = LinePointers(directory, relation)
            tables[relation.database, relation.oid] = tally

    def table_of(index: Relation) -> Tally | None:
        is_checked = index.kind == "index" and index.is_ready and can_list_entries(index)
        return tables.get((index.database, index.table_oid)) if is_checked else None

    def jobs(of_indexes: bool) -> Iterator[_Job]:
        for position, relation in enumerate(relations):
            for name, fork in forks[position].items() if (relation.kind == "index") == of_indexes else ():
                heap = heap_rules(directory, relation) if relation.is_heap and name == MAIN_FORK else None
                mapped = tallies[position].blocks if relation.is_heap and name == VISIBILITY_FORK else None
                pointers = (
                    (table_of(relation) or tallies[position]).line_pointers if name == MAIN_FORK else None
                )
                for extent in split(fork.extents, JOB_BYTES >> geometry.block_shift):
                    yield _Job(position, relation, extent, heap, mapped, pointers)

    def work(reader: PageReader, job: _Job) -> tuple[_Job, Tally]:
        return job, _tally_extent(reader, job, geometry)

    done, total, started = 0, sum(tally.size_bytes for tally in tallies), time.monotonic()
    for of_indexes in (False, True):  # An index can be judged only when all of its table has been read.
        for job, part in run_jobs(directory, work, jobs(of_indexes), threads):
            tallies[job.position].add(part)
            done += job.extent.blocks << geometry.block_shift
            report_progress(
                Step("Reading pages", done, total, (time.monotonic() - started) * (total / done - 1))
            )
    checked_indexes = [
        (table_of(index), tally)
        for index, tally in zip(relations, tallies, strict=True)
        if proves_loss(tally.lost_rows)
    ]
    _note_lost_rows(PageReader(directory), tables.values(), checked_indexes)
    for relation, its_forks, tally in zip(relations, forks, tallies, strict=True):
        if (
            directory.is_exact
            and not tally.damage
            and (reason := _lost_pages(relation, tally, table_of(relation)))
        ):
            tally.note(Damage(its_forks[MAIN_FORK].last_file, max(tally.blocks - 1, 0), reason))
    return tallies


def _lost_pages(relation: Relation, tally: Tally, table: Tally | None) -> str:
    """Say why a sequence or a B-tree must have lost a page, or return an empty string."""
    if relation.kind == "sequence" and tally.counts[LIVE_ROWS] != 1:
        return "The sequence does not have its one row."
    if table and relation.access_method == "btree" and tally.highest_link >= tally.blocks:
        return f"The file is truncated: the index needs block {tally.highest_link}."
    if table and relation.has_every_row and tally.entries < (rows := table.counts[LIVE_ROWS]):
        return f"The index has {tally.entries:,} entries, and its table has {rows:,} live rows."
    return ""


def _highest_link(batch: Batch) -> int:
    words = batch.pages.view(np.uint32)
    siblings = words[batch.faults == 0, -SPECIAL_BYTES // 4 :][:, :2]
    root = int(words[0, BTM_ROOT // 4])
    return max(int(siblings.max(initial=0)), root if batch.extent.first_block == 0 else 0)


def _note_lost_rows(
    reader: PageReader, tables: Iterable[Tally], indexes: list[tuple[Tally | None, Tally]]
) -> None:
    """Note one loss for each table that has one. Each of `indexes` comes with the tally of its table."""
    shown = {id(table): index.lost_rows for table, index in indexes if index.lost_rows}
    for table in tables:
        assert table.line_pointers
        if damage := shown.get(id(table)) or table.line_pointers.loss_shown_by_visibility_map(reader):
            table.note(damage)


def _find_forks(directory: DataDirectory, relation: Relation) -> dict[str, Fork]:
    # A table access method other than the heap may keep its data elsewhere.
    required = [MAIN_FORK] if relation.is_heap or relation.kind == "index" else []
    if required and relation.persistence == "unlogged":
        required.append(INIT_FORK)
    return {name: directory.forks.find(f"{relation.path}{name}", required=name in required) for name in FORKS}


def _measure(forks: dict[str, Fork], geometry: Geometry) -> Tally:
    blocks = sum(extent.blocks for fork in forks.values() for extent in fork.extents)
    tally = Tally(forks[MAIN_FORK].blocks, blocks << geometry.block_shift)
    for fork in forks.values():
        for damage in fork.damage:
            tally.note(damage)
    return tally


def _tally_extent(reader: PageReader, job: _Job, geometry: Geometry) -> Tally:
    tally = Tally()
    counts = np.zeros((job.extent.blocks if job.heap else 0, COUNT_COLUMNS), np.int64)
    try:
        for batch in reader.batches(job.extent, job.heap):
            if not batch.is_sound:
                _tally_damage(tally, reader, batch)
            if job.heap:
                first = batch.extent.first_block - job.extent.first_block
                counts[first : first + len(batch.counts)] = batch.counts
            if job.line_pointers and job.heap:
                job.line_pointers.add(batch)
            elif job.line_pointers:
                tids = entries_of_batch(job.relation, batch).tids
                shown = job.line_pointers.loss_shown_by(job.relation, tids)
                tally.lost_rows = stronger_evidence(tally.lost_rows, shown)
                tally.entries += len(tids)
                if job.relation.access_method == "btree":
                    tally.highest_link = max(tally.highest_link, _highest_link(batch))
            if job.mapped_blocks is not None:
                _tally_map(tally, batch, job.mapped_blocks, geometry)
    except DamagedBlock as error:
        tally.note(error.damage)
    tally.counts = counts.sum(axis=0)
    return tally


def _tally_damage(tally: Tally, reader: PageReader, batch: Batch) -> None:
    kinds = [fault_kind(found) for found in batch.faults.tolist() if found]
    tally.damaged_blocks += len(kinds)
    tally.checksum_failures += kinds.count(faults.BAD_CHECKSUM)
    tally.damage += islice(reader.damage(batch), MOST_DAMAGE_LISTED - len(tally.damage))


def _tally_map(tally: Tally, batch: Batch, heap_blocks: int, geometry: Geometry) -> None:
    batch.pages[batch.faults != 0] = 0  # The server, too, reads a damaged map page as zeros.
    first_page = batch.extent.first_block
    visible, frozen = count_map_bits(batch.pages, first_page, 0, heap_blocks, geometry)
    tally.all_visible_blocks += visible
    tally.all_frozen_blocks += frozen
