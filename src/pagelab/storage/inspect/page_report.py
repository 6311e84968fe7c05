"""Takes one page apart for people to read. A damaged page is described as far as is safe."""

import struct
from dataclasses import dataclass, replace

from pagelab.errors import Refused
from pagelab.geometry import ROW_HEADER_BYTES
from pagelab.storage.catalog.cluster import Cluster
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.forks import VISIBILITY_FORK, Extent
from pagelab.storage.files.page_reader import Batch, PageReader
from pagelab.storage.format import btree, heap_tuple
from pagelab.storage.format import page as layout
from pagelab.storage.format.checksum import PD_CHECKSUM
from pagelab.storage.format.faults import NO_FAULT, Damage, DamagedBlock
from pagelab.storage.format.tid import OFFSET_BITS, load_tid
from pagelab.storage.format.visibility_map import count_map_bits
from pagelab.storage.inspect.vacuum_horizon import heap_rules
from pagelab.storage.kernels.raw import Bytes, load_u16, load_u32
from pagelab.storage.relations.relation import Relation
from pagelab.storage.visibility import tuple_state
from pagelab.storage.visibility.heap_scan import DEAD_ITEM

_POINTER_STATES = ("unused", "normal", "redirect", "dead pointer")
_ROW_STATES = {
    tuple_state.LIVE: "live",
    tuple_state.PENDING: "pending",
    tuple_state.RECENTLY_DELETED: "recently deleted",
    tuple_state.DELETED: "deleted",
    tuple_state.ROLLED_BACK: "rolled back",
}

_BTREE_SPECIAL = struct.Struct("<IIIH2x")  # left sibling, right sibling, level, flags
_BTREE_FLAGS = {0x1: "leaf", 0x2: "root", 0x4: "deleted", 0x8: "metapage", 0x10: "half dead"}


@dataclass(frozen=True)
class Item:
    """A line pointer, and the header of what it points at."""

    offset: int
    state: str
    start: int | None = None
    length: int | None = None
    xmin: int | None = None
    xmax: int | None = None
    points_to: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PageReport:
    block_size: int
    database: str | None
    relation: str
    file: str
    block: int
    lsn: str
    checksum: int | None  # None if the cluster has none.
    lower: int
    upper: int
    special: int
    prune_xid: int
    is_laid_out: bool  # False if it is all zeros or its header is damaged.
    notes: tuple[str, ...]
    items: tuple[Item, ...] | None  # None for a page without line pointers, or of an index other than B-tree.
    damage: Damage | None
    warnings: tuple[str, ...]


def inspect_block(cluster: Cluster, relation: Relation, block: int) -> PageReport:
    """Describe a block of the main fork. Damage within the page is part of the result, not an error."""
    directory = cluster._directory
    with directory.reading():
        extent = _locate(directory, relation, block)
        heap = heap_rules(directory, relation) if relation.is_heap else None
        reader = PageReader(directory)
        damage = [found for batch in reader.batches(extent, heap) for found in reader.damage(batch)]
        batches = list(PageReader(directory, ignore_checksums=True).batches(extent, heap))
        if not batches or not len(batches[0].pages):
            raise DamagedBlock(
                Damage(extent.file, block, "The running server has just truncated this block.")
            )
        map_notes = _map_notes(directory, relation, block) if relation.is_heap else []
    page = batches[0].pages[0]
    is_laid_out = not layout.is_new(page) and layout.header_fault(page, cluster.geometry) == NO_FAULT
    notes, items = _flag_names(load_u16(page, layout.PD_FLAGS), layout.PAGE_FLAGS) + map_notes, None
    if is_laid_out and relation.is_heap:
        items = _heap_items(batches[0])
    elif is_laid_out and relation.access_method == "btree":
        notes, items = _btree_page(page)
    return PageReport(
        block_size=cluster.geometry.block_size,
        database=relation.database.name if relation.database else None,
        relation=relation.qualified_name,
        file=extent.file,
        block=block,
        lsn=f"{load_u32(page, layout.PD_LSN):X}/{load_u32(page, layout.PD_LSN + 4):X}",
        checksum=load_u16(page, PD_CHECKSUM) if cluster.control.checksum_version else None,
        lower=layout.page_lower(page),
        upper=layout.page_upper(page),
        special=layout.page_special(page),
        prune_xid=load_u32(page, layout.PD_PRUNE_XID),
        is_laid_out=is_laid_out,
        notes=tuple(notes),
        items=items,
        damage=damage[0] if damage else None,
        warnings=cluster.warnings,
    )


def _locate(directory: DataDirectory, relation: Relation, block: int) -> Extent:
    if relation.path is None:
        raise Refused(f"{relation.qualified_name} is a {relation.kind}, which has no pages")
    fork = directory.forks.find(relation.path)
    if extent := fork.extent_of(block):
        return extent
    if block >= 0:
        fork.whole()
    hint = f"Its blocks are 0 to {fork.blocks - 1}." if fork.blocks else "It is empty."
    raise Refused(f"{relation.qualified_name} has no block {block}", hint=hint)


def _map_notes(directory: DataDirectory, relation: Relation, block: int) -> list[str]:
    fork = directory.forks.find(f"{relation.path}{VISIBILITY_FORK}", required=False)
    extent = fork.extent_of(block // directory.geometry.map_blocks_per_page)
    for batch in PageReader(directory).batches(extent) if extent else ():
        if not batch.is_sound:
            return ["its page of the visibility map is damaged"]
        visible, frozen = count_map_bits(
            batch.pages, batch.extent.first_block, block, block + 1, directory.geometry
        )
        return [f"all-{name} in the map" for name, bit in (("visible", visible), ("frozen", frozen)) if bit]
    return []


def _pointer_items(page: Bytes, least_bytes: int) -> list[Item]:
    """Describe the line pointers. An item gets a `start` only if it is safe to read there."""
    items = []
    for offset in range(1, layout.line_pointer_count(page) + 1):
        pointer = layout.line_pointer(page, offset)
        flags, start, length = layout.lp_flags(pointer), layout.lp_off(pointer), layout.lp_len(pointer)
        item = Item(offset, _POINTER_STATES[flags])
        if flags == layout.LP_REDIRECT:
            item = replace(item, points_to=str(start))
        elif flags == layout.LP_NORMAL or (flags == layout.LP_DEAD and length):
            if layout.item_fits(pointer, least_bytes, layout.page_upper(page), layout.page_special(page)):
                item = replace(item, start=start, length=length)
            else:
                item = Item(offset, "damaged", notes=(f"claims {length} bytes at {start}",))
        items.append(item)
    return items


def _heap_items(batch: Batch) -> tuple[Item, ...]:
    page, states = batch.pages[0], dict(enumerate(batch.states[0].tolist()))
    items = []
    for item in _pointer_items(page, ROW_HEADER_BYTES):
        state = states.get(item.offset, tuple_state.UNUSED)
        if item.state == "normal" and item.start is not None:
            item = replace(
                item,
                state=_ROW_STATES.get(state & ~DEAD_ITEM, "unknown"),  # The scan stops at the first fault.
                xmin=load_u32(page, item.start + heap_tuple.T_XMIN),
                xmax=load_u32(page, item.start + heap_tuple.T_XMAX),
                points_to="({},{})".format(*_tid(page, item.start + heap_tuple.T_CTID)),
                notes=_row_notes(page, item.start),
            )
        items.append(replace(item, notes=(*item.notes, "dead item")) if state & DEAD_ITEM else item)
    return tuple(items)


def _row_notes(page: Bytes, row: int) -> tuple[str, ...]:
    mask = heap_tuple.infomask(page, row)
    facts = {
        "frozen": heap_tuple.is_frozen(page, row),
        "heap-only": heap_tuple.is_heap_only(page, row),
        "HOT-updated": heap_tuple.is_hot_updated(page, row),
        "xmax only locks": heap_tuple.is_only_locked(mask),
        "xmax is a multixact": mask & heap_tuple.HEAP_XMAX_IS_MULTI,
        "has TOAST pointers": mask & heap_tuple.HEAP_HASEXTERNAL,
    }
    return tuple(fact for fact, holds in facts.items() if holds)


def _btree_page(page: Bytes) -> tuple[list[str], tuple[Item, ...] | None]:
    if len(page) - layout.page_special(page) != _BTREE_SPECIAL.size:
        return ["the special area is not a B-tree's"], None
    left, right, level, flags = _BTREE_SPECIAL.unpack_from(page.data, layout.page_special(page))
    notes = _flag_names(flags, _BTREE_FLAGS)
    if flags & (btree.BTP_DELETED | btree.BTP_META):
        return notes, None
    notes += [f"level {level}", f"left sibling {left or 'none'}", f"right sibling {right or 'none'}"]

    def describe(item: Item) -> Item:
        if item.start is None:
            return item
        block, offset = _tid(page, item.start)
        if right and item.offset == 1:
            return replace(item, notes=("high key",))
        if not flags & btree.BTP_LEAF:
            return replace(item, points_to=f"block {block}")
        if load_u16(page, item.start + btree.T_INFO) & btree.INDEX_ALT_TID_MASK:
            return replace(item, points_to=f"{offset & btree.BT_OFFSET_MASK} rows", notes=("posting list",))
        return replace(item, points_to=f"({block},{offset})")

    return notes, tuple(map(describe, _pointer_items(page, btree.ENTRY_HEADER_BYTES)))


def _tid(page: Bytes, at: int) -> tuple[int, int]:
    return divmod(load_tid(page, at), 1 << OFFSET_BITS)


def _flag_names(flags: int, names: dict[int, str]) -> list[str]:
    return [name for bit, name in names.items() if flags & bit]
