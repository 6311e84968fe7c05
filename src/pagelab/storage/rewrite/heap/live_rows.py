"""Lists the live rows of a batch of pages, in the order of the TIDs that indexes know them by.

An index points at the root of a HOT chain, wherever on the page the live version is. Only in root order does
the map from old TIDs to new ones ascend, and so keep equal keys in order.
"""

from pagelab.geometry import Geometry
from pagelab.storage.format import faults
from pagelab.storage.format.faults import fault
from pagelab.storage.format.heap_tuple import infomask, is_heap_only
from pagelab.storage.format.items import item
from pagelab.storage.format.page import Faults, line_pointer, line_pointer_count, lp_len, lp_off
from pagelab.storage.format.tid import OFFSET_BITS
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers, load_u8, store_u8
from pagelab.storage.visibility.heap_scan import LIVE_ROWS, Counts, chain_end
from pagelab.storage.visibility.slru import Logs
from pagelab.storage.visibility.transaction_status import History
from pagelab.storage.visibility.tuple_state import DELETED, LIVE, REDIRECT, UNUSED


@kernel
def list_live_rows(
    pages: Bytes,
    first_block: int,
    states: Bytes,
    counts: Counts,
    history: History,
    logs: Logs,
    geometry: Geometry,
    rows: Integers,
    gone: Integers,
    pointer_counts: Integers,
    page_faults: Faults,
) -> tuple[int, int, int, int]:
    """Fill `rows` with items, and `gone` with the TIDs of all line pointers that lead to no live row.

    Return the number of each, the longest row's length, and the union of the rows' infomasks.
    """
    row_count = gone_count = longest = masks = 0
    for index in range(len(pages)):
        page, page_states, rows_before = pages[index], states[index], row_count
        pointer_counts[index] = line_pointer_count(page)
        for offset in range(1, line_pointer_count(page) + 1):
            live = _live_version(page, offset, history, logs, geometry, page_states)
            if live == 0:
                gone[gone_count] = first_block + index << OFFSET_BITS | offset
                gone_count += 1
                continue
            pointer = line_pointer(page, live)
            rows[row_count] = item((index << geometry.block_shift) + lp_off(pointer), lp_len(pointer))
            row_count += 1
            longest, masks = max(longest, lp_len(pointer)), masks | infomask(page, lp_off(pointer))
        if row_count - rows_before != counts[index, LIVE_ROWS]:
            page_faults[index] = fault(faults.ROW_WITHOUT_ROOT, counts[index, LIVE_ROWS])
    return row_count, gone_count, longest, masks


@inline
def _live_version(
    page: Bytes, root: int, history: History, logs: Logs, geometry: Geometry, states: Bytes
) -> int:
    """Return the offset of the live tuple in the HOT chain that starts at `root`, or 0."""
    state, target = load_u8(states, root), lp_off(line_pointer(page, root))
    if state == LIVE:
        return 0 if is_heap_only(page, target) else root
    if state != REDIRECT and (state != DELETED or is_heap_only(page, target)):
        return 0
    end = chain_end(page, target if state == REDIRECT else root, history, logs, geometry, states)
    if end < 0 or load_u8(states, end) != LIVE:
        return 0
    store_u8(states, end, UNUSED)  # No second chain may claim it.
    return end
