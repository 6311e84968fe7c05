"""Compiles the kernels for hash indexes, which a rehearsal does not reach: no catalog has such an index."""

import numpy as np

from pagelab.storage.rewrite.hash import new_pages, old_pages


def compile_hash_kernels(block_size: int) -> None:
    """Call each kernel with nothing to do, but with the types of a real call."""
    pages, no_bytes, nothing = (
        np.empty((1, block_size), np.uint8),
        np.empty(0, np.uint8),
        np.empty(0, np.int64),
    )
    links, records = np.empty((0, old_pages.LINK_COLUMNS), np.uint32), np.empty((0, 2), np.int64)
    old_pages.take_entries(pages[:0], 0, no_bytes, links, nothing, nothing)
    old_pages.check_chains(links, nothing, no_bytes)
    new_pages.make_records(nothing, nothing, nothing, records)
    new_pages.fill_pages(records, nothing, np.zeros(new_pages.STATE_LENGTH, np.int64), pages, pages)
    new_pages.fill_metapage(pages[0], np.frombuffer(b"", np.uint8))
