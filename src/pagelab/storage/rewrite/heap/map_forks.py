"""Builds the visibility map and the free space map of a heap whose pages are all frozen."""

import numpy as np

from pagelab.geometry import PAGE_HEADER_BYTES, Geometry
from pagelab.storage.format.page import start_page
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, fill_bytes, load_u8, store_u8

_FIRST_NODE = PAGE_HEADER_BYTES + 4  # The nodes follow fp_next_slot.
_MOST_BLOCKS = 1 << 32


def visibility_pages(blocks: int, geometry: Geometry) -> Bytes:
    pages = np.empty((-(-blocks // geometry.map_blocks_per_page), geometry.block_size), np.uint8)
    mark_frozen(pages, blocks, geometry.map_blocks_per_page)
    return pages


@kernel
def mark_frozen(pages: Bytes, blocks: int, blocks_per_page: int) -> None:
    for index in range(len(pages)):
        page, covered = pages[index], min(blocks - index * blocks_per_page, blocks_per_page)
        start_page(page, 0)
        fill_bytes(page, PAGE_HEADER_BYTES, covered >> 2, 0xFF)
        if covered & 3:
            store_u8(page, PAGE_HEADER_BYTES + (covered >> 2), (1 << 2 * (covered & 3)) - 1)


def free_space_pages(categories: Bytes, geometry: Geometry) -> Bytes:
    """Build the free space map: a tree of pages, tall enough for the largest table, stored in preorder."""
    slots = geometry.block_size // 2 - _FIRST_NODE + 1
    depth = 3 if slots**3 >= _MOST_BLOCKS else 4
    total = sum(-(-len(categories) // slots**level) for level in range(1, depth + 1))
    pages = np.empty((total, geometry.block_size), np.uint8)
    for level in range(depth):
        roots = np.empty(-(-len(categories) // slots), np.uint8)
        _fill_level(pages, categories, level, depth, slots, roots)
        categories = roots
    return pages


@kernel
def _fill_level(pages: Bytes, categories: Bytes, level: int, depth: int, slots: int, roots: Bytes) -> None:
    for number in range(len(roots)):
        page = pages[_place(number * slots**level, depth, slots) - level]
        start_page(page, 0)
        nodes, leaves = page[_FIRST_NODE:], categories[number * slots : (number + 1) * slots]
        for slot in range(len(leaves)):
            # Each page is a binary tree in an array, whose parents hold the larger of their children.
            node, category = len(nodes) - slots + slot, load_u8(leaves, slot)
            while node >= 0 and load_u8(nodes, node) < category:
                store_u8(nodes, node, category)
                node = node - 1 >> 1
        roots[number] = nodes[0]


@inline
def _place(bottom_page: int, depth: int, slots: int) -> int:
    """Return the block of a bottom-level page. Each level's pages up to its ancestor come before it."""
    count = 0
    for _ in range(depth):
        count, bottom_page = count + bottom_page + 1, bottom_page // slots
    return count - 1
