import json
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from pagelab.errors import Refused
from pagelab.forecast import forecast_vacuum_of_rows
from pagelab.forecast.vacuum import spread
from pagelab.forecast.vacuum.dead_stores import ArrayStore, DeadPages, TreeStore, relapses
from pagelab.forecast.vacuum.local_tree import LocalTree

NODE_CLASSES = ((4, 40, 8), (16, 168, 8), (32, 296, 16), (64, 784, 32), (256, 2088, 128))  # Children, B, kB.


class NaiveTree:
    """A whole tree of dictionaries, with the allocators of 18."""

    def __init__(self, limit_bytes):
        self.root, self.shift = {}, 0
        self.live, self.peak = Counter(), Counter()
        self.leaf_blocks, self.leaf_room = [8192], 8192 - 112 - 32
        self.cap = max([8192, *(2**n for n in range(24) if 16 * 2**n <= limit_bytes)])
        self.allocate(0)

    def allocate(self, node_class):
        self.live[node_class] += 1
        self.peak[node_class] = max(self.peak[node_class], self.live[node_class])

    def add(self, block, count, last_offset):
        while block >> (self.shift + 8):
            self.shift += 8
            if self.root:
                self.root = {0: self.root}
                self.allocate(0)
        node = self.root
        for shift in range(self.shift, -1, -8):
            if (chunk := block >> shift & 255) not in node:
                for node_class, (children, _, _) in enumerate(NODE_CLASSES):
                    if len(node) == children:
                        self.allocate(node_class + 1)
                        self.live[node_class] -= 1
                node[chunk] = {}
                if shift:
                    self.allocate(0)
            node = node[chunk]
        if count > 3:
            size = 16 + 8 * (last_offset // 64)
            if size > self.leaf_room:
                self.leaf_blocks.append(min(4096 << len(self.leaf_blocks), self.cap))
                self.leaf_room = self.leaf_blocks[-1] - 32
            self.leaf_room -= size

    def size_bytes(self):
        return sum(self.leaf_blocks) + sum(
            -(-self.peak[node_class] // ((kb * 1024 - 48) // (size + 8))) * kb * 1024
            for node_class, (_, size, kb) in enumerate(NODE_CLASSES)
        )


def random_pages(seed, pages=8000):
    """Stretches of every density, over the whole range of block numbers."""
    chance = np.random.default_rng(seed)
    mean_gaps = np.repeat(chance.choice([1, 1, 2, 6, 12, 40, 300, 70_000, 3_000_000], pages // 400), 400)
    blocks = np.cumsum(chance.geometric(1 / mean_gaps)) - 1
    blocks = blocks[blocks < 2**32 - 1]
    counts = chance.choice([1, 3, 4, 200, 291], len(blocks))
    return DeadPages(blocks, counts, chance.integers(counts, 292))


def fed(store, pages, seed=0):
    cuts = sorted(random.Random(seed).sample(range(1, len(pages.blocks)), 5))
    for part in zip(*(np.split(column, cuts) for column in pages), strict=True):
        store.add(DeadPages(*part))
    return store


@pytest.mark.parametrize("seed", range(8))
def test_the_tree_is_counted_like_a_whole_one(seed):
    pages, limit_bytes = random_pages(seed), 1024 * (64, 150, 300, 2048)[seed % 4]
    tree, naive, passes = LocalTree(18, limit_bytes), NaiveTree(limit_bytes), 1
    for page, row in enumerate(zip(*(column.tolist() for column in pages), strict=True)):
        if naive.size_bytes() > limit_bytes:
            naive, passes = NaiveTree(limit_bytes), passes + 1
        naive.add(*row)
        tree.add(*(column[page : page + 1] for column in pages))
        assert (tree.passes, tree.size_bytes) == (passes, naive.size_bytes())


@pytest.mark.parametrize("seed", range(6))
def test_the_settings_for_one_pass_are_those_found_by_trying_each(seed):
    pages = random_pages(seed, 2000 * (seed + 1))
    store = fed(TreeStore(64, 18), pages, seed)

    def passes(setting_kb):
        tree = LocalTree(18, setting_kb * 1024)
        tree.add(*pages)
        return tree.passes

    expected = set(range(64, store.forecast().one_pass_setting_kb)).union(*relapses(store.needs_kb()))
    assert {kb for kb in range(64, 1200) if passes(kb) > 1} == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_array_is_counted_like_a_naive_one(seed):
    pages = random_pages(seed)

    def passes(setting_kb):
        capacity, held, early = (setting_kb * 1024 - 8) // 6, 0, 0
        for count in pages.counts.tolist():
            if capacity - held < 291:
                held, early = 0, early + 1
            held += count
        return early + 1

    forecast = fed(ArrayStore(1024 + seed, 291), pages, seed).forecast()
    assert forecast.index_passes == passes(1024 + seed) > 1
    assert [passes(forecast.one_pass_setting_kb - less) for less in (0, 1)] == [1, 2]


def test_the_array_stops_at_a_gigabyte():
    fits, overflows = (
        forecast_vacuum_of_rows(rows, 1, major=16, maintenance_work_mem_kb=8 << 20)
        for rows in (178_950_000, 178_960_000)
    )
    assert (fits.index_passes, overflows.index_passes, overflows.radix_tree.index_passes) == (1, 2, 1)
    assert fits.one_pass_setting_kb < 1 << 20
    assert overflows.one_pass_setting_kb is None
    assert any("stops at 1 GB" in warning for warning in overflows.warnings)


@pytest.mark.parametrize("seed", range(4))
def test_dead_rows_are_spread_as_if_one_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(spread, "_BATCH_PAGES", 7)
    chance = random.Random(seed)
    for _ in range(100):
        rows, rows_per_page = chance.randrange(1500), chance.choice([1, 2, 10, 60, 226])
        share = chance.choice([Fraction(0), Fraction(1), Fraction(1, 10), Fraction(chance.random() ** 3)])
        share = share.limit_denominator(spread.FINEST_SHARE)
        p, q = share.numerator, share.denominator
        for kind, dead in (
            ("even", [row for row in range(rows) if (row + 1) * p // q > row * p // q]),
            ("clustered", range(rows * p // q)),
        ):
            counts = Counter(row // rows_per_page for row in dead)
            last_offsets = {row // rows_per_page: row % rows_per_page + 1 for row in dead}
            batches = spread.spread_dead_rows(rows, rows_per_page, share, kind)
            found = [page for pages in batches for page in zip(*pages, strict=True)]
            assert found == [(block, count, last_offsets[block]) for block, count in counts.items()]


@pytest.mark.parametrize(("major", "passes"), [(15, 6), (16, 6), (17, 2), (18, 2)])
def test_five_million_ints_with_every_fifth_deleted(major, passes):
    forecast = forecast_vacuum_of_rows(5_000_000, 0.2, major=major, maintenance_work_mem_kb=1024)
    assert (forecast.dead_rows, forecast.index_passes) == (1_000_000, passes)


def test_the_largest_table_with_few_dead_rows():
    rows = (2**32 - 1) * 226
    forecast = forecast_vacuum_of_rows(rows, 1e-7)
    assert (forecast.blocks, forecast.dead_rows) == (2**32 - 1, rows // 10**7)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dead_share": 20}, "20%"),
        ({"dead_share": float("nan")}, "between 0 and 1"),
        ({"rows": -1}, "cannot have -1 rows"),
        ({"rows": 2**32 * 226}, "holds from 0 to"),
        ({"rows_per_page": 292}, "from 1 to 291"),
        ({"rows_per_page": 0}, "from 1 to 291"),
        ({"rows_per_page": 9, "columns": "int"}, "given twice"),
        ({"tuple_bytes": 8153}, "does not fit a page"),
        ({"spread": "random"}, "no spread"),
        ({"major": 16, "maintenance_work_mem_kb": 1023}, "from 1MB"),
        ({"major": 17, "maintenance_work_mem_kb": 63}, "from 64kB"),
        ({"major": 19}, "15 to 18"),
        ({"block_size": 5000}, "no block size"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(Refused, match=words):
        forecast_vacuum_of_rows(**{"rows": 1000, "dead_share": 0.5} | options)


def test_the_command_answers_without_a_cluster(pagelab):
    command = "forecast vacuum --rows 5M --maintenance-work-mem 1MB --pg 15 --dead-share 0.2 --json"
    result = json.loads(pagelab(*command.split()).stdout)
    assert (result["dead_rows"], result["bytes"], result["index_passes"]) == (1_000_000, 6_000_000, 6)
    assert "taken to be one int" in result["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("data", "no table to forecast"),
        ("--rows 5", "no table to forecast"),
        ("data --relation t --block-size 4k", "--block-size has no use with a cluster"),
        ("--rows 5 --dead-share 1 --relation t", "--relation has no use without a cluster"),
        ("--rows 5 --dead-share half", "not a share"),
    ],
)
def test_the_command_refuses_a_muddle(pagelab, arguments, words):
    assert words in pagelab("forecast", "vacuum", *arguments.split(), status=2).stderr
