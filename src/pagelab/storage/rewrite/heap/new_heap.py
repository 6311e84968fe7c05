"""Writes a new heap: its pages in any order, and at the end its visibility map and free space map."""

import numpy as np

from pagelab.geometry import Geometry
from pagelab.storage.files.forks import FREE_SPACE_FORK, INIT_FORK, VISIBILITY_FORK
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.destination import require_addressable
from pagelab.storage.rewrite.heap.map_forks import free_space_pages, visibility_pages
from pagelab.storage.rewrite.heap.new_pages import fill_pages, plan_pages
from pagelab.storage.rewrite.tid_map import RowCounts


class NewHeap:
    def __init__(self, context: RewriteContext, relation: Relation, path: str) -> None:
        self._context, self._path = context, path
        self._is_unlogged = relation.persistence == "unlogged"
        self._reserved_bytes = reserved_bytes(relation, context.geometry)
        self._categories: dict[int, Bytes] = {}

    def plan(self, rows: Integers) -> RowCounts:
        """Return the number of rows that go on each page."""
        page_rows = np.empty(len(rows), np.uint16)
        return page_rows[: plan_pages(rows, self._reserved_bytes, self._context.geometry, page_rows)].copy()

    def write(self, data: Bytes, rows: Integers, page_rows: RowCounts, first_block: int) -> None:
        context = self._context
        require_addressable(first_block + len(page_rows), context.geometry)
        if not context.destination.keeps_pages or not len(rows):
            return
        self._categories[first_block] = categories = np.empty(len(page_rows), np.uint8)
        pages = context.buffers.new_pages
        for start in range(0, len(page_rows), len(pages)):
            counts, block = page_rows[start : start + len(pages)], first_block + start
            rows = rows[fill_pages(data, rows, counts, block, context.geometry, pages, categories[start:]) :]
            context.destination.write(self._path, block, pages[: len(counts)])

    def finish(self) -> None:
        write, geometry = self._context.destination.write, self._context.geometry
        no_pages = self._context.buffers.new_pages[:0]
        if self._categories:
            categories = np.concatenate([part for _, part in sorted(self._categories.items())])
            write(self._path + VISIBILITY_FORK, 0, visibility_pages(len(categories), geometry))
            write_free_space_map(self._context, self._path, categories)
        else:
            write(self._path, 0, no_pages)
        if self._is_unlogged:  # The server resets the table to its init fork after a crash.
            write(self._path + INIT_FORK, 0, no_pages)


def reserved_bytes(table: Relation, geometry: Geometry) -> int:
    """Return the room that the table's fillfactor leaves on each page."""
    return geometry.block_size * (100 - table.number_option("fillfactor", 100)) // 100


def write_free_space_map(context: RewriteContext, path: str, categories: Bytes) -> None:
    if len(categories) > 1:  # Without a map the server tries the last page, so a single page needs none.
        context.destination.write(path + FREE_SPACE_FORK, 0, free_space_pages(categories, context.geometry))
