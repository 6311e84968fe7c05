"""Measures the variable-length values in a table's rows, without reading or expanding them."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import Batch, HeapRules, PageReader
from pagelab.storage.format import tuple_values
from pagelab.storage.format.items import LENGTH_BITS, item_length, item_position
from pagelab.storage.format.tuple_values import NULL, ROLE, SIZE_MASK, VARLENA, VARLENA_HEADER_BYTES, Column
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u32
from pagelab.storage.relations.relation import Relation

# The columns of a batch's sizes, which have a row for each live row.
STORED_BYTES, EXPANDED_BYTES, TOAST_POINTERS, BLOCK = range(4)


def live_batches(directory: DataDirectory, reader: PageReader, table: Relation) -> Iterator[Batch]:
    for extent in directory.forks.find(str(table.path)).whole():
        yield from reader.sound_batches(extent, HeapRules())


def value_sizes(batch: Batch, columns: Sequence[Column], chosen: Collection[int]) -> Integers:
    """For each live row, add up the sizes of its values in the columns whose numbers are `chosen`."""
    starts, ends = batch.live_spans()
    layout = tuple_values.layout_of(
        columns, lambda column: column.length == VARLENA and column.number in chosen
    )
    sizes = np.zeros((len(starts), BLOCK + 1), np.int64)
    sizes[:, BLOCK] = batch.extent.first_block + starts // batch.pages.shape[1]
    rows = (starts << LENGTH_BITS | ends - starts).astype(np.int64)
    _add_sizes(batch.pages.reshape(-1), rows, layout, np.empty(tuple_values.MOST_COLUMNS, np.int64), sizes)
    return sizes


def count_unclaimed_values(
    directory: DataDirectory, table: Relation, columns: Sequence[Column], toast_table: Relation
) -> int:
    """Count the live values of a TOAST table that no live row of its table points at."""
    reader, values = PageReader(directory), 0
    for batch in live_batches(directory, reader, toast_table):
        chunk_numbers = batch.first_columns(batch.live_spans()[0], skipped=1)
        values += int(np.count_nonzero(chunk_numbers == 0))
    everything = range(1, len(columns) + 1)
    for batch in live_batches(directory, reader, table) if values else ():
        values -= int(value_sizes(batch, columns, everything)[:, TOAST_POINTERS].sum())
    return max(values, 0)


@kernel
def _add_sizes(data: Bytes, rows: Integers, layout: Integers, values: Integers, sizes: Integers) -> None:
    for number in range(len(rows)):
        for column in range(tuple_values.locate_row_values(data, rows[number], layout, values)):
            if values[column] == NULL or not layout[column, ROLE]:
                continue
            at = item_position(values[column])
            stored = expanded = item_length(values[column])
            if tuple_values.is_pointer(data, at):
                stored = load_u32(data, at + tuple_values.VA_EXTINFO) & SIZE_MASK
                expanded = load_u32(data, at + tuple_values.VA_RAWSIZE)
                sizes[number, TOAST_POINTERS] += 1
            elif tuple_values.is_compressed(data, at):
                expanded = load_u32(data, at + VARLENA_HEADER_BYTES) & SIZE_MASK
            sizes[number, STORED_BYTES] += stored
            sizes[number, EXPANDED_BYTES] += expanded
