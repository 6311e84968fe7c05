"""Rewrites a heap whose pages are all in memory."""

from pagelab.geometry import Geometry
from pagelab.storage.format.faults import NO_FAULT
from pagelab.storage.format.heap_tuple import HEAP_HASEXTERNAL
from pagelab.storage.format.page import LP_UNUSED, check_pages, is_new, line_pointer, lp_flags
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.kernels.jit import inline, kernel, variable
from pagelab.storage.kernels.raw import Bytes, Integers
from pagelab.storage.relations.lost_rows import ALL_ZEROS, first_marked_and_missing
from pagelab.storage.rewrite.heap.live_rows import list_live_rows
from pagelab.storage.rewrite.heap.map_forks import mark_frozen
from pagelab.storage.rewrite.heap.new_pages import fill_pages, plan_pages
from pagelab.storage.rewrite.small import workspace as column
from pagelab.storage.rewrite.small.workspace import DECLINED, Workspace
from pagelab.storage.rewrite.tid_map import GONE
from pagelab.storage.visibility.heap_scan import scan_pages
from pagelab.storage.visibility.slru import Logs
from pagelab.storage.visibility.transaction_status import INVALID_XID, History

NO_LINE_POINTER = -2  # This stands in for the new TID where no index entry may lead.


@kernel
def rewrite_small_heap(
    space: Workspace,
    table: Integers,
    history: History,
    logs: Logs,
    old: Geometry,
    new: Geometry,
    has_checksums: bool,
) -> int:
    """Write the heap and one page of visibility map, and fill `new_tids`. Return its blocks, or DECLINED."""
    first, blocks, zero = table[column.OLD_FIRST], table[column.OLD_BLOCKS], variable(0)
    pages, faults, states, counts = (
        space.old_pages[first : first + blocks],
        space.faults,
        space.states,
        space.counts,
    )
    map_pages = space.old_pages[first + blocks : first + blocks + table[column.OLD_MAP_BLOCKS]]
    for block in range(blocks):
        space.zero_marks[block] = ALL_ZEROS if is_new(pages[block]) else 0
    if first_marked_and_missing(map_pages, zero, space.zero_marks[:blocks]) >= 0:
        return DECLINED
    check_pages(pages, zero, old, has_checksums, faults)
    horizon, is_retry = variable(INVALID_XID), variable(False)
    scan_pages(pages, zero, horizon, history, logs, old, states[:blocks], counts, faults, is_retry)
    if _has_fault(faults[:blocks]):
        return DECLINED
    row_count, gone_count, longest, infomasks = list_live_rows(
        pages, zero, states, counts, history, logs, old, space.rows, space.gone, space.pointer_counts, faults
    )
    if _has_fault(faults[:blocks]) or longest > table[column.LONGEST_ITEM] or infomasks & HEAP_HASEXTERNAL:
        return DECLINED
    rows, new_first = space.rows[:row_count], table[column.NEW_FIRST]
    page_rows = space.page_rows[: plan_pages(rows, table[column.RESERVED_BYTES], new, space.page_rows)]
    map_at = new_first + len(page_rows)
    if map_at >= len(space.new_pages) or len(page_rows) > new.map_blocks_per_page:
        return DECLINED
    # A row's position is counted from the start of its table's pages, so the first page stands for them all.
    fill_pages(
        space.old_pages[first],
        rows,
        page_rows,
        zero,
        new,
        space.new_pages[new_first:],
        space.categories[new_first:],
    )
    mark_frozen(space.new_pages[map_at : map_at + 1], len(page_rows), new.map_blocks_per_page)
    space.gone[gone_count] = GONE
    _number_rows(space, pages)
    table[column.ROWS] = row_count
    return len(page_rows)


@inline
def _has_fault(faults: Integers) -> bool:
    found = NO_FAULT
    for block in range(len(faults)):
        found |= faults[block]
    return found != NO_FAULT


@inline
def _number_rows(space: Workspace, pages: Bytes) -> None:
    passed_gone = new_block = new_offset = 0
    for block in range(len(pages)):
        for offset in range(1, space.pointer_counts[block] + 1):
            if space.gone[passed_gone] == block << OFFSET_BITS | offset:
                is_unused = lp_flags(line_pointer(pages[block], offset)) == LP_UNUSED
                space.new_tids[block, offset] = NO_LINE_POINTER if is_unused else GONE
                passed_gone += 1
                continue
            if new_offset == space.page_rows[new_block]:
                new_block, new_offset = new_block + 1, 0
            new_offset += 1
            space.new_tids[block, offset] = new_block << OFFSET_BITS | new_offset
