"""What it costs to take the block size at run time. Target: the heap scan within 2% of constants.

The product's own kernels are compiled three ways: as they ship, with the geometry as a constant that the
compiler folds, and with a hardware divide in place of each function of `storage.addressing`. Where the code
lands in memory moves a figure by a percent or two, so the whole race is repeated in fresh processes.
"""

import argparse
import functools
import random
import statistics
import time
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import numpy as np
from sample_tables import TABLES, sample_cluster, workspace

from pagelab.base.units import MB, format_number
from pagelab.report.tables.table import Table
from pagelab.storage import open_cluster
from pagelab.storage.files.page_reader import HeapRules, PageReader
from pagelab.storage.format import addressing, checksum
from pagelab.storage.format.page import check_pages
from pagelab.storage.format.visibility_map import map_bits
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.visibility.heap_scan import scan_pages

LOOKUPS = 1 << 16
CACHED_BYTES = 256 << 10  # So that no wait for memory hides the arithmetic.
SCANS_PER_TURN = 8


@inline
def divide(dividend, divisor):
    """Unsigned, like C's: Python's floor division would add a fix-up."""
    return np.int64(np.uint64(dividend) // np.uint64(divisor))


DIVIDING = {
    addressing.map_page_of: lambda block, geometry: divide(block, geometry.map_blocks_per_page),
    addressing.member_page_of: lambda group, geometry: divide(group, geometry.member_groups_per_page),
    addressing.log_segment_of: lambda byte, geometry: divide(byte, 32 * geometry.block_size),
}


def is_instruction(function):
    """Its Python body is only a model; what compiles is LLVM code."""
    return function.__module__ == "pagelab.storage.kernels.raw" or function is checksum._fold_lanes


@functools.cache
def inlinable(function, *, dividing):
    """A copy of a kernel or helper, and of all the helpers that it calls."""
    if dividing and function in DIVIDING:
        return inline(DIVIDING[function])
    function = getattr(function, "py_func", function)
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        callee = scope.get(name)
        if isinstance(callee, types.FunctionType) and not is_instruction(callee):
            scope[name] = inlinable(callee, dividing=dividing)
    return inline(types.FunctionType(function.__code__, scope))


def geometry_source(constant):
    return inline(lambda geometry: geometry) if constant is None else inline(lambda geometry: constant)


@functools.cache
def heap_scan(constant=None, *, dividing=False):
    check, scan = (inlinable(function, dividing=dividing) for function in (check_pages, scan_pages))
    chosen = geometry_source(constant)

    # Two kernels, as in the product: one merged function would get other registers.
    @kernel
    def check_all(pages, geometry, has_checksums, found):
        check(pages, 0, chosen(geometry), has_checksums, found)

    @kernel
    def scan_all(pages, rules, history, logs, geometry, states, counts, found, is_retry):
        special_bytes, horizon = rules
        scan(pages, special_bytes, horizon, history, logs, chosen(geometry), states, counts, found, is_retry)

    @kernel
    def run(pages, switches, rules, history, logs, geometry, states, counts, found):
        has_checksums, is_retry = switches
        for _ in range(SCANS_PER_TURN):
            check_all(pages, geometry, has_checksums, found)
            scan_all(pages, rules, history, logs, geometry, states, counts, found, is_retry)
        return counts.sum() + found.sum()

    return run


@functools.cache
def map_lookup(constant=None, *, dividing=False):
    look_up, chosen = inlinable(map_bits, dividing=dividing), geometry_source(constant)

    @kernel
    def run(pages, blocks, geometry):
        total = 0
        for block in blocks:
            total += look_up(pages, 0, block, chosen(geometry))
        return total

    return run


def race(compile_with, geometry, arguments, operations, rounds):
    """Nanoseconds an operation with constants, and the median excess of the others in the same round."""
    variants = [compile_with(geometry), compile_with(), compile_with(dividing=True)]
    assert len({variant(*arguments) for variant in variants}) == 1
    rng, samples = random.Random(0), []
    for _ in range(rounds):
        sample = [0] * len(variants)
        for index in rng.sample(range(len(variants)), len(variants)):
            start = time.perf_counter_ns()
            variants[index](*arguments)
            sample[index] = time.perf_counter_ns() - start
        samples.append(sample)
    excesses = [statistics.median(sample[index] / sample[0] - 1 for sample in samples) for index in (1, 2)]
    return statistics.median(sample[0] for sample in samples) / operations, *excesses


def race_scans(cluster, name, rounds):
    directory, geometry = cluster._directory, cluster.geometry
    extent = directory.forks.find(cluster.find_relation(name, "postgres").path).extents[0]
    extent = extent.part(0, CACHED_BYTES >> geometry.block_shift)
    batch = next(PageReader(directory).sound_batches(extent, HeapRules()))
    buffers = batch.states, batch.counts, batch.faults
    transactions = directory.history, directory.log_cache.logs
    arguments = batch.pages, (True, False), HeapRules(), *transactions, geometry, *buffers
    return race(heap_scan, geometry, arguments, SCANS_PER_TURN * len(batch.pages), rounds)


def race_lookups(geometry, rounds):
    rng = np.random.default_rng(0)
    pages = rng.integers(
        256, size=(CACHED_BYTES >> geometry.block_shift, geometry.block_size), dtype=np.uint8
    )
    blocks = rng.integers(len(pages) * geometry.map_blocks_per_page, size=LOOKUPS, dtype=np.uint32)
    return race(map_lookup, geometry, (pages, blocks, geometry), LOOKUPS, rounds)


def race_all(paths, rounds):
    scans, lookups = {}, {}
    for spec, path in paths.items():
        cluster = open_cluster(path)
        for name, (description, *_) in TABLES.items():
            scans[spec, description] = race_scans(cluster, name, rounds)
        lookups[spec, "random blocks"] = race_lookups(cluster.geometry, rounds)
    return scans, lookups


def summary(results, subject, unit):
    """The median of the processes, and for run-time geometry their range."""
    rows = []
    for case in results[0]:
        constant_ns, run_time, dividing = zip(*(result[case] for result in results), strict=True)
        excess = f"{statistics.median(run_time):+.1%} ({min(run_time):+.1%} to {max(run_time):+.1%})"
        time_taken = format_number(statistics.median(constant_ns))
        rows.append([*case, time_taken, excess, f"{statistics.median(dividing):+.1%}"])
    columns = ["block", subject, f"constants, ns a {unit}", "run-time geometry", "hardware divide"]
    return Table(columns, rows, columns[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=["1k", "4k", "8k", "32k"])
    parser.add_argument("--processes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--keep", type=Path, help="keep the clusters here, for the next run")
    options = parser.parse_args()
    with workspace(options.keep) as parent, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        paths = {spec: sample_cluster(parent, spec, 1 * MB) for spec in options.specs}
        results = [pool.submit(race_all, paths, options.rounds).result() for _ in range(options.processes)]
    scans, lookups = zip(*results, strict=True)
    harness.publish(summary(scans, "heap scan of", "page"))
    harness.publish(summary(lookups, "map lookup of", "lookup"))


if __name__ == "__main__":
    main()
