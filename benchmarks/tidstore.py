"""The TidStore beside a sorted array of 6-byte addresses and pyroaring's 64-bit bitmap.

python benchmarks/tidstore.py [--sets sparse dense ...] [--sizes 100000 ...]
"""

import argparse
import array
import ctypes
import time
from functools import partial

import numpy as np
from harness import publish
from pyroaring import BitMap64

from pagelab.base.units import format_number
from pagelab.report.tables.table import Table
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import load_u16, load_u32, store_u16, store_u32
from pagelab.storage.tidstore import TidStore, pack_tids, unpack_tids

PROBES = 1_000_000
REPEATS = 3
ADDRESS_BYTES = 6
CLUSTER_PAGES = 100


def sparse(random, count):
    """One dead row on every tenth page, on average."""
    blocks = np.cumsum(random.geometric(0.1, count))
    return pack_tids(blocks, random.integers(1, 227, count)), 226


def dense(random, count, rows_per_page):
    """Each row is dead with a chance of one half."""
    rows = np.cumsum(random.geometric(0.5, count))
    return pack_tids(rows // rows_per_page, rows % rows_per_page + 1), rows_per_page


def clustered(random, count):
    """Stretches of 100 pages in which every row is dead, covering a twentieth of the table."""
    stretch, row = np.divmod(np.arange(count), CLUSTER_PAGES * 100)
    starts = np.cumsum(CLUSTER_PAGES + random.geometric(1 / (19 * CLUSTER_PAGES), stretch[-1] + 1))
    return pack_tids(starts[stretch] + row // 100, row % 100 + 1), 100


SETS = {
    "sparse": sparse,
    "dense-60": partial(dense, rows_per_page=60),
    "dense-226": partial(dense, rows_per_page=226),
    "clustered": clustered,
}


@kernel
def fill_array(packed, tids):
    for index, tid in enumerate(tids):
        store_u32(packed, ADDRESS_BYTES * index, tid)
        store_u16(packed, ADDRESS_BYTES * index + 4, tid >> 32)


@inline
def address_at(packed, index):
    return load_u32(packed, ADDRESS_BYTES * index) | load_u16(packed, ADDRESS_BYTES * index + 4) << 32


@kernel
def search_array(packed, tids, answers):
    for index, tid in enumerate(tids):
        low, length = 0, len(packed) // ADDRESS_BYTES
        while length > 1:
            half = length >> 1
            low += half * (address_at(packed, low + half) <= tid)
            length -= half
        answers[index] = address_at(packed, low) == tid


def load_array(tids):
    packed = np.empty(ADDRESS_BYTES * len(tids), np.uint8)
    fill_array(packed, tids)
    return packed


def probe_array(packed, tids):
    answers = np.empty(len(tids), bool)
    search_array(packed, tids, answers)
    return answers


def load_store(tids, ranked=False):
    store = TidStore(ranked=ranked)
    store.add(tids)
    store.freeze()
    return store


def roaring_keys(tids, rows_per_page):
    """No more bits for the offset than it needs, which suits pyroaring best; and its fastest input type."""
    blocks, offsets = unpack_tids(tids)
    return array.array("Q", (blocks << rows_per_page.bit_length() | offsets).tobytes())


def load_roaring(keys):
    return BitMap64(keys, optimize=True)


def probe_roaring(bitmap, keys, *, sort):
    if sort:
        keys = keys[:]
        np.frombuffer(keys, np.uint64).sort()
    return bitmap & BitMap64(keys, optimize=False)


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def allocated_bytes():
    """What malloc has handed out, from its heap and as mappings. pyroaring reports only a serialised size."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    fields = mallinfo2().fields
    mapped, in_heap = fields[4], fields[7]
    return mapped + in_heap


def best(work, count):
    """Nanoseconds for each of `count` items in the fastest of a few runs, and the result."""
    seconds = []
    for _ in range(REPEATS):
        result = None  # Freed before the clock starts.
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return min(seconds) * 1e9 / count, result


def random_probes(random, tids, rows_per_page):
    """What an index holds: rows from all over the table, dead or not, in no order."""
    pages = unpack_tids(tids[-1])[0] + 1
    return pack_tids(random.integers(0, pages, PROBES), random.integers(1, rows_per_page + 1, PROBES))


def measure(name, count):
    random = np.random.default_rng(count)
    tids, rows_per_page = SETS[name](random, count)
    keys = roaring_keys(tids, rows_per_page)
    store_load, store = best(partial(load_store, tids), count)
    array_load, packed = best(partial(load_array, tids), count)
    before = allocated_bytes()
    roaring_load, bitmap = best(partial(load_roaring, keys), count)
    roaring_bytes = allocated_bytes() - before
    ranked = load_store(tids, ranked=True)
    sizes = store.memory_bytes, ranked.memory_bytes, len(packed), roaring_bytes
    figures = {"load": [store_load, array_load, roaring_load], "memory": [size / count for size in sizes]}

    shuffled = random_probes(random, tids, rows_per_page)
    for order, probes in (("random", shuffled), ("ordered", np.sort(shuffled))):
        keys = roaring_keys(probes, rows_per_page)
        store_time, answers = best(partial(store.contains, probes), PROBES)
        rank_time, ranks = best(partial(ranked.rank, probes), PROBES)
        array_time, expected = best(partial(probe_array, packed, probes), PROBES)
        roaring_time = min(
            best(partial(probe_roaring, bitmap, keys, sort=sort), PROBES)[0] for sort in (False, True)
        )
        intersection_time, hits = best(partial(bitmap.__and__, load_roaring(keys)), PROBES)
        assert np.array_equal(answers, expected)
        assert np.array_equal(ranks, np.searchsorted(tids, probes))
        assert len(hits) == len(np.unique(probes[answers]))
        figures[order] = [store_time, rank_time, array_time, roaring_time, intersection_time]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**5, 10**6, 10**7, 10**8])
    options = parser.parse_args()
    results = {(name, count): measure(name, count) for name in options.sets for count in options.sizes}
    lookups = ["TidStore", "its rank", "array", "pyroaring", "intersection alone"]
    for key, title, columns in (
        ("random", "Random lookups, ns each", lookups),
        ("ordered", "Ordered lookups, ns each", lookups),
        ("load", "Load, ns an address", ["TidStore", "array", "pyroaring"]),
        ("memory", "Memory, bytes an address", ["TidStore", "with ranks", "array", "pyroaring"]),
    ):
        rows = [
            [name, f"{count:,}", *map(format_number, figures[key])]
            for (name, count), figures in results.items()
        ]
        publish(Table(["set", "addresses", *columns], rows, ["addresses", *columns], title))


if __name__ == "__main__":
    main()
