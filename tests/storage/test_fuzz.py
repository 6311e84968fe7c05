"""Real pages, damaged at random. Checksums are off, so that the damage gets to the code under test."""

import random
import struct
from pathlib import Path

import numpy as np
import pytest

from pagelab.errors import PagelabError
from pagelab.report.page import item_table, page_text
from pagelab.storage import inspect_block, inspect_cluster, open_cluster
from pagelab.storage.format import faults
from pagelab.storage.format.page import check_pages
from pagelab.storage.visibility.heap_scan import COUNT_COLUMNS, scan_pages

EDGES = [0, 1, 2, 23, 24, 25, 0x7FFF, 0x8000, 0xFFFF]


def efforts(usual):
    return pytest.mark.parametrize("rounds", [usual, pytest.param(5 * usual, marks=pytest.mark.wide)])


def mutate(page, rng):
    """Aims at the header, the line pointers and row headers, where bytes decide what is read next."""
    size, lower = len(page), struct.unpack_from("<H", page, 12)[0]
    pointers = struct.unpack_from(f"<{max(min(lower, size) - 24, 0) // 4}I", page, 24) or [0]
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        row = rng.choice(pointers) & 0x7FFF
        aims = [rng.randrange(10, 20), 24 + rng.randrange(4 * len(pointers)), row + rng.randrange(24)]
        at = rng.choices([*aims, row + rng.randrange(200)], [1, 3, 8, 2])[0] % (size - 4)
        match rng.randrange(5):
            case 0 | 1:
                page[at] ^= 1 << rng.randrange(8)
            case 2:
                value = rng.choice([*EDGES, size - 8, size, rng.randrange(len(pointers) + 2)])
                struct.pack_into("<H", page, at & ~1, value)
            case 3:
                page[at : at + 4] = rng.randbytes(4)
            case 4:
                length = min(rng.choice([8, 64, 512]), size - at)
                page[at : at + length] = rng.choice([bytes, rng.randbytes])(length)
    return page


def damaged_pages(cluster, count, rng):
    size = cluster.geometry.block_size
    content = b"".join(Path(cluster.find_relation(name).path).read_bytes() for name in ("churn", "held"))
    starts = rng.choices(range(0, len(content), size), k=count)
    pages = bytearray().join(mutate(bytearray(content[start : start + size]), rng) for start in starts)
    return np.frombuffer(pages, np.uint8).reshape(count, size)


def scan(cluster, pages, check=check_pages, classify=scan_pages):
    directory, geometry = cluster._directory, cluster.geometry
    found = np.empty(len(pages), np.int64)
    states = np.empty((len(pages), geometry.max_rows_per_page + 1), np.uint8)
    counts = np.empty((len(pages), COUNT_COLUMNS), np.int64)
    check(pages, 0, geometry, False, found)
    is_retry = False
    while True:
        logs = directory.log_cache.logs
        classify(pages, 0, 0, directory.history, logs, geometry, states, counts, found, is_retry)
        wanted = [one for one in found.tolist() if faults.fault_kind(one) == faults.LOG_SEGMENT_WANTED]
        if not wanted:
            return np.column_stack([found, counts, states])
        for one in wanted:
            directory.log_cache.load(faults.fault_subject(one))
        is_retry = True


def test_kernels_stay_in_bounds(sample):
    """Run as plain Python, the same code checks every access against its one page."""
    cluster = open_cluster(sample.path)
    pages = damaged_pages(cluster, (1 << 20) // cluster.geometry.block_size, random.Random(1))
    assert np.array_equal(scan(cluster, pages), scan(cluster, pages, check_pages.py_func, scan_pages.py_func))


def test_a_pages_verdict_does_not_depend_on_its_neighbours(sample):
    cluster = open_cluster(sample.path)
    pages = damaged_pages(cluster, (40 << 20) // cluster.geometry.block_size, random.Random(2))
    results = scan(cluster, pages)
    assert np.array_equal(results, scan(cluster, pages[::-1].copy())[::-1])
    assert len({faults.fault_kind(one) for one in results[:, 0].tolist()}) >= 12


@pytest.fixture(scope="module")
def unchecked(sample_of, module_scratch):
    return sample_of("8k").copy(module_scratch / "d")


def mutate_a_page(harm, file, rng):
    content = harm.keep(file)
    block = rng.randrange(len(content) // 8192)
    harm.write(file, block * 8192, mutate(bytearray(content[block * 8192 :][:8192]), rng))
    return block


@efforts(80)
def test_any_page_can_be_drawn(unchecked, harm, rounds):
    cluster, rng, damaged = open_cluster(unchecked), random.Random(rounds), 0
    names = ("churn", "churn_cold_idx", "churn_pkey", "toasted_id_seq", "shapes_a_idx")
    for relation in rng.choices([cluster.find_relation(name) for name in names], k=rounds):
        page = inspect_block(cluster, relation, mutate_a_page(harm, relation.path, rng))
        assert page_text(page).count("|\n") == (16 if page.is_laid_out else 0)
        assert not page.items or len(item_table(page.items).rows) == len(page.items)
        damaged += page.damage is not None
        harm.undo()
    assert 0 < damaged < rounds


@efforts(60)
def test_damaged_catalogs_and_logs_give_clean_errors(unchecked, harm, rounds):
    cluster, rng, errors = open_cluster(unchecked), random.Random(rounds), 0
    names = ("pg_class", "pg_class", "pg_class", "pg_database", "pg_namespace", "pg_index", "pg_am")
    catalogs = [cluster.find_relation(name, "postgres").path for name in names]
    others = [
        *unchecked.glob("pg_multixact/*/*"),
        *unchecked.glob("pg_xact/*"),
        *unchecked.glob("pg_twophase/*"),
    ]
    for _ in range(rounds):
        mutate_a_page(harm, rng.choice(catalogs), rng)
        other = rng.choice(others)
        harm.write(other, rng.randrange(100), rng.randbytes(rng.choice([0, 4, 40])))
        try:
            inspect_cluster(open_cluster(unchecked), database="postgres", relation="churn")
        except PagelabError:
            errors += 1
        harm.undo()
    assert 0 < errors < rounds
