"""The TidStore against a Python set, and its bytes against an independent walk of the tree."""

import multiprocessing
import pickle
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pagelab.errors import Refused
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.kernels.raw import load_i64
from pagelab.storage.tidstore import (
    TidStore,
    TidStoreFull,
    arena,
    nodes,
    pack_tids,
    tid_is_member,
    tid_rank,
    unpack_tids,
)

LAST_BLOCK = 2**32 - 1
CAPACITIES = [4, 16, 32, 64, 256]
NODE_BYTES = [40, 152, 296, 552, 2056]


def audit(store):
    """Check that the tree and the free lists tile the memory exactly. Returns the height and node counts."""
    tree = store._memory.view()
    ranked = load_i64(tree, arena.IS_RANKED)
    node_bytes = [size + 8 * (slots + 1) * ranked for size, slots in zip(NODE_BYTES, CAPACITIES, strict=True)]
    pieces, kinds = [(0, arena.HEADER_BYTES)], Counter()

    def visit(node, shift):
        kind = nodes.kind_of(node)
        kinds[CAPACITIES[kind]] += 1
        pieces.append((nodes.start_of(node), node_bytes[kind]))
        places = range(256 if kind == nodes.NODE_256 else nodes.child_count(tree, node))
        children = [child for place in places if (child := load_i64(tree, nodes.slot_at(node, place)))]
        assert 0 < len(children) == nodes.child_count(tree, node) <= CAPACITIES[kind]
        for child in children:
            if shift:
                visit(child, shift - 8)
            elif child & 3 == 0:
                pieces.append((child >> 16, 8 * ((child & 0xFFFF) >> 2)))

    root, shift = load_i64(tree, arena.ROOT), load_i64(tree, arena.ROOT_SHIFT)
    if root:
        visit(root, shift)
    for size_class, size in enumerate([*range(0, 8 * arena.FIRST_NODE_CLASS, 8), *node_bytes]):
        at = load_i64(tree, arena.FREE_LISTS + 8 * size_class)
        while at:
            pieces.append((at, size))
            at = load_i64(tree, at)
    pieces.sort()
    assert [at + size for at, size in pieces] == [*(at for at, _ in pieces[1:]), store.memory_bytes]
    return shift // 8 + 1 if root else 0, kinds


def members(store):
    return np.concatenate([np.empty(0, np.int64), *store.batches()])


def check(store, model, probes=()):
    expected = np.array(sorted(model), np.int64)
    assert len(store) == len(expected)
    assert np.array_equal(members(store), expected)
    near = [expected + step for step in (0, -1, 1, 64, -(1 << 16), 1 << 16, 1 << 24, 1 << 48)]
    edges = [-1, 0, 1, 0x7FFF, 0xFFFF, 2**48 - 1, 2**63 - 1, -(2**63)]
    probes = np.concatenate([*near, expected | 0x7FFF, expected & ~0xFFFF, edges, np.array(probes, np.int64)])
    assert np.array_equal(store.contains(probes), np.isin(probes, expected))
    assert np.array_equal(store.rank(probes), np.searchsorted(expected, probes))
    height, _ = audit(store)
    assert height == (max(1, -(-(max(model) >> 16).bit_length() // 8)) if model else 0)


def random_tids(random, blocks):
    chosen = random.choice(blocks, random.choice([1, 10, 300]))
    per_block, largest = random.choice([1, 3, 5, 20]), random.choice([5, 63, 64, 291, 8192])
    tids = pack_tids(chosen[:, None], random.integers(1, largest + 1, (len(chosen), per_block))).ravel()
    return random.permutation(tids) if random.random() < 0.3 else tids


def run_history(seed):
    random = np.random.default_rng(seed)
    spread, base = random.choice([40, 300, 3000, 70_000, 2**24]), random.choice([0, 0, 65_400, 2**32 - 2**24])
    blocks = np.append(base + random.integers(0, spread, 500), random.choice([0, LAST_BLOCK], seed % 2))
    limit = [None, None, 4096, 20_000][seed % 4]
    store, model = TidStore(limit, ranked=True), set()
    for step in range(24):
        tids, action = random_tids(random, blocks), random.choice(["add", "add", "remove", "thin", "set"])
        try:
            if action == "add":
                store.add(tids)
                model |= set(tids.tolist())
            elif action == "set":
                block, offsets = int(tids[0] >> 16), tids[: random.choice([0, 2, 50])] & 0xFFFF
                store.set_block(block, offsets)
                model = {tid for tid in model if tid >> 16 != block} | set(pack_tids(block, offsets).tolist())
                assert store.offsets(block).tolist() == sorted(set(offsets.tolist()))
            else:
                if action == "thin":
                    tids = members(store)[random.random(len(model)) < random.choice([0.5, 0.95, 1])]
                store.remove(tids)
                model -= set(tids.tolist())
        except TidStoreFull as full:
            assert action in ("add", "set")
            model |= set(tids[: full.taken].tolist())
        assert store.memory_bytes <= (limit or np.inf)
        if step % 3 == 2:
            check(store, model, tids)


@pytest.mark.parametrize("seed", range(32))
def test_random_histories_match_a_set(seed):
    run_history(seed)


@pytest.mark.wide
def test_many_more_histories():
    for seed in range(32, 400):
        run_history(seed)


@pytest.mark.parametrize("shift", [0, 8, 24])
def test_a_node_grows_through_every_class_and_shrinks_back(shift):
    store, model = TidStore(ranked=True), set()
    tids = pack_tids(np.random.default_rng(shift).permutation(256) << shift, 7).tolist()
    for count, tid in enumerate(tids, 1):
        store.add([tid])
        model.add(tid)
        if count in CAPACITIES or count - 1 in CAPACITIES:
            check(store, model)
            assert max(audit(store)[1]) == min(size for size in CAPACITIES if size >= count)
    shrinks_to = {49: 256, 48: 64, 25: 64, 24: 32, 13: 32, 12: 16, 4: 16, 3: 4}
    for tid in tids:
        store.remove([tid])
        model.remove(tid)
        if len(model) in shrinks_to:
            check(store, model)
            assert max(audit(store)[1]) == shrinks_to[len(model)]
    assert store.memory_bytes == TidStore().memory_bytes


@pytest.mark.parametrize(
    ("offsets", "extra_bytes"),
    [
        (range(1, 64), 0),
        ([1, 64, 500, 8192], 0),
        ([1, 2, 3, 4, 64], 16),
        ([1, 2, 3, 4, 128], 24),
        (range(1, 8193), 1032),
    ],
)
def test_offsets_take_the_smallest_form(offsets, extra_bytes):
    store = TidStore()
    store.set_block(9, offsets)
    assert list(store) == [(9, offset) for offset in offsets]
    assert store.memory_bytes == arena.HEADER_BYTES + NODE_BYTES[0] + extra_bytes


def test_freed_pieces_are_used_again():
    store, tids = TidStore(), pack_tids(np.arange(1, 2000)[:, None], np.arange(1, 200, 7)).ravel()
    store.add([1])
    sizes = []
    for _ in range(4):
        store.add(tids)
        sizes.append(store.memory_bytes)
        store.remove(tids)
    assert sizes[1] == sizes[3] < 1.2 * sizes[0]


def dead_rows(pages, rows_per_page=60):
    blocks, rows = np.nonzero(np.random.default_rng(pages).random((pages, rows_per_page)) < 0.5)
    return pack_tids(blocks, rows + 1)


def test_a_large_dense_set_takes_a_fifth_of_an_array_at_most():
    store, tids = TidStore(ranked=True), dead_rows(50_000)
    store.add(tids)
    assert store.memory_bytes <= 6 * len(tids) / 5
    assert np.array_equal(members(store), tids)
    assert np.array_equal(store.rank(tids), np.arange(len(tids)))


@pytest.mark.parametrize("limit", [4096, 5000, "100kB"])
def test_vacuums_loop_sees_each_row_once_and_no_page_twice(limit):
    store, left, passes = TidStore(limit), dead_rows(5000, 291), []
    while len(left):
        try:
            store.add(left)
            left = left[:0]
        except TidStoreFull as full:
            left = left[full.taken :]
            assert store.memory_bytes > store._limit_bytes - 2056 - 80
        audit(store)
        passes.append(members(store))
        store.clear()
    assert len(passes) > 1
    assert np.array_equal(np.concatenate(passes), dead_rows(5000, 291))
    assert sum(len(np.unique(tids >> 16)) for tids in passes) == 5000


def test_the_smallest_store_holds_the_largest_block():
    store = TidStore("4kB", ranked=True)
    store.set_block(LAST_BLOCK, range(1, 8193))
    assert len(store) == 8192
    with pytest.raises(Refused, match="cannot work in 4095B"):
        TidStore(4095)


def test_growth_survives_a_view_that_pins_the_memory():
    store, tids = TidStore(), dead_rows(20_000)
    pinned = store._memory.view()
    store.add(tids)
    assert store.memory_bytes > len(pinned)
    assert np.array_equal(members(store), tids)


@kernel
def renumber(dead, blocks, offsets, rows_per_page, ordinals):
    for index in range(len(blocks)):
        block, offset = blocks[index], offsets[index]
        ordinals[index] = block * rows_per_page + offset - 1 - tid_rank(dead, block, offset)
        if tid_is_member(dead, block, offset):
            ordinals[index] = -1


def test_another_kernel_maps_old_addresses_to_new_ordinals():
    store, dead = TidStore(ranked=True), dead_rows(700, 100)
    store.add(dead)
    tree = store.freeze()
    store.clear()
    every_row = pack_tids(np.arange(700)[:, None], np.arange(1, 101)).ravel()
    blocks, offsets = unpack_tids(every_row)
    ordinals = np.empty(len(every_row), np.int64)
    renumber(tree, blocks.astype(np.uint32), offsets.astype(np.uint16), 100, ordinals)
    is_live = ~np.isin(every_row, dead)
    assert np.array_equal(ordinals, np.where(is_live, np.cumsum(is_live) - 1, -1))


def test_threads_fill_and_probe_one_store():
    store, tids = TidStore(ranked=True), dead_rows(30_000)

    def fill_and_probe(part):
        store.add(part)
        return store.contains(part).all() and (np.diff(store.rank(part)) == 1).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fill_and_probe, np.array_split(tids, 64)))
        store.freeze()
        assert np.array_equal(
            np.concatenate(list(pool.map(store.rank, np.array_split(tids, 8)))), range(len(tids))
        )


def shared_files(process="self"):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "pagelab-tidstore" in line}


def look_from_another_process(store, tids):
    return store.rank(tids), shared_files()


def test_another_process_reads_the_same_memory():
    store, tids, others = TidStore(ranked=True), dead_rows(3000, 200), shared_files()
    store.add(tids)
    name = store.share()
    assert len(pickle.dumps(store)) < 200
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ranks, files = pool.submit(look_from_another_process, store, tids).result()
    assert np.array_equal(ranks, range(len(tids)))
    assert len(files) == 1
    assert files == shared_files() - others

    attached = TidStore.attach(name)
    del store
    assert np.array_equal(members(attached), tids)
    successor = TidStore()
    successor.share()  # Takes the descriptor's number.
    with pytest.raises(Refused, match="cannot attach"):
        TidStore.attach(name)
    del attached, successor
    assert shared_files() <= others


@pytest.mark.parametrize("seal", [TidStore.freeze, TidStore.share])
def test_a_frozen_store_refuses_changes(seal):
    store = TidStore()
    store.add([1])
    seal(store)
    with pytest.raises(Refused, match="frozen"):
        store.remove([1])
    assert [address in store for address in [(0, 1), (0, 2), (-1, 65537)]] == [True, False, False]
    assert not store.freeze().flags.writeable


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda store: store.add([5, 1 << 16]), r"\(1,0\) is not a valid TID"),
        (lambda store: store.add([5, 8193]), r"\(0,8193\) is not a valid TID"),
        (lambda store: store.add([5, 2**48 + 1]), "not a valid TID"),
        (lambda store: store.add([5, -65535]), "not a valid TID"),
        (lambda store: store.add([1.5]), "integer"),
        (lambda store: store.add([2**70]), "integer"),
        (lambda store: store.add([(1, 2), (3, 4)]), "flat array"),
        (lambda store: store.set_block(0, [0]), "not a valid TID"),
        (lambda store: store.set_block(2**32, []), "block number 4294967296"),
        (lambda store: store.rank([1]), "keeps no ranks"),
        (lambda store: pack_tids(1, 65536), "offset 65536"),
        (lambda store: pack_tids([1, 2], [1, 2, 3]), "pair up"),
        (lambda store: TidStore.attach("store"), "not the name"),
        (pickle.dumps, "share"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(attempt, message):
    store = TidStore()
    store.add([9])
    with pytest.raises(Refused, match=message):
        attempt(store)
    assert list(store) == [(0, 9)]


def test_any_integer_array_will_do():
    store = TidStore()
    store.add(np.arange(1, 20, dtype=np.uint16)[::2])
    store.add([])
    assert store.contains(np.array([3, 4, 2**64 - 1], np.uint64)).tolist() == [True, False, False]
    assert store.contains(np.array([3, 4], ">i8")).tolist() == [True, False]
