"""Rewrites a sequence: one page, with one row and a magic number."""

import numpy as np

from pagelab.geometry import LINE_POINTER_BYTES, PAGE_HEADER_BYTES
from pagelab.storage.files.forks import INIT_FORK, MAIN_FORK
from pagelab.storage.files.page_reader import HeapRules
from pagelab.storage.format.faults import Damage, DamagedBlock
from pagelab.storage.format.items import item_length, item_position
from pagelab.storage.format.page import (
    PD_LOWER,
    PD_UPPER,
    SEQUENCE_SPECIAL_BYTES,
    aligned,
    set_line_pointer,
    start_page,
)
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import Bytes, copy_bytes, store_u16, store_u32
from pagelab.storage.relations.relation import Relation
from pagelab.storage.rewrite.context import RewriteContext
from pagelab.storage.rewrite.heap.new_pages import freeze
from pagelab.storage.rewrite.heap.old_heap import read_live_rows

_MAGIC = 0x1717
_MOST_ROW_BYTES = 64


def rewrite_sequence(context: RewriteContext, sequence: Relation, path: str) -> None:
    for suffix in (MAIN_FORK, INIT_FORK) if sequence.persistence == "unlogged" else (MAIN_FORK,):
        fork = context.source.forks.find(f"{sequence.path}{suffix}")
        extents, rules = fork.whole(), HeapRules(SEQUENCE_SPECIAL_BYTES)
        live = read_live_rows(context, extents[0], rules) if fork.blocks == 1 else None
        if live is None or len(live.rows) != 1 or live.longest > _MOST_ROW_BYTES:
            raise DamagedBlock(Damage(fork.path, 0, "A sequence must have exactly one page with one row."))
        page = np.empty((1, context.geometry.block_size), np.uint8)
        _fill(page[0], live.data, int(live.rows[0]))
        context.destination.write(path + suffix, 0, page)
    context.tick(context.source.geometry.block_size)


@kernel
def _fill(page: Bytes, data: Bytes, row: int) -> None:
    special = len(page) - SEQUENCE_SPECIAL_BYTES
    upper = special - aligned(item_length(row))
    start_page(page, SEQUENCE_SPECIAL_BYTES)
    copy_bytes(page, upper, data, item_position(row), item_length(row))
    freeze(page, upper, 1)
    set_line_pointer(page, 1, upper, item_length(row))
    store_u16(page, PD_LOWER, PAGE_HEADER_BYTES + LINE_POINTER_BYTES)
    store_u16(page, PD_UPPER, upper)
    store_u32(page, special, _MAGIC)
