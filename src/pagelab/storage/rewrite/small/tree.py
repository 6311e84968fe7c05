"""Rewrites a B-tree that has an entry for each row of its table, and whose pages are all in memory."""

from pagelab.geometry import Geometry
from pagelab.storage.format import btree
from pagelab.storage.format.btree import ENTRY_HEADER_BYTES, NO_PAGE
from pagelab.storage.format.faults import NO_FAULT
from pagelab.storage.format.items import LENGTH_BITS, item
from pagelab.storage.format.page import page_fault
from pagelab.storage.format.tid import OFFSET_BITS, OFFSET_MASK
from pagelab.storage.kernels.jit import inline, kernel, variable
from pagelab.storage.kernels.raw import Bytes, Integers, copy_bytes, fill_bytes, load_u8, load_u32
from pagelab.storage.rewrite.btree import new_level
from pagelab.storage.rewrite.btree.entry_limits import longest_key
from pagelab.storage.rewrite.btree.new_level import Level, add_entries, end_level, start_level
from pagelab.storage.rewrite.btree.new_tree import fill_metapage
from pagelab.storage.rewrite.btree.old_pages import take_entries
from pagelab.storage.rewrite.small import workspace as column
from pagelab.storage.rewrite.small.heap import NO_LINE_POINTER
from pagelab.storage.rewrite.small.workspace import DECLINED, Workspace
from pagelab.storage.rewrite.tid_map import GONE, KILLED, digest_of, digest_pages


@kernel
def rewrite_small_tree(
    space: Workspace,
    index: Integers,
    table: Integers,
    key_layouts: Integers,
    old: Geometry,
    has_checksums: bool,
) -> int:
    """Write an index of the table that was rewritten last. Return its blocks, or DECLINED."""
    pages = space.old_pages[index[column.OLD_FIRST] : index[column.OLD_FIRST] + index[column.OLD_BLOCKS]]
    meta = pages[0]
    is_usual = (
        load_u32(meta, btree.BTM_MAGIC) == btree.MAGIC and load_u32(meta, btree.BTM_VERSION) == btree.VERSION
    )
    if not is_usual or page_fault(meta, 0, old, has_checksums) != NO_FAULT:
        return DECLINED
    count = _read_leaves(space, pages, old, has_checksums)
    if count == DECLINED or longest_key(space.keys[:count]) > index[column.LONGEST_ITEM]:
        return DECLINED
    if not _renumber(space, space.tids[:count], table):
        return DECLINED
    first_key, index[column.ROWS] = index[column.FIRST_KEY_COLUMN], table[column.ROWS]
    layout = key_layouts[first_key : first_key + index[column.KEY_COLUMNS]]
    return _build(space, index, meta, count, layout, load_u8(meta, btree.BTM_ALLEQUALIMAGE) != 0)


@inline
def _read_leaves(space: Workspace, pages: Bytes, old: Geometry, has_checksums: bool) -> int:
    """Read each level from left to right, down to the leaves. Return their number of entries, or DECLINED."""
    block, level = load_u32(pages[0], btree.BTM_ROOT), load_u32(pages[0], btree.BTM_LEVEL)
    count, unvisited = 0, len(pages) - 1
    while block != NO_PAGE:
        if block >= len(pages) or not unvisited:
            return DECLINED
        space.blocks[0], unvisited = block, unvisited - 1
        _, taken, sibling, fault = take_entries(
            pages[block : block + 1],
            space.blocks,
            level,
            old,
            has_checksums,
            space.keys[count:],
            space.tids[count:],
        )
        if fault != NO_FAULT or (level and not taken):
            return DECLINED
        for entry in range(count, count + taken):
            space.keys[entry] += block << old.block_shift << LENGTH_BITS
        block, count = sibling, count + taken
        if block == NO_PAGE and level:
            block, level, count = (space.tids[0] & KILLED - 1) >> OFFSET_BITS, level - 1, 0
    return count


@inline
def _renumber(space: Workspace, tids: Integers, table: Integers) -> bool:
    """Replace each old TID by the new one or GONE. Tell whether the index matches its table."""
    live = digest = 0
    for entry in range(len(tids)):
        block, offset = (tids[entry] & KILLED - 1) >> OFFSET_BITS, tids[entry] & OFFSET_MASK
        if block >= table[column.OLD_BLOCKS] or not 0 < offset <= space.pointer_counts[block]:
            return False
        new = space.new_tids[block, offset]
        if new == NO_LINE_POINTER or (new != GONE and tids[entry] >= KILLED):
            return False
        if new != GONE:
            live, digest = live + 1, digest + digest_of(new)
        tids[entry] = new
    expected = digest_pages(space.page_rows[: table[column.NEW_BLOCKS]], variable(0))
    return bool(live == table[column.ROWS] and digest == expected)


@inline
def _build(
    space: Workspace, index: Integers, data: Bytes, count: int, layout: Integers, all_equal_image: bool
) -> int:
    """Write one level after another, so that each takes consecutive blocks."""
    pages, state, page = space.new_pages[index[column.NEW_FIRST] :], space.level_state, space.level_pages[0]
    keys, tids = space.keys[:count], space.tids[:count]
    merges, blocks, height = all_equal_image and index[column.MAY_MERGE] != 0, variable(1), variable(0)
    has_entries = index[column.ROWS] > 0
    while has_entries:
        # `end_level` may close one more page, and the last page needs a place too.
        capacity, half = min(len(space.blocks) - 1, len(pages) - blocks - 2), height & 1
        if capacity < 1:
            return DECLINED
        pivots, pivot_keys, pivot_links = space.pivots[half], space.pivot_keys[half], space.pivot_links[half]
        start_level(state, page, height, blocks, index[column.FILLFACTOR], merges)
        # The first entry of the level above has no lower bound.
        fill_bytes(pivots, 0, ENTRY_HEADER_BYTES, 0)
        pivot_keys[0], pivot_links[0] = item(0, ENTRY_HEADER_BYTES), blocks << OFFSET_BITS
        state[new_level.PIVOT_END] = ENTRY_HEADER_BYTES
        output = pages[blocks:], space.blocks[:capacity], pivots, pivot_keys[1:], pivot_links[1:]
        level = Level(state, page, space.level_pages[1], layout, space.values, *output)
        if add_entries(level, data, keys, tids) != len(keys) or not end_level(level):
            return DECLINED
        closed = state[new_level.CLOSED]
        copy_bytes(pages[blocks + closed], 0, page, 0, len(page))
        data, keys, tids = pivots, pivot_keys[: closed + 1], pivot_links[: closed + 1]
        blocks, height, has_entries = blocks + closed + 1, height + 1, closed > 0
    if len(pages) == 0:
        return DECLINED
    fill_metapage(pages[0], blocks - 1, max(height - 1, 0), all_equal_image)
    index[column.DEPTH] = height
    return int(blocks)
