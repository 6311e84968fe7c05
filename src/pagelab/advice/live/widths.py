"""Sample the widths of rows and B-tree keys on a running server. No value leaves the server, only sizes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pagelab.advice.limits import Limits
from pagelab.advice.live.activity import TableKey
from pagelab.geometry import BLOCK_SIZES, ROW_HEADER_BYTES
from pagelab.server import LiveServer

_SAMPLED_PAGES, _MOST_ROWS, _MOST_SECONDS = 100, 5000, 15
_ENTRY_HEADER_BYTES = 8
# pg_column_size gives a toasted value's stored size without reading it. An index's expression or predicate
# would run its owner's code, and so would a virtual column.
_SAMPLE_QUERY = """
    WITH sizes AS (
        SELECT attnum, format('coalesce(pg_column_size(%I), 0)', attname) AS size FROM pg_attribute
        WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
    ), keys AS (
        SELECT indexrelid::regclass::text AS name,
            (SELECT string_agg(size, ' + ') FROM sizes WHERE attnum = ANY (indkey)) AS size
        FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_am m ON m.oid = i.relam
        WHERE indrelid = {oid} AND amname = 'btree' AND indexprs IS NULL AND indpred IS NULL
    )
    SELECT c.oid::regclass::text, greatest(reltuples, 0), ARRAY(SELECT name FROM keys ORDER BY name),
        has_table_privilege(c.oid, 'SELECT'),
        format('SELECT %s FROM ONLY %s TABLESAMPLE SYSTEM (%s) LIMIT {most_rows}',
            concat_ws(', ', (SELECT coalesce(string_agg(size, '::int8 + '), '0') FROM sizes),
                (SELECT string_agg(size, ', ' ORDER BY name) FROM keys)),
            c.oid::regclass, least(100.0 * {pages} / greatest(relpages, 1), 100))
    FROM pg_class c WHERE c.oid = {oid} AND relkind IN ('r', 'm') AND relpersistence <> 't'
"""


class TableSample(NamedTuple):
    row_count: float
    row_bytes: Sequence[int]  # With each value as it is stored, whether in the row or in TOAST.
    widest_keys: dict[str, int]


@dataclass(frozen=True)
class WidthsAtSize:
    block_size: int
    toasted_percent: float  # The share of the sampled tables' bytes in rows that this size would toast.
    indexes_over_limit: tuple[str, ...]  # Their widest sampled key fits only if it can be compressed.


def sample_tables(
    servers: Mapping[str, LiveServer], tables: Sequence[TableKey]
) -> Iterator[TableSample | None]:
    """Yield None for a table that this role may not read, or that is locked."""
    deadline = time.monotonic() + _MOST_SECONDS
    for database, oid in tables:
        server = servers[database]
        query = _SAMPLE_QUERY.format(oid=oid, pages=_SAMPLED_PAGES, most_rows=_MOST_ROWS)
        for _, row_count, indexes, may_read, sample_query in server.rows_if_allowed(query) or ():
            rows = server.rows_if_allowed(sample_query) if may_read and time.monotonic() < deadline else None
            if rows is None:
                yield None
            elif rows:
                widths, *keys = zip(*rows, strict=True)
                prefix = f"{database}: " if len(servers) > 1 else ""
                widest = {
                    prefix + name: _ENTRY_HEADER_BYTES + max(key)
                    for name, key in zip(indexes, keys, strict=False)
                }
                yield TableSample(
                    max(row_count, len(rows)), [ROW_HEADER_BYTES + each for each in widths], widest
                )


def widths_by_size(samples: Sequence[TableSample]) -> Iterator[WidthsAtSize]:
    if not samples:
        return
    widths = np.concatenate([each.row_bytes for each in samples])
    weights = widths * np.concatenate(
        [np.full(len(each.row_bytes), each.row_count / len(each.row_bytes)) for each in samples]
    )
    for block_size in BLOCK_SIZES:
        limits = Limits.of(block_size)
        over = (
            name
            for each in samples
            for name, widest in each.widest_keys.items()
            if widest > limits.btree_entry
        )
        toasted = float(weights[widths > limits.toast_threshold].sum() / weights.sum())
        yield WidthsAtSize(block_size, 100 * toasted, tuple(over))
